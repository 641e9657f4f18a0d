"""The agent's two changing files: state.json, with a record for each model name, and trust.json.

Replacing state.json is the switch from one release to the next. Everything that it names is
already synced in the store, so a power cut leaves the old release or the new one.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from edgeq.agent.faults import reason_for
from edgeq.agent.record import ModelRecord
from edgeq.errors import UsageError
from edgeq.files import discard, write_atomically
from edgeq.formats import TooNew
from edgeq.ota.errors import Malformed, Untrusted
from edgeq.ota.messages import Reason
from edgeq.ota.names import Name
from edgeq.ota.release import require_format
from edgeq.stored import means_damage

log = logging.getLogger(__name__)

FORMAT = 1

_T = TypeVar("_T")


class DurableFile:
    """A small file that the agent outlives: neither damage to it nor a full disk stops serving."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: Reason | None = None  # why the last write has not reached the disk
        self._unwritten: bytes | None = None
        for leftover in path.parent.glob(".*.tmp"):
            discard(leftover)

    def read(self, decode: Callable[[bytes], _T]) -> _T | None:
        try:
            return decode(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except TooNew as error:
            raise UsageError(f"{self.path}: {error}") from None
        except (Malformed, Untrusted, UnicodeError, msgspec.DecodeError, OSError) as error:
            if isinstance(error, OSError) and not means_damage(error):
                raise
            log.error("%s is damaged, so it is rebuilt from the plan: %s", self.path, error)
            return None

    def write(self, data: bytes) -> None:
        """Raises OSError, and then leaves the file as it was."""
        write_atomically(self.path, data)
        self._unwritten = self.problem = None

    def write_when_possible(self, data: bytes) -> None:
        try:
            self.write(data)
        except OSError as error:
            if self.problem is None:
                log.error("cannot write %s: %s", self.path, error.strerror)
            self._unwritten, self.problem = data, reason_for(error)

    def retry(self) -> None:
        if self._unwritten is not None:
            self.write_when_possible(self._unwritten)


class _State(Struct, frozen=True):
    format: int
    models: dict[Name, ModelRecord]


class StateFile:
    def __init__(self, path: Path, changed: Callable[[], None] = lambda: None) -> None:
        self.file, self._changed = DurableFile(path), changed
        self.records = self.file.read(_decode) or {}
        self._last_written = self.records  # which matters only while the file is behind

    def __getitem__(self, name: str) -> ModelRecord:
        return self.records.get(name, ModelRecord())

    def commit(self, name: str, record: ModelRecord) -> None:
        """A change that counts only once it is on disk. Raises OSError."""
        records = self._with(name, record)
        self.file.write(_encode(records))
        self.records = records
        self._changed()

    def note(self, name: str, record: ModelRecord) -> None:
        """A change that holds even on a full disk, as going back must."""
        if record == self[name]:
            return
        if self.file.problem is None:
            self._last_written = self.records
        self.records = self._with(name, record)
        self.file.write_when_possible(_encode(self.records))
        self._changed()

    def files(self) -> set[str]:
        """What the store must keep, for this run and for the next."""
        behind = self._last_written if self.file.problem else {}
        return set().union(*(r.files for r in (*self.records.values(), *behind.values())))

    def _with(self, name: str, record: ModelRecord) -> dict[str, ModelRecord]:
        return {n: r for n, r in {**self.records, name: record}.items() if r != ModelRecord()}


def _encode(records: dict[str, ModelRecord]) -> bytes:
    return msgspec.json.encode(_State(FORMAT, records))


def _decode(data: bytes) -> dict[str, ModelRecord]:
    require_format(data, FORMAT, "agent's state")
    return msgspec.json.decode(data, type=_State).models
