"""Bilinear resizing, a row of the output at a time."""

from collections.abc import Callable

import numpy as np

from edgeq.codegen.ir import Index, Var
from edgeq.codegen.isa.base import Isa
from edgeq.lowering.primitives import Bilinear, Neighbours
from edgeq.lowering.program import Step
from edgeq.runtime.native.kernels.kernel import (
    OVERREAD,
    Kernel,
    KernelCode,
    ceil_div,
    store_spans,
    vector_spans,
)

# Given the byte offsets of the left and right neighbours and the right one's share: held levels.
_Blend = Callable[[Var, Var, Var], Var]


def bilinear(isa: Isa, step: Step, resize: Bilinear) -> Kernel:
    f, offset = KernelCode(), isa.offset(step.output.dtype)
    batch, height, width, channels = step.inputs[0].shape
    _, rows, columns, _ = step.output.shape
    row_bytes, in_floats = width * channels, resize.rows.share.dtype.kind == "f"
    entries = f.keep(_table(resize.rows, row_bytes) + _table(resize.columns, channels))

    def entry(number: Index) -> tuple[Var, Var, Var]:
        at = entries + number * 12
        return at.load_index(), (at + 4).load_index(), (at + 8).load("i32").splat(isa.lanes)

    for image in f.range(0, batch):
        source = f.inputs[0] + image * (height * row_bytes)
        for row in f.range(f.begin, f.end):
            above, below, down = entry(row)
            if in_floats:
                blend = _in_floats(isa, source + above, source + below, down, offset)
            else:
                blend = _in_integers(isa, f, source + above, source + below, down, row_bytes, step)
            for column in f.range(0, columns):
                left, right, across = entry(column + rows)
                target = f.output + ((image * rows + row) * columns + column) * channels
                for start, count in f.chunks(channels, isa.width, []):
                    spans = vector_spans(0, count, isa.lanes)
                    levels = [
                        blend(left + start + at, right + start + at, across) for at, _ in spans
                    ]
                    store_spans(target + start, spans, levels, isa.narrow)

    def reads(begin: int, end: int) -> tuple[int, int]:
        first, last = int(resize.rows.first[begin]), int(resize.rows.second[end - 1])
        return first * row_bytes, (last + 1) * row_bytes

    return Kernel(
        "bilinear",
        f,
        rows,
        batch * rows * columns * (2 * ceil_div(channels, isa.lanes) + 2),
        scratch=4 * row_bytes + 2 * OVERREAD,
        reads=reads if batch == 1 else None,
    )


def _table(axis: Neighbours, pitch: int) -> bytes:
    entries = [axis.first * pitch, axis.second * pitch, axis.share.view(np.int32)]
    return np.array(entries, np.int32).T.tobytes()


def _in_integers(
    isa: Isa, f: KernelCode, above: Var, below: Var, down: Var, count: int, step: Step
) -> _Blend:
    """Blends the two rows into scratch first, which leaves two taps for each output."""
    offset, half = isa.offset(step.output.dtype), 1 << 19
    for at in f.range(0, count, isa.lanes):
        upper, lower = (isa.widen((row + at).load("i8", isa.lanes)) for row in (above, below))
        # Adding half a step here rounds the final sum, whose shares add up to 1024.
        (f.scratch + at * 4).store((upper << 10) + (lower - upper) * down + (half >> 10))

    def blend(left: Var, right: Var, across: Var) -> Var:
        a, b = ((f.scratch + at * 4).load("i32", isa.lanes) for at in (left, right))
        total = a * (1024 - across) + b * across
        if step.output.dtype == np.int8:
            total += total.compare("slt", (offset << 20) + half).convert("sext", "i32")
        return total >> 20

    return blend


def _in_floats(isa: Isa, above: Var, below: Var, down: Var, offset: int) -> _Blend:
    def blend(left: Var, right: Var, across: Var) -> Var:
        dy, dx = down.view("float"), across.view("float")
        a, b, c, d = (
            (isa.widen((row + at).load("i8", isa.lanes)) - offset).convert("sitofp", "float")
            for at in (left, right)
            for row in (above, below)
        )
        total = a * (1 - dy) * (1 - dx) + b * dy * (1 - dx) + c * (1 - dy) * dx + d * dy * dx
        return (total + 0.5).convert("fptosi", "i32") + offset

    return blend
