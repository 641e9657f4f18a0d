"""Reports that the server has not yet receipted.

A report starts in memory, and usually ends there, so a board that is online never writes one.
Those that linger go to SQLite, whose log is appended to without a sync: a killed agent loses none,
the kernel batches the writes to the SD card, and a power cut costs only the last half minute.
"""

import logging
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edgeq.files import discard
from edgeq.formats import require_known
from edgeq.ota.messages import LARGEST_MESSAGE, PeriodReport

log = logging.getLogger(__name__)

FORMAT = 1
_MOST_IN_MEMORY = 1024  # reached only while the disk cannot be written
_BATCH_REPORTS, _BATCH_BYTES = 100, LARGEST_MESSAGE - 1000

_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = 16;
    PRAGMA wal_autocheckpoint = 256;
    CREATE TABLE IF NOT EXISTS reports (boot TEXT, seq INTEGER, body BLOB);
    PRAGMA user_version = {FORMAT};
"""


class Spool:
    """Past `cap` bytes on disk, the oldest reports are dropped."""

    def __init__(self, path: Path, cap: int) -> None:
        self._path, self.cap = path, cap
        self._recent: deque[tuple[str, int, bytes]] = deque(maxlen=_MOST_IN_MEMORY)
        self._database: sqlite3.Connection | None = None
        self._any_on_disk = path.exists()
        self.oldest()

    def add(self, boot: str, report: PeriodReport) -> None:
        body = msgspec.msgpack.encode(report)
        while len(body) > _BATCH_BYTES and report.models:  # else it would block all behind it
            report = msgspec.structs.replace(report, models=report.models[1:])
            body = msgspec.msgpack.encode(report)
        self._recent.append((boot, report.seq, body))

    def oldest(self) -> tuple[str, tuple[PeriodReport, ...]] | None:
        """One message's worth: a boot, and its oldest reports in order."""
        rows: list[tuple[str, int, bytes]] = []
        if self._any_on_disk:
            with self._forgiving():
                query = "SELECT boot, seq, body FROM reports ORDER BY rowid LIMIT ?"
                rows = self._open().execute(query, [_BATCH_REPORTS]).fetchall()
                self._any_on_disk = bool(rows)
                return _batch(rows or list(self._recent))
            if self._any_on_disk:
                return None  # a newer report's receipt would pass for theirs
        return _batch(list(self._recent))

    def receipted(self, boot: str, seq: int) -> None:
        kept = [row for row in self._recent if row[0] != boot or row[1] > seq]
        self._recent = deque(kept, _MOST_IN_MEMORY)
        if self._any_on_disk:
            with self._forgiving(), self._open() as database:
                database.execute("DELETE FROM reports WHERE boot = ? AND seq <= ?", [boot, seq])

    def save(self) -> None:
        """Move the reports in memory to the disk."""
        if not self._recent:
            return
        with self._forgiving():
            with self._open() as database:
                database.executemany("INSERT INTO reports VALUES (?, ?, ?)", self._recent)
                while _used_bytes(database) > self.cap and database.execute(_DROP_OLDEST).rowcount:
                    pass
            self._any_on_disk = True
            self._recent.clear()

    def close(self) -> None:
        self.save()
        if self._database:
            self._database.close()

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            database = sqlite3.connect(self._path)
            require_known(database.execute("PRAGMA user_version").fetchone()[0], FORMAT, self._path)
            database.executescript(_SCHEMA)
            self._database = database
        return self._database

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """Telemetry must never stop a board from serving."""
        try:
            yield
        except sqlite3.OperationalError as error:  # a full disk
            log.debug("the spool cannot be used just now: %s", error)
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            log.error("%s is damaged, and is started afresh: %s", self._path, error)
            if self._database:
                self._database.close()
            self._database, self._any_on_disk = None, False
            for file in self._path.parent.glob(f"{self._path.name}*"):
                discard(file)


_DROP_OLDEST = (
    "DELETE FROM reports WHERE rowid IN (SELECT rowid FROM reports ORDER BY rowid LIMIT 16)"
)


def _used_bytes(database: sqlite3.Connection) -> int:
    query = """SELECT (page_count - freelist_count) * page_size
               FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    return int(database.execute(query).fetchone()[0])


def _batch(rows: list[tuple[str, int, bytes]]) -> tuple[str, tuple[PeriodReport, ...]] | None:
    reports, size = [], 0
    for boot, _, body in rows[:_BATCH_REPORTS]:
        size += len(body)
        if boot != rows[0][0] or size > _BATCH_BYTES:
            break
        reports.append(msgspec.msgpack.decode(body, type=PeriodReport))
    return (rows[0][0], tuple(reports)) if reports else None
