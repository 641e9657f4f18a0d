"""Softmax and arg max: the kernels that look along a whole axis."""

import numpy as np

from edgeq.lowering.fixed_point import INT32_MAX, RECIPROCAL_START, RECIPROCAL_STEPS, high_multiply
from edgeq.lowering.primitives import ArgMax, Softmax
from edgeq.lowering.program import Step
from edgeq.runtime.native.ir import Var
from edgeq.runtime.native.isa.base import Isa
from edgeq.runtime.native.kernels.kernel import Call, Kernel, ceil_div, in_step


def softmax(isa: Isa, step: Step, primitive: Softmax) -> Kernel:
    f, count = Call(), step.output.shape[-1]
    table = f.keep(primitive.exponentials.astype(np.int32))
    for row in f.range(f.begin, f.end):
        source, target = f.inputs[0] + row * count, f.output + row * count
        largest = isa.widen(_largest(isa, source, count), "i64")
        total = [f.index(0)]
        for start, some in f.chunks(count, 4, total):
            for k in (start + k for k in range(some)):
                distance = largest - isa.widen((source + k).load("i8"), "i64")
                term = (table + distance * 4).load("i32")
                (f.scratch + k * 4).store(term)
                total[0] += (term.convert("zext", "i64") + (1 << 11)) >> 12
        scale, bits = _reciprocal(total[0])
        # Nothing is negative, so both roundings are one. Past 32 bits every share is 0 anyway.
        shift, lanes = (bits + 3).call("smin", 32) + 31, min(isa.lanes, 1 << count.bit_length() - 1)
        half = (f.index(1) << shift - 1) + (1 << 30)
        scale = scale.convert("trunc", "i32").splat(lanes).convert("zext", "i64")
        for start in f.tiles(0, count, lanes):
            terms = (f.scratch + start * 4).load("i32", lanes).convert("zext", "i64")
            shares = (terms * scale + half.splat(lanes)).op("lshr", shift.splat(lanes))
            levels = shares.convert("trunc", "i32").call("umin", 255).convert("trunc", "i8")
            (target + start).store(levels ^ np.iinfo(isa.byte).min)
    rows = step.output.size // count
    return Kernel("softmax", f, rows, rows * (3 * count + 60), 1, 1, 4 * count, in_step(count))


def _largest(isa: Isa, source: Var, count: int) -> Var:
    lanes = min(isa.width, 1 << count.bit_length() - 1)
    best = [(source + (count - lanes)).load("i8", lanes)]
    for start in source.function.range(0, count - lanes, lanes, best):
        best[0] = best[0].call(f"{isa.sign}max", (source + start).load("i8", lanes))
    return best[0].reduce(f"{isa.sign}max")


def _reciprocal(x: Var) -> tuple[Var, Var]:
    """`fixed_point.reciprocal`, in machine code."""
    zeros = x.call("ctlz", x.function.constant(0, "i1"))
    half = (x << zeros).op("lshr", 33)
    estimate = high_multiply(half, RECIPROCAL_START[1]) + RECIPROCAL_START[0]
    for _ in range(RECIPROCAL_STEPS):
        estimate += high_multiply(estimate, (1 << 29) - high_multiply(half, estimate)) << 2
    return (estimate << 1).call("smin", INT32_MAX), 64 - zeros


def arg_max(isa: Isa, step: Step, primitive: ArgMax) -> Kernel:
    """Each byte becomes a key with its position, counted backwards, in the low bits."""
    f, (rows, count, inner) = Call(), step.inputs[0].shape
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
