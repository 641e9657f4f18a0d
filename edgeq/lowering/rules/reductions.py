"""Operators that reduce whole axes: sums, means, extremes, and the places of extremes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from edgeq.lowering.primitives import ArgMax
from edgeq.lowering.program import Value
from edgeq.lowering.site import BYTES, NUMBERS, Rule, Site
from edgeq.lowering.windows import MaxPool, SumPool, Window
from edgeq.model.graph import Array

_MAX_REDUCED = 1 << 22  # values, so that their sum fits 32 bits


def require_reducible(site: Site, count: int) -> None:
    if count > _MAX_REDUCED:
        site.unsupported(f"it reduces {count:,} values to one; the limit is {_MAX_REDUCED:,}")


def _gather_axes(site: Site, x: Value) -> tuple[Value, list[int]]:
    """The input as [1, before, reduced, after], and the shape of the result."""
    rank = len(x.shape)
    axes = sorted({site.axis(axis, rank) for axis in site.integers(1)})
    kept = [axis for axis in range(rank) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not site.options.get("keep_dims"):
        shape = [x.shape[axis] for axis in kept]
    before = [axis for axis in kept if axes and axis < axes[0]]
    order = [*before, *axes, *kept[len(before) :]]
    outer, count = (prod(x.shape[axis] for axis in some) for some in (before, axes))
    require_reducible(site, count)
    x = site.transpose(x, order)
    return site.reshape(x, (1, outer, count, x.size // outer // count)), shape


def _reduced(site: Site, primitive: Any, x: Value, shape: list[int], dtype: Any = None) -> Value:
    return site.reshape(site.emit(primitive, [x], (1, x.shape[1], 1, x.shape[3]), dtype), shape)


def _along_rows(x: Value) -> Window:
    return Window((1, x.shape[2]), (x.shape[1], 1))


def _sum_in_order(divisor: int, x: Array) -> Any:
    """Float sums depend on their order, which is the reference kernel's."""
    with np.errstate(all="ignore"):
        total = x.cumsum(axis=2, dtype=x.dtype)[:, :, -1:]
        return total if divisor == 1 else total / np.float32(divisor)


def total(average: bool, site: Site) -> Value:
    x, shape = _gather_axes(site, site.input(0, (*BYTES, "float32") if average else NUMBERS))
    count = x.shape[2]
    if not x.is_byte:
        return _reduced(site, partial(_sum_in_order, count if average else 1), x, shape)
    scale, zero_point = site.scale(site.tensor(0))
    requantize = site.requantize(float(scale) / float(site.scale(site.result)[0]))
    if average:  # the division by the count goes into the multiplier, rounded down
        bits = min(count.bit_length() - 1, 31 + int(requantize.shift))
        multiplier = (requantize.multiplier << bits) // count
        requantize = replace(requantize, multiplier=multiplier, shift=requantize.shift - bits)
    pool = SumPool(_along_rows(x), -zero_point * count, requantize)
    return _reduced(site, pool, x, shape, requantize.dtype)


def extreme(function: Callable[..., Any], site: Site) -> Value:
    x, shape = _gather_axes(site, site.input(0, NUMBERS))
    if x.is_byte and function is np.max:
        limits = np.iinfo(x.dtype)
        return _reduced(site, MaxPool(_along_rows(x), limits.min, limits.max), x, shape)
    return _reduced(site, partial(function, axis=2, keepdims=True), x, shape)


def _arg_min(dtype: np.dtype[Any], x: Array) -> Any:
    return x.argmin(axis=1).astype(dtype)


def place_of_extreme(largest: bool, site: Site) -> Value:
    site.integer(1)
    x, shape = _gather_axes(site, site.input(0, NUMBERS))
    dtype = site.dtype(site.result, ("int32", "int64"))
    primitive = ArgMax(dtype) if largest else partial(_arg_min, dtype)
    positions = site.emit(primitive, [site.reshape(x, x.shape[1:])], x.shape[1::2], dtype)
    return site.reshape(positions, shape)


def _largest(count: int, x: Array) -> tuple[Array, Array]:
    """Of equal values, the earlier comes first."""
    order = np.argsort(-x if x.dtype.kind == "f" else ~x, kind="stable")[..., :count]
    return np.take_along_axis(x, order, axis=-1), order.astype(np.int32)


def top_k(site: Site) -> tuple[Value, ...]:
    x, count = site.input(0, NUMBERS), site.integer(1)
    site.require(x.shape and count <= x.shape[-1], f"{list(x.shape)} has no top {count}")
    outputs = [site.value((*x.shape[:-1], count), dtype) for dtype in (x.dtype, np.int32)]
    return site.emit_several(partial(_largest, count), [x], outputs)


RULES: dict[str, Rule] = {
    "ARG_MAX": partial(place_of_extreme, True),
    "ARG_MIN": partial(place_of_extreme, False),
    "MEAN": partial(total, True),
    "REDUCE_MAX": partial(extreme, np.max),
    "REDUCE_MIN": partial(extreme, np.min),
    "SUM": partial(total, False),
    "TOPK_V2": top_k,
}
