"""Conversions between types, and arithmetic on two tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edgeq.lowering import fixed_point as fp
from edgeq.lowering.primitives import Add, Elementwise, Formula, Multiply, Quantize
from edgeq.lowering.program import Value
from edgeq.lowering.site import BYTES, FLOAT, NUMBERS, STORED, Rule, Site
from edgeq.model.graph import Array


def elementwise(site: Site, primitive: Elementwise, *inputs: Value) -> Value:
    shapes = [value.shape for value in inputs]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        site.invalid(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return site.emit(primitive, inputs, shape, site.dtype(site.result, STORED))


def rescale(zero_point: int, requantize: fp.Requantize, x: Array) -> Array:
    return requantize(x.astype(np.int64) - zero_point)


def quantize(site: Site) -> Value:
    x, (scale, zero_point) = site.input(0, (*BYTES, "float32")), site.scale(site.result)
    if not x.is_byte:
        return elementwise(site, Quantize(float(scale), zero_point, np.dtype(site.result.type)), x)
    old_scale, old_zero_point = site.scale(site.tensor(0))
    requantize = site.requantize(float(old_scale) / float(scale))
    return elementwise(site, Formula(partial(rescale, old_zero_point, requantize)), x)


def real_values(scale: np.float32, zero_point: int, x: Array) -> Any:
    return ((x.astype(np.float64) - zero_point) * float(scale)).astype(np.float32)


def dequantize(site: Site) -> Value:
    site.dtype(site.result, ["float32"])
    x = site.input(0)
    return elementwise(site, Formula(partial(real_values, *site.scale(site.tensor(0)))), x)


def cast(site: Site) -> Value:
    convert = partial(np.asarray, dtype=site.dtype(site.result, STORED))
    return elementwise(site, Formula(convert), site.input(0, STORED))


def _operands(site: Site, types: tuple[str, ...] = NUMBERS) -> tuple[Value, Value]:
    kind = [site.dtype(site.result, types).name]
    return site.input(0, kind), site.input(1, kind)


def _clipped(function: Callable[..., Any], low: float, high: float, a: Array, b: Array) -> Any:
    result = function(a, b)
    return result if low == -high == -np.inf else np.clip(result, low, high).astype(a.dtype)


def plain(function: Callable[..., Any], types: tuple[str, ...], site: Site) -> Value:
    """Arithmetic on the stored numbers themselves, as in a model's post-processing."""
    formula = Formula(partial(_clipped, function, *site.real_limits()))
    return elementwise(site, formula, *_operands(site, types))


def add(sign: int, site: Site) -> Value:
    if site.result.type not in BYTES:
        return plain(np.add if sign > 0 else np.subtract, NUMBERS, site)
    a, b = _operands(site)
    (a_scale, a_zero), (b_scale, b_zero) = site.scale(site.tensor(0)), site.scale(site.tensor(1))
    common = 2 * float(max(a_scale, b_scale))
    requantize = site.requantize(common / (float(site.scale(site.result)[0]) * 2**20))
    factors = (float(a_scale) / common, sign * float(b_scale) / common)
    return elementwise(site, Add((a_zero, b_zero), factors, requantize), a, b)


def multiply(site: Site) -> Value:
    if site.result.type not in BYTES:
        return plain(np.multiply, NUMBERS, site)
    a, b = _operands(site)
    (a_scale, a_zero), (b_scale, b_zero) = site.scale(site.tensor(0)), site.scale(site.tensor(1))
    requantize = site.requantize(a_scale * b_scale / site.scale(site.result)[0])
    return elementwise(site, Multiply((a_zero, b_zero), requantize), a, b)


def _squared_gap(a: Array, b: Array) -> Any:
    return np.square(a - b)


def squared_difference(site: Site) -> Value:
    if site.result.type not in BYTES:
        return plain(_squared_gap, NUMBERS, site)
    scales = site.scale(site.tensor(0)), site.scale(site.tensor(1))
    common = 2 * float(max(scale for scale, _ in scales))
    requantize = site.requantize(common**2 / (float(site.scale(site.result)[0]) * 2**14))

    def formula(*arrays: Array) -> Array:
        a, b = (
            fp.multiply((x.astype(np.int64) - zero) << 7, *fp.to_multiplier(float(scale) / common))
            for x, (scale, zero) in zip(arrays, scales, strict=True)
        )
        return requantize(_squared_gap(a, b))

    return elementwise(site, Formula(formula), *_operands(site))


def _power(a: Array, b: Array) -> Any:
    return np.power(a.astype(np.float64), b).astype(np.float32)


RULES: dict[str, Rule] = {
    "ADD": partial(add, 1),
    "CAST": cast,
    "DEQUANTIZE": dequantize,
    "DIV": partial(plain, np.divide, FLOAT),
    "FLOOR_DIV": partial(plain, np.floor_divide, ("int32", "int64")),
    "FLOOR_MOD": partial(plain, np.mod, ("int32", "int64")),
    "MAXIMUM": partial(plain, np.maximum, NUMBERS),
    "MINIMUM": partial(plain, np.minimum, NUMBERS),
    "MUL": multiply,
    "POW": partial(plain, _power, FLOAT),
    "QUANTIZE": quantize,
    "SQUARED_DIFFERENCE": squared_difference,
    "SUB": partial(add, -1),
}
