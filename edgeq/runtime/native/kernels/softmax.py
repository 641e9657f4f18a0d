"""Softmax and arg max: the kernels that look along a whole axis."""

import numpy as np

from edgeq.codegen.ir import Var
from edgeq.codegen.isa.base import Isa
from edgeq.lowering.fixed_point import RECIPROCAL_START, RECIPROCAL_STEPS
from edgeq.lowering.primitives import ArgMax, Softmax
from edgeq.lowering.program import Step
from edgeq.runtime.native.kernels.kernel import Kernel, KernelCode, ceil_div, in_step, round_up

_MOST_ROWS, _MOST_VALUES = 64, 2048  # at a time


def softmax(isa: Isa, step: Step, primitive: Softmax) -> Kernel:
    """A few rows at a time, so that short ones fill vectors too."""
    f, count = KernelCode(), step.output.shape[-1]
    rows, lanes = step.output.size // count, min(isa.lanes, 1 << count.bit_length() - 1)
    together = 1 << min(rows, _MOST_ROWS, max(_MOST_VALUES // count, 1)).bit_length() - 1
    size, wide = round_up(together * count, isa.width), _widest(isa, count)
    terms, distances, totals = (f.scratch + k * size for k in (0, 4, 5))
    factors, shifts = totals + 8 * together, totals + 12 * together
    planes = primitive.exponentials[::-1].astype("<u4").view(np.uint8).reshape(256, 4).T
    # A table for each byte of an exponential, by a held value that is highest for the row's best.
    lowest = int(np.iinfo(isa.byte).min)
    tables = [isa.table(np.roll(plane, lowest)) for plane in planes]
    kept = [f.keep(table.data) for table in tables]
    total_type = "i32" if count < 1 << 12 else "i64"
    for first in f.tiles(f.begin, f.end, together):
        for row in f.range(0, together):
            source = f.inputs[0] + (first + row) * count
            lift = (lowest + 255 - _largest(isa, source, count)).splat(wide)
            for at in f.tiles(0, count, wide):
                (distances + row * count + at).store((source + at).load("i8", wide) + lift)
        for at in f.range(0, size, isa.width):
            x = (distances + at).load("i8", isa.width)
            found = [table.load(data)(x) for table, data in zip(tables, kept, strict=True)]
            for k, vector in enumerate(isa.words_of(found)):
                (terms + at * 4 + k * isa.width).store(vector)
        for row in f.range(0, together):
            total = [f.constant(0, total_type, lanes)]
            for start, some in f.chunks(count, 4 * lanes, total):
                for at in range(0, some, lanes):
                    x = (terms + (row * count + start + at) * 4).load("i32", lanes)
                    x &= f.vector([-(at + k < some) for k in range(lanes)], "i32")
                    total[0] += (x + (1 << 11)).op("lshr", 12).convert("zext", total_type)
            (totals + row * 8).store(total[0].reduce("add").convert("zext", "i64"))
        for row in f.range(0, together, isa.lanes):
            scale, bits = _reciprocal(isa, (totals + row * 8).load("i64", min(together, isa.lanes)))
            (factors + row * 4).store(scale)
            (shifts + row * 4).store((bits + 2).call("smin", 31))  # past that, every share is 0
        for row in f.range(0, together):
            factor, shift = ((p + row * 4).load("i32").splat(isa.lanes) for p in (factors, shifts))
            for at in f.tiles(0, count, wide):
                own, levels = terms + (row * count + at) * 4, []
                for k in range(0, wide, isa.lanes):
                    x = isa.high_multiply((own + 4 * k).load("i32", isa.lanes), factor)
                    levels.append((x.op("lshr", shift) + 1).op("lshr", 1) + lowest)
                held = isa.narrow((levels * 4)[:4]).part(0, wide)
                (f.output + (first + row) * count + at).store(held)
    cost, scratch = rows * (8 * count / isa.lanes + 15), 5 * size + 16 * together + isa.width
    return Kernel("softmax", f, rows, cost, together, 1, scratch, in_step(count))


def _widest(isa: Isa, count: int) -> int:
    return min(isa.width, 1 << count.bit_length() - 1)


def _largest(isa: Isa, source: Var, count: int) -> Var:
    lanes = _widest(isa, count)
    best = [(source + (count - lanes)).load("i8", lanes)]
    for start in source.function.range(0, count - lanes, lanes, best):
        best[0] = best[0].call(f"{isa.sign}max", (source + start).load("i8", lanes))
    return best[0].reduce(f"{isa.sign}max")


def _reciprocal(isa: Isa, x: Var) -> tuple[Var, Var]:
    """`fixed_point.reciprocal`, in machine code."""
    zeros, times = x.call("ctlz", x.function.constant(0, "i1")), isa.high_multiply
    half = (x << zeros).op("lshr", 33).convert("trunc", "i32")
    estimate = times(half, half.like(RECIPROCAL_START[1])) + RECIPROCAL_START[0]
    for _ in range(RECIPROCAL_STEPS):
        estimate += times(estimate, (1 << 29) - times(half, estimate)) << 2
    return estimate.call("sadd.sat", estimate), 64 - zeros.convert("trunc", "i32")


def arg_max(isa: Isa, step: Step, primitive: ArgMax) -> Kernel:
    """Each byte becomes a key with its position, counted backwards, in the low bits."""
    f, (rows, count, inner) = KernelCode(), step.inputs[0].shape
    key, bits = ("i16", 8) if count <= 256 else ("i32", 24)
    last, size = (1 << bits) - 1, primitive.dtype.itemsize
    lanes = min(1 << (inner if inner > 1 else count).bit_length() - 1, isa.width // 2)
    largest = f"{isa.sign}max"

    def keys(pointer: Var, positions: Var) -> Var:
        return isa.widen(pointer.load("i8", lanes), key) << bits | last - positions

    def position(keys: Var) -> Var:
        return (last - (keys & last)).convert("zext", f"i{8 * size}")

    for row in f.range(f.begin, f.end):
        source, target = f.inputs[0] + row * (count * inner), f.output + row * (inner * size)
        if inner == 1:
            steps = f.vector(range(lanes), key)
            best = [keys(source + (count - lanes), steps + (count - lanes))]
            for start in f.range(0, count - lanes, lanes, best):
                offset = f.index(start).convert("trunc", key).splat(lanes)
                best[0] = best[0].call(largest, keys(source + start, steps + offset))
            target.store(position(best[0].reduce(largest)))
            continue
        for start in f.tiles(0, inner, lanes):
            best = [keys(source + start, f.constant(0, key, lanes))]
            for k in f.range(1, count, 1, best):
                here = f.index(k).convert("trunc", key).splat(lanes)
                best[0] = best[0].call(largest, keys(source + start + k * inner, here))
            (target + start * size).store(position(best[0]))
    cost = rows * (2 * ceil_div(count * inner, lanes) + 4)
    return Kernel("arg max", f, rows, cost, reads=in_step(count * inner))
