"""TFLite's fixed-point arithmetic, on int64 arrays so that nothing wraps.

A Qm.n number has m integer bits and n fraction bits in an int32. The constants are those of the
reference kernels: equal results need equal approximations.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgeq.model.graph import Array

INT32_MAX = 2**31 - 1
RECIPROCAL_START = (1515870810, -1010580540)  # 48/17 - 32/17 x in Q2.29, where Newton begins
RECIPROCAL_STEPS = 3


def to_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """A Q0.31 multiplier and a left shift, which is negative for reals under a half."""
    fraction, shift = np.frexp(np.asarray(real, np.float64))
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carried = multiplier >> 31
    multiplier, shift = multiplier >> carried, shift + carried
    too_small = shift < -31
    return np.where(too_small, 0, multiplier), np.where(too_small, 0, shift)


def high_multiply(a: Any, b: Any, bits: int = 31) -> Any:
    """The product of two fractions, with halves rounded up."""
    return (a * b + (1 << (bits - 1))) >> bits


def rounding_shift(x: Any, shift: Any) -> Any:
    """x / 2**shift, with halves rounded away from zero."""
    half = np.left_shift(np.int64(1), shift) >> 1
    return (x + half - ((x < 0) & (half > 0))) >> shift


def multiply(x: Array, multiplier: ArrayLike, shift: ArrayLike) -> Array:
    """x times the real number that `to_multiplier` was given, rounded twice."""
    left, right = clamp(shift, 0, 30), np.maximum(np.negative(shift), 0)
    if left.any():
        x = saturate(x << left)
    result: Array = rounding_shift(high_multiply(x, multiplier), right)
    return result


def clamp(x: Any, low: int, high: int) -> Any:
    """np.clip without its checks, which take longer than a small layer."""
    return np.minimum(np.maximum(x, low), high)


def saturate(x: Any, bits: int = 31) -> Any:
    return clamp(x, -(1 << bits), (1 << bits) - 1)


def round_half_away(x: Array) -> Array:
    """C's round(), where NumPy's rounds to even."""
    whole = np.trunc(x)
    result: Array = whole + np.trunc((x - whole) * 2)
    return result


def bit_length(x: Array) -> Array:
    result: Array = np.frexp(x)[1].astype(np.int64)
    return result


@dataclass(frozen=True, eq=False)
class Requantize:
    """Accumulators to 8 bits. There is one multiplier and shift, or one for each channel."""

    multiplier: Array
    shift: Array
    zero_point: int
    low: int
    high: int
    dtype: np.dtype[Any]
    table: Array | None = None  # a function of the result's raw byte, such as SiLU

    def __call__(self, accumulators: Array) -> Array:
        scaled = multiply(accumulators.astype(np.int64, copy=False), self.multiplier, self.shift)
        result: Array = clamp(scaled + self.zero_point, self.low, self.high).astype(self.dtype)
        return result if self.table is None else self.table.take(result.view(np.uint8))


def exp_of_negative(x: Array) -> Array:
    """Q5.26 to Q0.31: a Taylor series on the last quarter, times a factor for each higher bit."""
    quarter = 1 << 24
    fraction = (x & (quarter - 1)) - quarter
    t = (fraction << 5) + (1 << 28)  # the distance from -1/8
    t2 = high_multiply(t, t)
    t3, t4 = high_multiply(t2, t), high_multiply(t2, t2)
    series = t + rounding_shift(high_multiply(rounding_shift(t4, 2) + t3, 715827883) + t2, 1)
    result = 1895147668 + high_multiply(1895147668, series)  # exp(-1/8)
    for bit, factor in enumerate(
        (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)
    ):
        result = np.where((fraction - x) & (quarter << bit), high_multiply(result, factor), result)
    return np.where(x == 0, INT32_MAX, result)


def reciprocal(x: Array) -> tuple[Array, Array]:
    """A Q0.31 fraction and a count of bits such that 1 / x = fraction / 2**(bits - 1)."""
    bits = bit_length(x)
    half = (x << np.maximum(32 - bits, 0)) >> np.maximum(bits - 32, 0) >> 1  # in [1/2, 1)
    return _half_over(half), bits


def _half_over(x: Array) -> Any:
    """0.5 / x in Q0.31, by Newton's method."""
    estimate = RECIPROCAL_START[0] + high_multiply(x, RECIPROCAL_START[1])
    for _ in range(RECIPROCAL_STEPS):
        error = (1 << 29) - high_multiply(x, estimate)
        estimate = estimate + (high_multiply(estimate, error) << 2)
    return saturate(estimate << 1)


def logarithm(x: Array) -> Any:
    """Q12.19 to Q5.26, for x >= 1: half-powers of two, and a rational function of the rest."""
    mul, root_half, quarter = high_multiply, 1518500250, 1 << 23
    x = saturate(x)
    spare, spare_if_less = (31 - bit_length(value) for value in (x, mul(x, root_half)))
    rest = np.minimum(saturate(mul(x << spare, root_half) << 1), saturate(x << spare_if_less))
    power = np.maximum((11 - spare << 25) + quarter, (12 - spare_if_less << 25) - quarter)
    middle = 1805811301  # 2 ** -1/4
    mean, gap = (rest + middle + 1) >> 1, 2 * (rest - middle)
    square = mul(gap, gap)
    above = mul(gap, rest) + mul(mul(gap, square), 117049297)
    below = mul(mean, 1057819769 + gap + mul(127690142, square)) + mul(638450708, gap)
    ratio = mul(rounding_shift(above, 6), _half_over((below + (1 << 31)) >> 1))
    return saturate(mul(power, 1488522236) + ratio << 1)  # ln 2


def inverse_square_root(x: Array) -> tuple[Array, Array]:
    """A multiplier and a shift for 1 / sqrt(x), by Newton's method in Q3.28."""
    pairs = (29 - bit_length(x)) // 2
    half_x = rounding_shift((x << np.maximum(2 * pairs, 0)) >> np.maximum(-2 * pairs, 0) >> 1, 1)
    root = np.full_like(x, 1 << 28)
    for _ in range(5):
        cube = saturate(high_multiply(high_multiply(root, root), root) << 6)
        root = saturate((high_multiply(3 << 27, root) - high_multiply(half_x, cube)) << 3)
    root, shift = high_multiply(root, 1518500250), pairs - 11  # sqrt(2) / 2
    root, shift = root << np.maximum(shift, 0), np.minimum(shift, 0)
    return np.where(x <= 1, INT32_MAX, root), np.where(x <= 1, 0, shift)
