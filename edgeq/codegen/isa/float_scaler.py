"""Exact requantization in four AVX-512 float instructions, where integers take ten.

The reference is floor(sum * m + c) for a 31-bit m (see scaling.py). Two float32s hold m exactly,
and the whole part of c / m goes into the accumulator, which leaves a small b:

    floor(x * m_high + (x * m_low + b))

The outer multiply-add rounds down, so only the inner one can err. b is moved to the middle of the
range in which none of the channel's 255 thresholds changes, and that range has to exceed the error.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from edgeq.codegen.ir import Var
from edgeq.codegen.isa.base import Isa
from edgeq.codegen.isa.scaling import Scaler, Sums
from edgeq.lowering.fixed_point import multiply, saturate
from edgeq.model.graph import Array

_DOWNWARD = 9  # as an AVX-512 rounding operand


class FloatScaler(Scaler):
    lifted: bool  # some channel counts from a level other than 0, which is added back

    @classmethod
    def proven(cls, isa: Isa, sums: Sums) -> Self | None:
        right = np.maximum(-sums.shift, 0)
        slope = np.maximum(sums.multiplier, 1) << np.maximum(sums.shift, 0)
        m, unit = np.ldexp(slope, -31 - right), 1 << (31 + right)
        borrow = np.where(right > 0, 1 << 31, 0)
        addend = (1 << 30) + (unit >> 1) * (right > 0)
        centre, margin = _clearance(sums, slope, unit, addend, borrow)

        first, last = (_level(sums, sums.bias + end) for end in (sums.least, sums.most))
        varies = first != last
        # Nearly dead channels have more sums between levels 0 and 255 than float32 can count.
        lift = np.where(varies & ((last + 2) / m > 2**24), (first + last) // 2, 0)
        whole = addend + centre + (sums.zero_point - lift).astype(object) * unit
        moved = np.where(varies, whole // slope, 0).astype(np.int64)
        b = (whole % slope).astype(np.float64) / unit
        start = np.where(varies, sums.bias + moved, 0)

        reach = np.maximum(abs(start + sums.least), abs(start + sums.most))
        counted = np.minimum(reach, (np.maximum(last - lift, lift - first) + 2) / m + 1)
        high = m.astype(np.float32)
        error = (abs(m - high) * counted + 2 * (m + borrow / unit)) * 2.0**-23
        exact = (counted <= 2**24) & (error < margin / unit) & (reach * np.maximum(m, 0.5) < 2**30)
        if not (exact | ~varies).all():
            return None

        scaler = cls(isa, sums)
        scaler.lifted = bool(lift.any())
        floats = [high * varies, (m - high) * varies, np.where(varies, b, first)]
        floats += [np.where(varies, b - borrow / unit, first)] * sums.signed
        integers = [saturate(moved)] * sums.signed + [lift] * scaler.lifted
        fields = [start, *np.array(floats, np.float32).view(np.int32), *integers]
        scaler.fields = np.array(fields, np.int32)
        return scaler

    def scale(self, accumulator: Var, fields: Sequence[Var]) -> Var:
        f = accumulator.function
        high, low, b = (field.view("float") for field in fields[:3])
        if self.sums.signed:
            b = accumulator.compare("slt", fields[4]).select(fields[3].view("float"), b)
        x, downward = accumulator.convert("sitofp", "float"), f.constant(_DOWNWARD, "i32")
        real = x.call("x86.avx512.vfmadd.ps.512", high, x.call("fma", low, b), downward)
        arguments = (real, accumulator.like(0), f.constant(-1, "i16"), downward)
        level = f.call("x86.avx512.mask.cvtps2dq.512", "i32", 16, *arguments)
        return level + fields[-1] if self.lifted else level


def _level(sums: Sums, total: Array) -> Array:
    return np.clip(
        multiply(total, sums.multiplier, sums.shift) + sums.zero_point, sums.low, sums.high
    )


def _clearance(
    sums: Sums, slope: Array, unit: Array, addend: Array, borrow: Array
) -> tuple[Array, Array]:
    """The middle and half the width of the changes to `addend` that move no threshold."""
    steps = np.arange(sums.low, sums.high + 2)[1:, None] - sums.zero_point
    # By how much the first sum that reaches each level passes it.
    past = (addend % slope - borrow * (steps <= 0) - steps * (unit % slope)) % slope
    below, above = past.min(axis=0), slope - past.max(axis=0)
    return (above - below) // 2, (above + below) // 2 - 1
