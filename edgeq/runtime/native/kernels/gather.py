"""Any rearrangement of values, given as the position in the inputs of each output value.

The kernel is the first that fits: vector shuffles for a short pattern that repeats, nested loops
for a strided view of each input, and a table of runs to copy for anything else.
"""

from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from edgeq.codegen.isa.base import Isa
from edgeq.lowering.program import Step, Value
from edgeq.model.graph import Array
from edgeq.runtime.native.kernels.kernel import Kernel, KernelCode
from edgeq.runtime.native.kernels.shuffle import shuffle
from edgeq.runtime.native.kernels.strided import Axis, Box, Boxes, boxes, copy_run

LONGEST_RUN = 1024  # values; a constant that repeats is an input of this length
_PARTS = 16  # rows that a copy is divided into
_MOST_BOXES, _MOST_LOOPS = 8, 64
_LONGEST_PERIOD = 512


@dataclass(frozen=True, eq=False)
class Gather:
    positions: Array  # for each output value, counted through the inputs laid end to end


def starts_of(inputs: tuple[Value, ...]) -> Array:
    return np.array([0, *accumulate(value.size for value in inputs)])


def gather(isa: Isa, step: Step, primitive: Gather) -> Kernel:
    positions, starts = primitive.positions.ravel(), starts_of(step.inputs)
    sources = (np.searchsorted(starts, positions, "right") - 1).astype(np.int32)
    offsets = positions - starts[sources]
    begins = np.flatnonzero(
        (np.diff(positions, prepend=-2) != 1) | (np.diff(sources, prepend=-1) != 0)
    )
    if step.output.is_byte and len(positions) < 16 * len(begins):
        for period in accumulate(reversed(step.output.shape), mul):
            short = period <= _LONGEST_PERIOD
            if short and (kernel := shuffle(isa, step, sources, offsets, period)):
                return kernel
    if step.output.is_byte and len(step.inputs) <= _MOST_BOXES:
        places = (np.flatnonzero(sources == k) for k in range(len(step.inputs)))
        found = [_as_box(offsets[written], written) for written in places]
        if all(found):
            return boxes(isa, step, Boxes(tuple(filter(None, found))))
    return _copy(isa, step, sources, offsets, begins)


def _as_box(read: Array, written: Array) -> Box | None:
    """If both are the offsets of a strided view, and the written one has contiguous runs."""
    pairs, axes = np.stack([read, written]), list[Axis]()
    while pairs.shape[1] > 1:
        steps = np.diff(pairs)
        size = int(np.argmax((steps != steps[:, :1]).any(axis=0)) or steps.shape[1]) + 1
        if pairs.shape[1] % size or (steps[:, 0] != np.diff(pairs.reshape(2, -1, size)).T).any():
            return None
        axes.insert(0, Axis(size, *steps[:, 0].tolist()))
        pairs = pairs[:, ::size]
    box = Box(int(read[0]), int(written[0]), tuple(axes) or (Axis(1, 1, 1),))
    return box if box.axes[-1].written == 1 else None


def _copy(isa: Isa, step: Step, sources: Array, offsets: Array, begins: Array) -> Kernel:
    """A loop for each length of run from each input, over a table of offsets."""
    f, size, total = KernelCode(len(step.inputs)), step.output.dtype.itemsize, len(sources)
    long = np.diff(begins, append=total) > LONGEST_RUN
    cuts = [
        np.arange(a, b, LONGEST_RUN) for a, b in np.stack([begins, [*begins[1:], total]], 1)[long]
    ]
    begins = np.unique(np.concatenate([begins, *cuts]))
    kinds = sources[begins].astype(np.int64) << 16 | np.diff(begins, append=total)
    if len(np.unique(kinds)) > _MOST_LOOPS + len(step.inputs):
        begins, kinds = np.arange(total), sources.astype(np.int64) << 16 | 1
    for kind in np.unique(kinds).tolist():
        runs, source, length = begins[kinds == kind], f.inputs[kind >> 16], (kind & 0xFFFF) * size
        table = f.keep(np.stack([offsets[runs], runs], axis=1).astype(np.uint32) * size)
        first, end = ((part * len(runs)).op("udiv", _PARTS) for part in (f.begin, f.end))
        for _ in f.when(first.compare("slt", end)):
            for run in f.range(first, end):
                entry = table + run * 8
                read, written = ((entry + k).load("i32").convert("zext", "i64") for k in (0, 4))
                copy_run(isa, source + read, f.output + written, length)
    cost = 2 * len(begins) + total * size / isa.width
    return Kernel("copy", f, _PARTS, cost)
