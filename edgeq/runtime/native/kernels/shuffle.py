"""Moves whose pattern repeats with few bytes in a row, such as a channel shuffle."""

from collections.abc import Iterator
from math import gcd

import numpy as np

from edgeq.codegen.ir import Var
from edgeq.codegen.isa.base import Isa
from edgeq.lowering.program import Step
from edgeq.model.graph import Array
from edgeq.runtime.native.kernels.kernel import Kernel, KernelCode

_MOST_LOADS = 6  # for one output vector


def shuffle(isa: Isa, step: Step, sources: Array, offsets: Array, period: int) -> Kernel | None:
    """If each input advances by a stride of its own every `period` outputs."""
    rows, width = len(sources) // period, isa.width
    sources, offsets = sources.reshape(rows, period), offsets.reshape(rows, period)
    advances = offsets[min(1, rows - 1)] - offsets[0]
    strides = dict(zip(sources[0].tolist(), advances.tolist(), strict=True))
    if (
        (sources != sources[0]).any()
        or advances.tolist() != [strides[source] for source in sources[0]]
        or (np.diff(offsets, axis=0) != advances).any()
    ):
        return None
    grain = min(width // gcd(width, period), max(4 * width // period, 1), rows)
    picks = list(
        zip(sources[:grain].ravel().tolist(), offsets[:grain].ravel().tolist(), strict=True)
    )
    vectors = [picks[start : start + width] for start in range(0, len(picks), width)]
    windows = [list(_windows(vector, width)) for vector in vectors]
    if max(map(len, windows)) > _MOST_LOADS:
        return None
    f = KernelCode(len(step.inputs))
    for row in f.tiles(f.begin, f.end, grain):
        bases = {source: f.inputs[source] + row * stride for source, stride in strides.items()}
        for k, (vector, loads) in enumerate(zip(vectors, windows, strict=True)):
            (f.output + row * period + k * width).store(_collect(bases, vector, loads, width))
    return Kernel("shuffle", f, rows, rows / grain * sum(map(len, windows)), grain)


def _windows(picks: list[tuple[int, int]], width: int) -> Iterator[tuple[int, int]]:
    """The fewest vector loads that cover these bytes, as input and offset."""
    last = (-1, 0)
    for source, offset in sorted(picks):
        if source != last[0] or offset >= last[1] + width:
            yield (last := (source, offset))


def _collect(
    bases: dict[int, Var], picks: list[tuple[int, int]], windows: list[tuple[int, int]], width: int
) -> Var:
    loads = [(bases[source] + start).load("i8", width) for source, start in windows]
    # Where each wanted byte is: in the result so far, or in one of the loads still to come.
    places = [
        next(
            k * width + at - start
            for k, (s, start) in enumerate(windows)
            if s == source and at < start + width
        )
        for source, at in picks
    ]
    result = loads[0]
    for k, vector in enumerate(loads[1:], 1):
        mask = [
            at if at < width else at - (k - 1) * width if at // width == k else -1 for at in places
        ]
        result = result.shuffle(mask + [-1] * (width - len(mask)), vector)
        places = [lane if at // width <= k else at for lane, at in enumerate(places)]
    return result.shuffle(places)
