"""How the commands know that a server is at work on the fleet folder."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from edgeq.errors import UsageError
from edgeq.fleet.storage.folder import SETTINGS, Fleet

PULSE = 5.0  # seconds between the server's signs of life
_STALLED_AFTER = 6 * PULSE
_LOCK = "server.lock"


class ServerStatus(Struct, frozen=True):
    running: bool = False
    connected: bool = False  # to the broker, and recording what it hears
    problem: str | None = None
    dashboard: str | None = None
    since: float | None = None  # when it started, or last connected, in Unix seconds
    writing: bool = False  # to its database


def server_is_running(folder: Path) -> bool:
    """The lock goes with the process, however that ends, and so needs no clock."""
    return _is_locked(folder / _LOCK)


def server_status(fleet: Fleet) -> ServerStatus:
    if not server_is_running(fleet.folder):
        return ServerStatus(problem="the server is not running. Start `edgeq server`.")
    status = replace(fleet.db.get("server", ServerStatus) or ServerStatus(), running=True)
    silence = time.monotonic() - (fleet.db.get("pulse", float) or time.monotonic())
    if _is_locked(fleet.folder / SETTINGS):
        problem = (
            f"the server cannot write to {fleet.folder}. Check that disk, and the server's log."
        )
    elif silence > _STALLED_AFTER:
        problem = f"the server has recorded nothing for {silence:,.0f} s. Is it suspended?"
    else:
        return status
    return replace(status, connected=False, writing=False, problem=problem)


def flag_unwritable(fleet: Fleet) -> IO[bytes]:
    """Says so until the file is closed. A lock can be taken on a disk that takes no writes."""
    file = (fleet.folder / SETTINGS).open("rb")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def sole_server(fleet: Fleet) -> Iterator[None]:
    with (fleet.folder / _LOCK).open("ab") as lock:
        for _ in range(20):  # a command that looks at the lock holds it for an instant
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.02)
        else:
            raise UsageError(f"a server is already running on {fleet.folder}. Stop that one first.")
        fleet.db.put("server", ServerStatus(running=True, writing=True))
        fleet.db.put("pulse", time.monotonic())
        yield
