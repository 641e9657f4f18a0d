"""Telemetry over time, by release and board type.

Each report is added to a five-minute, an hourly and a daily row at once, and each kind of row is
kept for a fixed time. So the table's size follows the number of releases and board types in use,
and neither the number of devices nor the fleet's age.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from edgeq.fleet.storage.database import Database
from edgeq.ota.messages import CallCounts, PeriodReport
from edgeq.quality.speed.latency import Histogram, merge

_DAY = 24 * 3600
KEPT = {300: _DAY, 3600: 30 * _DAY, _DAY: 730 * _DAY}  # seconds in a row: for how long
_MOST = 1 << 53  # sums of what devices claim must stay within what can be stored


class Tally(Struct, frozen=True, omit_defaults=True):
    calls: int = 0
    errors: int = 0
    labelled: int = 0
    correct: int = 0
    latency: Histogram = Histogram()

    @classmethod
    def sum(cls, parts: Sequence["Tally | CallCounts"]) -> "Tally":
        latency = merge(part.latency for part in parts)
        if latency.count > _MOST:
            latency = Histogram()
        return cls(
            min(sum(part.calls for part in parts), _MOST),
            min(sum(part.errors for part in parts), _MOST),
            min(sum(part.labelled for part in parts), _MOST),
            min(sum(part.correct for part in parts), _MOST),
            latency,
        )

    @property
    def accuracy(self) -> float | None:
        return min(self.correct / self.labelled, 1.0) if self.labelled else None


class Period(Struct, frozen=True):
    start: int
    name: str
    release: str
    board: str
    tally: Tally


class History:
    """Gathers reports, and writes them in one go."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._pending: dict[tuple[int, str, str, str], list[CallCounts]] = defaultdict(list)

    def add(self, report: PeriodReport, board: str, now: float) -> None:
        # A spooled report belongs where it was made, unless the board's clock is plainly wrong.
        made = report.time if now - KEPT[3600] < report.time <= now else int(now)
        for usage in report.models:
            self._pending[made - made % min(KEPT), usage.name, usage.release, board].append(usage)

    def save(self) -> None:
        where = "span = ? AND start = ? AND name = ? AND release = ? AND board = ?"
        for (made, *series), usages in self._pending.items():
            added = Tally.sum(usages)
            for span in KEPT:
                key = span, made - made % span, *series
                rows = self._db.run(f"SELECT value FROM history WHERE {where}", *key)
                total = Tally.sum([added, *(_tally(value) for (value,) in rows)])
                value = msgspec.msgpack.encode(total)
                self._db.run("REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?)", *key, value)
        self._pending.clear()

    def prune(self, now: float) -> None:
        for span, kept in KEPT.items():
            self._db.run("DELETE FROM history WHERE span = ? AND start < ?", span, now - kept)

    def read(self, span: int, name: str | None = None) -> list[Period]:
        rows = self._db.run(
            "SELECT start, name, release, board, value FROM history "
            "WHERE span = ? AND name = coalesce(?, name) ORDER BY start",
            span,
            name,
        )
        return [Period(row[0], row[1], row[2], row[3], _tally(row[4])) for row in rows]


def _tally(value: bytes) -> Tally:
    return msgspec.msgpack.decode(value, type=Tally)
