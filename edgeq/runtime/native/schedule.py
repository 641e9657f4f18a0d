"""Decides which kernel computes which rows, in what order, on which thread.

Layers with large tensors between them form a chain, which runs a band of rows at a time. Such a
tensor never exists whole: it is a short window that slides down the image and stays in cache.
A chain is one stage. Each of its lanes, one to a thread, takes its own part of the last layer's
rows and computes all that those need, so threads meet only between stages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from edgeq.runtime.native.arena import Address, Buffer
from edgeq.runtime.native.kernels.kernel import OVERREAD, Kernel, KernelCode, ceil_div, round_up

# Bytes between two layers. Threads gain sooner, since a window never changes cores.
FUSED_FOR_CACHE, FUSED_FOR_THREADS = 96 << 10, 8 << 10
_MOST_OVERLAP = 1.2
BAND_BYTES = 48 << 10
LANE_CYCLES = 8000  # less work than this does not pay for meeting another thread


@dataclass(frozen=True, eq=False)
class PlacedKernel:
    """A kernel, and where its operands are when it runs whole."""

    place: str
    kernel: Kernel
    constants: Buffer
    inputs: tuple[Address, ...]
    output: Address
    output_bytes: int

    @property
    def row_bytes(self) -> int:
        return self.output_bytes // self.kernel.rows

    def reads(self, rows: range) -> tuple[int, int]:
        assert self.kernel.reads
        return self.kernel.reads(rows.start, rows.stop)


class KernelCall(NamedTuple):
    task: PlacedKernel
    code: KernelCode
    rows: range
    blocks: range
    inputs: tuple[Address, ...]
    output: Address
    scratch: Buffer


def continues(chain: Sequence[PlacedKernel], task: PlacedKernel, threads: int) -> bool:
    """Whether `task` should join the chain, given that it is the only reader of its output."""
    before, longer = chain[-1], [*chain, task]
    if not (before.kernel.reads and task.kernel.reads and task.inputs[0] == before.output):
        return False
    count, weights = _lane_count(longer, threads), before.constants.size + task.constants.size
    least = FUSED_FOR_THREADS if threads > 1 else FUSED_FOR_CACHE
    if before.output_bytes <= max(least, 2 * weights):
        return False
    # Neighbouring lanes both compute the rows at their border, more of them with each layer.
    slowest = max(
        sum(
            t.kernel.cost * len(r) / t.kernel.rows
            for t, r in zip(longer, _extents(longer, rows), strict=True)
        )
        for rows in _shares(task.kernel.rows, task.kernel.grain, count)
    )
    return count == 1 or slowest * count <= _MOST_OVERLAP * sum(t.kernel.cost for t in longer)


def _lane_count(chain: Sequence[PlacedKernel], threads: int) -> int:
    return max(min(threads, int(sum(task.kernel.cost for task in chain) // LANE_CYCLES)), 1)


def _extents(chain: Sequence[PlacedKernel], rows: range) -> list[range]:
    """The rows of each task that these rows of the last one need."""
    extents = [rows]
    for before, task in reversed(list(pairwise(chain))):
        extents.insert(0, _covering(before, *task.reads(extents[0])))
    return extents


def lanes_for(
    chain: Sequence[PlacedKernel], threads: int, slide: KernelCode
) -> list[list[KernelCall]]:
    last, count = chain[-1].kernel, _lane_count(chain, threads)
    rows, blocks = [range(last.rows)], [range(last.blocks)]
    # Divide whichever is larger, so that less has to be in both cores' caches.
    heavy = chain[-1].constants.size > chain[0].inputs[0].buffer.size + chain[0].output_bytes
    if len(chain) == 1 and (last.rows < 2 * last.grain or (heavy and last.blocks >= 2 * count)):
        blocks = _shares(last.blocks, 1, count)
    else:
        rows = _shares(last.rows, last.grain, count)
    return [_Lane(chain, some, share, slide).records for some in rows for share in blocks]


def _shares(total: int, grain: int, count: int) -> list[range]:
    count = min(count, total // grain)
    tiles = ceil_div(total, grain)
    ends = [min(tiles * k // count * grain, total - (count - k) * grain) for k in range(count)]
    return [range(*pair) for pair in pairwise([*ends, total])]


class _Lane:
    def __init__(
        self, chain: Sequence[PlacedKernel], rows: range, blocks: range, slide: KernelCode
    ) -> None:
        self.chain, self.blocks, self.slide = chain, blocks, slide
        self.records: list[KernelCall] = []
        self.scratch = Buffer(max(task.kernel.scratch for task in chain))
        self.remaining = _extents(chain, rows)
        # For each task but the last: its window, and which byte of the whole tensor starts it.
        self.windows = [Buffer(0) for _ in chain[:-1]]
        self.bases = [
            r.start * task.row_bytes for r, task in zip(self.remaining, chain, strict=True)
        ]
        largest = max((task.output_bytes for task in chain[:-1]), default=1)
        band = max(chain[-1].kernel.rows * BAND_BYTES // largest, 1)
        while self.remaining[-1]:
            self._advance(len(chain) - 1, self.remaining[-1].start + band, 0)

    def _advance(self, k: int, stop: int, keep: int) -> None:
        """Has task k compute the rows before `stop`. Its reader needs the bytes from `keep` on."""
        task, remaining = self.chain[k], self.remaining[k]
        if stop <= remaining.start:
            return
        count = round_up(stop - remaining.start, task.kernel.grain)
        rows = remaining if len(remaining) < count + task.kernel.grain else remaining[:count]
        self.remaining[k] = range(rows.stop, remaining.stop)
        inputs, output, blocks = task.inputs, task.output, self.blocks
        if k:
            first, end = task.reads(rows)
            self._advance(k - 1, ceil_div(end, self.chain[k - 1].row_bytes), first)
            inputs = (Address(self.windows[k - 1], -self.bases[k - 1]), *inputs[1:])
        if k < len(self.windows):
            window, blocks = self.windows[k], range(task.kernel.blocks)
            self._slide(k, keep, rows.start * task.row_bytes)
            window.size = max(window.size, rows.stop * task.row_bytes - self.bases[k] + OVERREAD)
            output = Address(window, -self.bases[k])
        self.records.append(
            KernelCall(task, task.kernel.code, rows, blocks, inputs, output, self.scratch)
        )

    def _slide(self, k: int, keep: int, end: int) -> None:
        """Moves the bytes that are still needed to the start of task k's window."""
        keep = max(min(keep, end), self.bases[k])
        if self.bases[k] < keep < end:
            source, target = (
                Address(self.windows[k], keep - self.bases[k]),
                Address(self.windows[k]),
            )
            moved = range(end - keep)
            self.records.append(
                KernelCall(
                    self.chain[k], self.slide, moved, range(1), (source,), target, self.scratch
                )
            )
        self.bases[k] = keep


def _covering(task: PlacedKernel, first: int, end: int) -> range:
    """At least a grain of rows, which hold these bytes of the task's output."""
    grain = task.kernel.grain
    start = min(first // task.row_bytes, task.kernel.rows - grain)
    return range(start, max(ceil_div(end, task.row_bytes), start + grain))
