"""How the commands know that a server is at work on the fleet folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from time import sleep

from msgspec import Struct
from msgspec.structs import replace

from edgeq.errors import UsageError
from edgeq.fleet.storage.folder import Fleet

_LOCK = "server.lock"


class ServerStatus(Struct, frozen=True):
    running: bool = False
    connected: bool = False  # to the broker
    problem: str | None = None
    dashboard: str | None = None
    since: float | None = None  # when it started, or last connected, in Unix seconds


def server_status(fleet: Fleet) -> ServerStatus:
    """The lock goes with the process, however that ends, and so needs no clock."""
    try:
        with (fleet.folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return replace(fleet.db.get("server", ServerStatus) or ServerStatus(), running=True)
    except FileNotFoundError:
        pass
    return ServerStatus(problem="the server is not running. Start `edgeq server`.")


@contextmanager
def sole_server(fleet: Fleet) -> Iterator[None]:
    with (fleet.folder / _LOCK).open("ab") as lock:
        for _ in range(20):  # a command that looks at the lock holds it for an instant
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                sleep(0.02)
        else:
            raise UsageError(f"a server is already running on {fleet.folder}. Stop that one first.")
        fleet.db.put("server", ServerStatus(running=True))
        yield
