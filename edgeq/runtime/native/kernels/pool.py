"""Pools and reductions, on an input that is already padded: a vector of channels at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod

import numpy as np

from edgeq.codegen.ir import Index, Var
from edgeq.codegen.isa.base import Isa
from edgeq.codegen.isa.scaling import Sums
from edgeq.lowering.program import Step
from edgeq.lowering.windows import AveragePool, MaxPool, SumPool, Window
from edgeq.runtime.native.kernels.kernel import (
    Kernel,
    KernelCode,
    ceil_div,
    store_spans,
    under_window,
    vector_spans,
)

_TAPS = 8  # in a round of the inner loop; their sum fits 16 bits


class _Walk:
    """The loops that all pools share."""

    def __init__(self, isa: Isa, step: Step, window: Window) -> None:
        self.isa, self.f, self.window = isa, KernelCode(), window
        self.batch, self.height, self.width, self.channels = step.inputs[0].shape
        self.count = min(self.channels, isa.width)
        self.lanes = max(1 << (self.count - 1).bit_length(), isa.lanes)
        self.blocks = ceil_div(self.channels, self.count)

    def places(self) -> Iterator[tuple[Index, Var, Var]]:
        """Each output pixel's number, and where a block of its channels is read and written."""
        f, (rows, columns), (down, across) = self.f, self.window.output, self.window.stride
        for image in f.range(0, self.batch):
            for row in f.range(f.begin, f.end):
                for column in f.range(0, columns):
                    corner = (image * self.height + row * down) * self.width + column * across
                    pixel = row * columns + column
                    for block in f.blocks(self.blocks):
                        first = f.index(block * self.count).call("smin", self.channels - self.count)
                        target = f.output + (image * rows * columns + pixel) * self.channels + first
                        yield pixel, f.inputs[0] + corner * self.channels + first, target

    def taps(self, source: Var, state: list[Var]) -> Iterator[list[Var]]:
        """The window's vectors, a few at a time."""
        f, (rows, columns) = self.f, self.window.size
        if columns == self.width:
            rows, columns = 1, rows * columns
        for row in range(rows) if rows <= 3 else f.range(0, rows, 1, state):
            for start, count in f.chunks(columns, _TAPS, state):
                first = source + (row * self.width + start) * self.channels
                yield [(first + k * self.channels).load("i8", self.lanes) for k in range(count)]

    def total(self, source: Var) -> Var:
        state = [self.f.constant(0, "i32", self.lanes)]
        for taps in self.taps(source, state):
            some = reduce(Var.__add__, (self.isa.widen(tap, "i16") for tap in taps))
            state[0] += some.convert("sext", "i32")
        return state[0]

    def store(self, target: Var, total: Var, narrow: Callable[[Sequence[Var]], Var]) -> None:
        spans = vector_spans(0, self.count, self.isa.lanes)
        store_spans(
            target, spans, [total.part(span.offset, self.isa.lanes) for span in spans], narrow
        )

    def kernel(self, name: str) -> Kernel:
        window, row_bytes = self.window, self.width * self.channels

        cost = self.batch * prod(window.output) * self.blocks * (2 * prod(window.size) + 4)
        streamed = under_window(window, row_bytes, self.height) if self.batch == 1 else None
        return Kernel(name, self.f, window.output[0], cost, 1, self.blocks, reads=streamed)


def max_pool(isa: Isa, step: Step, pool: MaxPool) -> Kernel:
    walk, offset = _Walk(isa, step, pool.window), isa.offset(step.output.dtype)
    for _, source, target in walk.places():
        state = [walk.f.constant(pool.low + offset, "i8", walk.lanes)]
        for taps in walk.taps(source, state):
            state[0] = reduce(lambda a, b: a.call(f"{isa.sign}max", b), [*taps, state[0]])
        target.store(isa.clamp(state[0], -128, pool.high + offset).part(0, walk.count))
    return walk.kernel("max pool")


def average_pool(isa: Isa, step: Step, pool: AveragePool) -> Kernel:
    walk, offset = _Walk(isa, step, pool.window), isa.offset(step.output.dtype)
    taps = prod(pool.window.size)
    real = "float" if taps < 1 << 15 else "double"  # wide enough to truncate as integers would

    def narrow(vectors: Sequence[Var]) -> Var:
        return isa.clamp(isa.narrow(vectors), pool.low + offset, pool.high + offset)

    counts = walk.f.keep(pool.counts.astype(np.int32))
    for pixel, source, target in walk.places():
        count = (counts + pixel * 4).load("i32").splat(walk.lanes)
        total = walk.total(source) - offset * taps
        total += total.compare("slt", 0).select(0 - (count >> 1), count >> 1)
        mean = total.convert("sitofp", real).op("div", count.convert("sitofp", real))
        walk.store(target, mean.convert("fptosi", "i32") + offset, narrow)
    return walk.kernel("average pool")


def sum_pool(isa: Isa, step: Step, pool: SumPool) -> Kernel:
    walk, taps, held = _Walk(isa, step, pool.window), prod(pool.window.size), np.iinfo(isa.byte)
    bias = pool.bias - isa.offset(step.inputs[0].dtype) * taps
    scaler = isa.scaler(Sums.of(isa, pool.requantize, bias, held.min * taps, held.max * taps))
    start, *fields = (walk.f.constant(field, "i32", isa.lanes) for field in scaler.fields[:, 0])

    def narrow(vectors: Sequence[Var]) -> Var:
        return scaler.narrow([scaler.scale(vector + start, fields) for vector in vectors])

    for _, source, target in walk.places():
        walk.store(target, walk.total(source), narrow)
    return walk.kernel("sum")
