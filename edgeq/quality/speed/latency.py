"""Latency as counts in fixed buckets, so that boards and minutes can be added together.

Each doubling of time is cut into 16 equal buckets. A bucket's number comes from the bit length
of the nanoseconds, with no logarithm, and its middle is within 3.2% of any time in it.
"""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

_BUCKETS = 640  # the last holds everything from 2.4 hours up


class Histogram(Struct, frozen=True, array_like=True):
    """`counts[i]` calls fell in bucket `first + i`."""

    first: Annotated[int, Meta(ge=0, lt=_BUCKETS)] = 0
    counts: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=_BUCKETS)] = ()

    @property
    def count(self) -> int:
        return sum(self.counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        return merge([self, other])

    def percentile_ms(self, percent: float) -> float | None:
        """The time that `percent` of the calls did not exceed, or None if there were no calls."""
        wanted, seen = self.count * percent / 100, 0
        for bucket, count in enumerate(self.counts, self.first):
            seen += count
            if count and seen >= wanted:
                return _middle_ms(bucket)
        return None

    def buckets(self) -> list[tuple[float, int]]:
        """Each occupied bucket's middle in milliseconds, and its count."""
        numbered = enumerate(self.counts, self.first)
        return [(_middle_ms(bucket), count) for bucket, count in numbered if count]


class Recorder:
    """The mutable side, for the path of a call."""

    def __init__(self) -> None:
        self._counts = [0] * _BUCKETS

    def add(self, nanoseconds: int) -> None:
        shift = (nanoseconds | 16).bit_length() - 5
        bucket = (shift << 4) + (nanoseconds >> shift)
        self._counts[bucket if bucket < _BUCKETS else -1] += 1

    def take(self) -> Histogram:
        """The calls since the last `take`."""
        counts, self._counts = self._counts, [0] * _BUCKETS
        return _trimmed(counts)


def merge(histograms: Iterable[Histogram]) -> Histogram:
    counts = [0] * _BUCKETS
    for histogram in histograms:
        for bucket, count in enumerate(histogram.counts, histogram.first):
            if count:
                counts[bucket if bucket < _BUCKETS else -1] += count
    return _trimmed(counts)


def _trimmed(counts: list[int]) -> Histogram:
    used = [bucket for bucket, count in enumerate(counts) if count]
    return Histogram(used[0], tuple(counts[used[0] : used[-1] + 1])) if used else Histogram()


def _middle_ms(bucket: int) -> float:
    shift = max(bucket // 16 - 1, 0)
    lowest, width = (bucket - 16 * shift) << shift, 1 << shift
    return (lowest + (width - 1) / 2) / 1e6
