"""Operators that scale each row as a whole: the softmaxes and L2_NORMALIZATION."""

from functools import partial
from typing import Any

import numpy as np

from edgeq.lowering import fixed_point as fp
from edgeq.lowering.primitives import Softmax
from edgeq.lowering.program import Value
from edgeq.lowering.rules.activations import in_float32
from edgeq.lowering.site import BYTES, Rule, Site
from edgeq.model.graph import Array


def _rows(site: Site, steps: int, zero_point_above_lowest: int) -> Value:
    """The input. The reference writes 8-bit results at one scale, whatever the file says."""
    x = site.input(0, (*BYTES, "float32"))
    dtype = site.dtype(site.result, [x.dtype.name])
    site.require(x.shape, "its input is a scalar")
    if x.is_byte:
        wanted = np.iinfo(dtype).min + zero_point_above_lowest
        scale, zero_point = site.scale(site.result)
        site.require(
            abs(scale * steps - 1) < 0.005 and zero_point == wanted,
            f"its output has scale {scale:g} and zero point {zero_point}, "
            f"not 1/{steps} and {wanted}",
        )
    return x


def _row_sums(x: Array) -> Array:
    """In the reference's order, on which a float sum depends."""
    return x.cumsum(axis=-1, dtype=x.dtype)[..., -1:]


def _exponents(site: Site, beta: float) -> tuple[Array, Array]:
    """By distance below a row's largest value: the exponent in Q5.26, and its power in Q0.31."""
    real = beta * float(site.scale(site.tensor(0))[0]) * 2**26
    multiplier, shift = fp.to_multiplier(min(real, fp.INT32_MAX))
    distance = np.arange(256)
    within = distance * 2.0**shift <= 31 << 26  # beyond this, Q5.26 cannot hold the exponent
    exponents = fp.high_multiply(-distance * within << max(int(shift), 0), multiplier)
    exponents = fp.rounding_shift(exponents, max(-int(shift), 0))
    return np.where(within, exponents, -(2**31)), fp.exp_of_negative(exponents) * within


@np.errstate(all="ignore")
def _float_softmax(beta: np.float32, x: Array) -> Any:
    powers = in_float32(np.exp, (x - x.max(axis=-1, keepdims=True)) * beta)
    return powers / _row_sums(powers)


def softmax(site: Site) -> Value:
    x, beta = _rows(site, 256, 0), site.options["beta"]
    site.require(beta >= 0, f"its beta is {beta}")
    if not x.is_byte:
        return site.emit(partial(_float_softmax, np.float32(beta)), [x], x.shape)
    return site.emit(Softmax(_exponents(site, beta)[1]), [x], x.shape)


@np.errstate(all="ignore")
def _float_log_softmax(x: Array) -> Any:
    below = x - x.max(axis=-1, keepdims=True)
    return below - in_float32(np.log, _row_sums(in_float32(np.exp, below)))


def _log_softmax(exponents: Array, powers: Array, x: Array) -> Any:
    distance, limits = x.max(axis=-1, keepdims=True).astype(np.int16) - x, np.iinfo(x.dtype)
    total = fp.rounding_shift(powers, 12)[distance].sum(axis=-1, keepdims=True)
    sixteenths = fp.rounding_shift(exponents[distance] - fp.logarithm(total), 22)
    return fp.clamp(sixteenths + limits.max, limits.min, limits.max).astype(x.dtype)


def log_softmax(site: Site) -> Value:
    x = _rows(site, 16, 255)
    primitive = partial(_log_softmax, *_exponents(site, 1)) if x.is_byte else _float_log_softmax
    return site.emit(primitive, [x], x.shape)


@np.errstate(all="ignore")
def _float_unit_length(x: Array) -> Any:
    return x / np.maximum(np.sqrt(_row_sums(x * x)), np.float32(1e-6))


def _unit_length(zero_point: int, array: Array) -> Any:
    x, limits = array.astype(np.int64) - zero_point, np.iinfo(array.dtype)
    multiplier, shift = fp.inverse_square_root((x * x).sum(axis=-1, keepdims=True))
    steps = (
        fp.multiply(x, multiplier, shift + 7)
        if limits.min
        else fp.multiply(x << 7, multiplier, shift)
    )
    return (np.clip(steps, -128, 127) + limits.min + 128).astype(array.dtype)


def l2_normalization(site: Site) -> Value:
    x = _rows(site, 128, 128)
    if not x.is_byte:
        return site.emit(_float_unit_length, [x], x.shape)
    return site.emit(partial(_unit_length, site.scale(site.tensor(0))[1]), [x], x.shape)


RULES: dict[str, Rule] = {
    "L2_NORMALIZATION": l2_normalization,
    "LOG_SOFTMAX": log_softmax,
    "SOFTMAX": softmax,
}
