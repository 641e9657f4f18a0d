"""The primitives other than windows. A step with any other callable always runs in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeq.lowering import fixed_point
from edgeq.lowering.fixed_point import Requantize
from edgeq.model.graph import Array, Shape


@dataclass(frozen=True)
class Move:
    """Copies values without looking at them, so it can also be run on their positions."""

    function: Callable[..., Any]

    def __call__(self, *arrays: Array) -> Any:
        return self.function(*arrays)


class Reshape(Move):
    """A move that keeps the order of the values."""

    @classmethod
    def to(cls, shape: Shape) -> "Reshape":
        return cls(lambda x: x.reshape(shape))


class Concatenate(Move):
    def __init__(self, axis: int) -> None:
        super().__init__(lambda *arrays: np.concatenate(arrays, axis))
        self.axis = axis


@dataclass(frozen=True)
class Pad:
    """A move whose second input is the scalar to pad with."""

    widths: tuple[tuple[int, int], ...]

    def __call__(self, x: Array, fill: Array) -> Array:
        margins = list(zip(x.shape, self.widths, strict=True))
        result = np.full([size + sum(pair) for size, pair in margins], fill.flat[0], x.dtype)
        result[tuple(slice(before, before + size) for size, (before, _) in margins)] = x
        return result


class Elementwise:
    """Each output value depends only on the input values at its place, after broadcasting."""

    def __call__(self, *arrays: Array) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Formula(Elementwise):
    function: Callable[..., Any]

    def __call__(self, *arrays: Array) -> Any:
        with np.errstate(all="ignore"):  # infinities and NaNs are results like any other
            return self.function(*arrays)


@dataclass(frozen=True)
class Quantize(Elementwise):
    scale: float
    zero_point: int
    dtype: np.dtype[Any]

    def __call__(self, *arrays: Array) -> Any:
        limits = np.iinfo(self.dtype)
        low, high = (np.float32(end - self.zero_point) for end in (limits.min, limits.max))
        with np.errstate(over="ignore"):
            steps = np.fmin(np.fmax(arrays[0] / np.float32(self.scale), low), high)  # NaN is `low`
        return (fixed_point.round_half_away(steps) + self.zero_point).astype(self.dtype)


@dataclass(frozen=True)
class Add(Elementwise):
    """Both inputs go to a common scale with 20 spare bits. A negative factor subtracts."""

    zero_points: tuple[int, int]
    factors: tuple[float, float]
    requantize: Requantize

    def __call__(self, *arrays: Array) -> Array:
        a, b = (
            fixed_point.multiply(
                (x.astype(np.int64) - zero_point) << 20, *fixed_point.to_multiplier(abs(factor))
            )
            * (1 if factor > 0 else -1)
            for x, zero_point, factor in zip(arrays, self.zero_points, self.factors, strict=True)
        )
        return self.requantize(a + b)


@dataclass(frozen=True)
class Multiply(Elementwise):
    zero_points: tuple[int, int]
    requantize: Requantize

    def __call__(self, *arrays: Array) -> Array:
        a, b = (x.astype(np.int64) - z for x, z in zip(arrays, self.zero_points, strict=True))
        return self.requantize(a * b)


@dataclass(frozen=True, eq=False)
class Lookup(Elementwise):
    """A function of one or two 8-bit inputs, as a table with an axis for each one's raw byte."""

    table: Array
    shape: Shape
    origin: Elementwise | None = None  # the primitive that it equals, if it is just one

    def __call__(self, *arrays: Array) -> Any:
        index = arrays[0].view(np.uint8)
        if len(arrays) == 2:
            index = index.astype(np.uint16) * np.uint16(256) + arrays[1].view(np.uint8)
        return self.table.take(index).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class MatMul:
    """[matrix, row, depth] times [matrix, depth, column], with a bias for each column."""

    zero_points: tuple[int, int]
    bias: Array
    requantize: Requantize

    def __call__(self, *arrays: Array) -> Array:
        # BLAS is quick with floats, and these sums are far below 2**53.
        a, b = (x.astype(np.float64) - z for x, z in zip(arrays, self.zero_points, strict=True))
        return self.requantize((a @ b).astype(np.int64) + self.bias)


@dataclass(frozen=True, eq=False)
class Softmax:
    """Along the last axis, into 256ths."""

    exponentials: Array  # Q0.31, by distance below the row's largest value

    def __call__(self, x: Array) -> Any:
        terms = self.exponentials[x.max(axis=-1, keepdims=True).astype(np.int16) - x]
        total = fixed_point.rounding_shift(terms, 12).sum(axis=-1, keepdims=True)
        scale, bits = fixed_point.reciprocal(total)
        shares = fixed_point.rounding_shift(fixed_point.high_multiply(scale, terms), bits + 3)
        return (np.minimum(shares, 255) + np.iinfo(x.dtype).min).astype(x.dtype)


@dataclass(frozen=True)
class ArgMax:
    """The first position of the largest value, along the middle of three axes."""

    dtype: np.dtype[Any]

    def __call__(self, x: Array) -> Any:
        return x.argmax(axis=1).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """For each output position along an axis: two input positions, and the second one's share."""

    first: Array
    second: Array
    share: Array


@dataclass(frozen=True)
class Bilinear:
    """Resizes NHWC images. Shares are integer 1024ths, or float32 where those would not do."""

    rows: Neighbours
    columns: Neighbours

    def __call__(self, x: Array) -> Any:
        rows, columns = self.rows, self.columns
        down, across = rows.share[:, None, None], columns.share[:, None]
        left, right = (x[:, :, k].astype(across.dtype) for k in (columns.first, columns.second))
        if across.dtype.kind == "f":
            # Float sums depend on their order, which is the reference kernel's.
            total = left[:, rows.first] * (1 - down) * (1 - across)
            total += left[:, rows.second] * down * (1 - across)
            total += right[:, rows.first] * (1 - down) * across
            total += right[:, rows.second] * down * across
            return (total + np.float32(0.5)).astype(x.dtype)
        wide = left * (1024 - across) + right * across
        total = wide[:, rows.first] * (1024 - down) + wide[:, rows.second] * down
        return ((total + (1 << 19) - (total < 0)) >> 20).astype(x.dtype)
