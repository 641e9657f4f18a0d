"""Reads FlatBuffer tables from bytes that cannot be trusted.

The generated readers follow any offset that they are given. Here each one is checked against the
end of the file. Tables may also share children, so a small file can describe an enormous model:
what is decoded is charged to a budget in proportion to the file's size.
"""

from collections.abc import Iterator
from struct import calcsize, unpack_from
from typing import Any

import numpy as np

from edgeq.model.graph import Array


class BadBuffer(Exception):
    """The bytes do not hold what they claim to."""


class Bytes:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._budget = 8 * len(data) + 2**16

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def charge(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise BadBuffer("its tables describe far more than a file of this size can hold")

    def require(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.data):
            raise BadBuffer(
                f"it refers to {size:,} bytes at offset {start:,}, "
                f"but is only {len(self.data):,} bytes long"
            )

    def number(self, kind: str, at: int) -> Any:
        self.require(at, calcsize(kind))
        return unpack_from("<" + kind, self.data, at)[0]

    def follow(self, at: int) -> int:
        target: int = at + self.number("I", at)
        return target


class Table:
    """Fields are named by slot, their position in the schema; kinds are `struct` codes."""

    def __init__(self, source: Bytes, at: int) -> None:
        source.charge(32)
        self._source, self._at = source, at
        layout = at - source.number("i", at)
        size = source.number("H", layout)
        if size < 4 or size % 2:
            raise BadBuffer(f"the table at offset {at:,} has a layout of {size} bytes")
        source.require(layout, size)
        self._offsets = unpack_from(f"<{min(size // 2 - 2, 32)}H", source.data, layout + 4)

    def has(self, slot: int) -> bool:
        return slot < len(self._offsets) and self._offsets[slot] != 0

    def number(self, slot: int, kind: str, default: Any = 0) -> Any:
        if not self.has(slot):
            return default
        return self._source.number(kind, self._at + self._offsets[slot])

    def table(self, slot: int) -> "Table | None":
        return Table(self._source, self._target(slot)) if self.has(slot) else None

    def tables(self, slot: int) -> Iterator["Table"]:
        start, count = self._vector(slot, 4)
        return (Table(self._source, self._source.follow(start + 4 * i)) for i in range(count))

    def numbers(self, slot: int, kind: str) -> tuple[Any, ...]:
        start, count = self._vector(slot, calcsize(kind))
        self._source.charge(count * calcsize(kind))
        return unpack_from(f"<{count}{kind}", self._source.data, start)

    def array(self, slot: int, dtype: Any) -> Array:
        """A read-only view of the file."""
        width = np.dtype(dtype).itemsize
        start, count = self._vector(slot, width)
        self._source.charge(count * width)
        return np.frombuffer(self._source.data, dtype, count, start)

    def text(self, slot: int) -> str:
        """Names end up on terminals, so control characters are replaced."""
        text = self.array(slot, np.uint8).tobytes().decode(errors="replace")
        if text.isprintable():
            return text
        return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)

    def _target(self, slot: int) -> int:
        return self._source.follow(self._at + self._offsets[slot])

    def _vector(self, slot: int, width: int) -> tuple[int, int]:
        if not self.has(slot):
            return 0, 0
        at = self._target(slot)
        count = self._source.number("I", at)
        self._source.require(at + 4, count * width)
        return at + 4, count
