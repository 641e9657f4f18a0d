"""Requantization: from a layer's 32-bit sums to its output bytes, exactly.

The reference rounds twice, but for a right shift s >= 1 that is one floor:

    (sum * multiplier + 2**30 + 2**(30 + s) - (2**31 if sum < 0 else 0)) >> (31 + s)

`WideScaler` computes that in 64 bits on any CPU. Each instruction set has a quicker way, which it
uses when the layer's constants prove it equal.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from edgeq.codegen.ir import Var
from edgeq.lowering.fixed_point import Requantize, saturate
from edgeq.model.graph import Array

MAX_SUM = 2**30 - 2**12  # of products, before the bias


class Narrowing(Protocol):
    """The part of an `Isa` that scalers use."""

    def offset(self, dtype: np.dtype[Any]) -> int: ...
    def narrow(self, vectors: Sequence[Var]) -> Var: ...
    def clamp(self, held: Var, low: int, high: int) -> Var: ...


@dataclass(frozen=True, eq=False)
class Sums:
    """For each channel: how it is scaled, and the range of what a kernel adds to its bias."""

    multiplier: Array
    shift: Array
    bias: Array
    least: Array
    most: Array
    zero_point: int  # like the limits, as held
    low: int
    high: int

    @classmethod
    def of(
        cls,
        isa: Narrowing,
        requantize: Requantize,
        bias: ArrayLike,
        least: ArrayLike,
        most: ArrayLike,
    ) -> "Sums":
        parts = (requantize.multiplier, requantize.shift, bias, least, most)
        columns = np.broadcast_arrays(*(np.array(part, np.int64, ndmin=1) for part in parts))
        multiplier, shift, bias, least, most = columns
        offset = isa.offset(requantize.dtype)
        limits = (end + offset for end in (requantize.zero_point, requantize.low, requantize.high))
        # A shift of 10 already takes any sum but 0 out of range.
        return cls(multiplier, np.minimum(shift, 10), bias, least, most, *limits)

    @property
    def signed(self) -> bool:
        """After a ReLU it does not matter how negative sums are rounded."""
        return self.low < self.zero_point

    @property
    def reach(self) -> Array:
        """The largest magnitude of a sum with its bias."""
        result: Array = np.maximum(abs(self.bias + self.least), abs(self.bias + self.most))
        return result


class Scaler(ABC):
    """`fields` is int32 [field, channel]. Field 0 is what a kernel starts its accumulators at."""

    fields: Array

    def __init__(self, isa: Narrowing, sums: Sums) -> None:
        self.isa, self.sums = isa, sums

    @abstractmethod
    def scale(self, accumulator: Var, fields: Sequence[Var]) -> Var:
        """Given the fields from 1 on."""

    def narrow(self, vectors: Sequence[Var]) -> Var:
        """Four results of `scale` as one vector of output bytes."""
        return self.isa.clamp(self.isa.narrow(vectors), self.sums.low, self.sums.high)


class WideScaler(Scaler):
    def __init__(self, isa: Narrowing, sums: Sums) -> None:
        super().__init__(isa, sums)
        grows, right = sums.shift >= 0, np.maximum(-sums.shift, 1)
        # A bias that could wrap the accumulator is added to the 64-bit product instead.
        start = saturate(sums.bias, 30)
        rest = np.where(grows, 0, sums.bias - start)
        addend = np.where(grows, 1 << 31, rest * sums.multiplier + (1 << 30) + (1 << (30 + right)))
        fields = [start, sums.multiplier, addend, addend >> 32, right - 1]
        fields.append(np.where(grows, -(2**31), saturate(-rest)))  # below this a sum is negative
        self.grows = bool(grows.any())
        if self.grows:
            fields += [np.where(grows, 1 << 10, 2**31 - 1), np.where(grows, sums.shift + 1, 0)]
        self.fields = np.array(fields).astype(np.int32)

    def scale(self, accumulator: Var, fields: Sequence[Var]) -> Var:
        multiplier, addend_low, addend_high, right, negative_below = fields[:5]
        x, lanes = accumulator, accumulator.lanes
        if self.grows:
            x = x.call("smin", fields[5]).call("smax", 0 - fields[5]) << fields[6]
        borrow = accumulator.compare("slt", negative_below).select(x.like(-(2**31)), 0)
        halves = []
        for odd in (0, 1):
            pairs = [k + odd + source for k in range(0, lanes, 2) for source in (0, lanes)]
            total = half_of(x, odd) * half_of(multiplier, odd)
            total += addend_low.shuffle(pairs, addend_high).view("i64")
            if self.sums.signed:
                total -= borrow.shuffle(pairs, x.like(0)).view("i64")
            halves.append(total.view("i32"))
        return (tops_of(*halves) >> right) + self.sums.zero_point


def half_of(x: Var, odd: int) -> Var:
    """The even or odd lanes, sign-extended to 64 bits where they are."""
    return (x.view("i64") if odd else x.view("i64") << 32) >> 32


def tops_of(even: Var, odd: Var) -> Var:
    """The upper halves of 64-bit results, in the lanes that `half_of` took them from."""
    return even.shuffle([k + s for k in range(1, even.lanes, 2) for s in (0, even.lanes)], odd)
