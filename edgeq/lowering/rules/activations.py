"""Functions of one value, on bytes or on the floats that converters leave between bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import erfc, pi, sqrt
from typing import Any

import numpy as np

from edgeq.lowering import fixed_point as fp
from edgeq.lowering.primitives import Formula
from edgeq.lowering.program import Value
from edgeq.lowering.rules.arithmetic import elementwise, rescale
from edgeq.lowering.site import ACTIVATIONS, BYTES, FLOAT, NUMBERS, Rule, Site
from edgeq.model.graph import Array


def _unary(site: Site, function: Callable[[Array], Any]) -> Value:
    """`function` takes steps from the input's zero point, and gives steps from the result's."""
    x, zero_point = site.input(0), site.scale(site.tensor(0))[1]
    result_zero_point, limits = site.scale(site.result)[1], site.limits()

    def formula(array: Array) -> Any:
        steps = function(array.astype(np.int64) - zero_point)
        return np.clip(steps + result_zero_point, *limits).astype(site.result.type)

    return elementwise(site, Formula(formula), x)


def _scales(site: Site) -> tuple[np.float32, np.float32]:
    return site.scale(site.tensor(0))[0], site.scale(site.result)[0]


def relu(activation: str, site: Site) -> Value:
    scale, result_scale = _scales(site)
    requantize = site.requantize(scale / result_scale, activation)
    formula = Formula(partial(rescale, site.scale(site.tensor(0))[1], requantize))
    return elementwise(site, formula, site.input(0))


def leaky_relu(site: Site) -> Value:
    (scale, result_scale), alpha = _scales(site), np.float32(site.options["alpha"])
    slope = site.requantize(scale * np.abs(alpha) / result_scale)
    unit = site.requantize(scale / result_scale)

    def leak(x: Array) -> Array:
        below = fp.multiply(x, slope.multiplier * int(np.sign(alpha)), slope.shift)
        return np.where(x < 0, below, fp.multiply(x, unit.multiplier, unit.shift))

    return _unary(site, leak)


def parametric_relu(site: Site) -> Value:
    (scale, result_scale), zero_point = _scales(site), site.scale(site.tensor(0))[1]
    alpha_scale, alpha_zero_point = site.scale(site.tensor(1))
    slope = site.requantize(scale * alpha_scale / result_scale)
    unit = site.requantize(scale / result_scale)

    def formula(array: Array, alpha: Array) -> Array:
        x = array.astype(np.int64) - zero_point
        return np.where(x < 0, slope(x * (alpha.astype(np.int64) - alpha_zero_point)), unit(x))

    return elementwise(site, Formula(formula), site.input(0), site.input(1))


def in_float32(function: Callable[[Array], Array], x: Array) -> Array:
    """Correctly rounded, so that no platform's maths library shows in the result."""
    return function(x.astype(np.float64)).astype(np.float32)


def curve(function: Callable[[Array], Any], site: Site) -> Value:
    scale, result_scale = _scales(site)
    inverse = np.float32(1) / result_scale
    site.require(np.isfinite(inverse), f"its output scale is {result_scale}")

    def steps(x: Array) -> Array:
        real = function(x.astype(np.float32) * scale) * inverse
        return fp.round_half_away(np.fmin(np.fmax(real, -512), 512))  # NaN is the lowest

    return _unary(site, steps)


def _logistic(x: Array) -> Any:
    return np.float32(1) / (np.float32(1) + in_float32(np.exp, -x))


def hard_swish(site: Site) -> Value:
    """x * relu6(x + 3) / 6, in the reference's 16-bit arithmetic."""
    scale, result_scale = _scales(site)
    fine = scale / np.float32(128)
    output = site.requantize(fine / result_scale)
    ramp = site.requantize(fine / np.float32(3 / 32768))
    if output.shift > 0:
        site.unsupported(f"its output scale {result_scale:g} is under 1/128 of its input's")
    output_factor, ramp_factor = (
        fp.saturate(fp.rounding_shift(each.multiplier, 16), 15) for each in (output, ramp)
    )
    left, right = min(max(int(ramp.shift), 0), 32), max(-int(ramp.shift), 0)

    def swish(steps: Array) -> Any:
        x = steps << 7
        gate = fp.high_multiply(fp.saturate(x << max(left - 1, 0), 15), ramp_factor, 15)
        gate = fp.rounding_shift(fp.saturate(gate << min(left, 1), 15), right)
        product = ((gate + 32768) >> 1) * fp.high_multiply(x, output_factor, 15)
        return fp.rounding_shift(np.sign(product) * (np.abs(product) >> 15), -output.shift)

    return _unary(site, swish)


def absolute(site: Site) -> Value:
    return _rescaled(site, np.abs)


def negative(site: Site) -> Value:
    return _rescaled(site, np.negative)


def _rescaled(site: Site, function: Callable[[Array], Array]) -> Value:
    scale, result_scale = _scales(site)
    ratio = site.requantize(scale / result_scale)
    return _unary(site, lambda x: fp.multiply(function(x), ratio.multiplier, ratio.shift))


def inverse_root(site: Site) -> Value:
    scale, result_scale = _scales(site)
    ratio = site.requantize(1 / float(np.sqrt(scale) * result_scale))

    def function(x: Array) -> Array:
        multiplier, shift = fp.inverse_square_root(np.maximum(x, 1))
        root = fp.multiply(np.ones_like(x), multiplier, shift + 20)
        return np.where(x > 0, fp.multiply(root, ratio.multiplier, ratio.shift - 20), 255)

    return _unary(site, function)


def _elu(x: Array) -> Array:
    return np.where(x < 0, in_float32(np.expm1, x), x)


def _gelu(approximate: bool, x: Array) -> Any:
    half = np.float32(0.5) * x
    if approximate:
        inner = np.float32(sqrt(2 / pi)) * (x + np.float32(0.044715) * x * x * x)
        return half * (np.float32(1) + in_float32(np.tanh, inner))
    return half * in_float32(np.vectorize(erfc, [np.float64]), x * np.float32(-sqrt(0.5)))


def _float_hard_swish(x: Array) -> Any:
    return x * np.clip(x + np.float32(3), 0, 6) / np.float32(6)


def _float_leaky_relu(alpha: float, x: Array) -> Array:
    return np.where(x > 0, x, x * np.float32(alpha))


def either(
    function: Callable[[Array], Any], in_bytes: Rule | None = None, types: Sequence[str] = FLOAT
) -> Rule:
    """A rule that applies `function` to plain numbers, and to bytes unless they have their own."""

    def rule(site: Site) -> Value | Sequence[Value]:
        if site.result.type in BYTES:
            return in_bytes(site) if in_bytes else curve(function, site)
        x = site.input(0, [site.dtype(site.result, types).name])
        return elementwise(site, Formula(function), x)

    return rule


def _clipping(activation: str) -> Rule:
    low, high = map(np.float32, ACTIVATIONS[activation])
    return either(partial(np.clip, a_min=low, a_max=high), partial(relu, activation))


def gelu(site: Site) -> Value | Sequence[Value]:
    return either(partial(_gelu, site.options["approximate"]))(site)


def any_leaky_relu(site: Site) -> Value | Sequence[Value]:
    return either(partial(_float_leaky_relu, site.options["alpha"]), leaky_relu)(site)


def _float_inverse_root(x: Array) -> Any:
    return np.float32(1) / np.sqrt(x)


RULES: dict[str, Rule] = {
    "ABS": either(np.abs, absolute, NUMBERS),
    "CEIL": either(np.ceil),
    "COS": either(partial(in_float32, np.cos)),
    "ELU": either(_elu),
    "EXP": either(partial(in_float32, np.exp)),
    "FLOOR": either(np.floor),
    "GELU": gelu,
    "HARD_SWISH": either(_float_hard_swish, hard_swish),
    "LEAKY_RELU": any_leaky_relu,
    "LOG": either(partial(in_float32, np.log)),
    "LOGISTIC": either(_logistic),
    "NEG": either(np.negative, negative, NUMBERS),
    "PRELU": parametric_relu,
    **{name: _clipping(name) for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")},
    "ROUND": either(np.rint),
    "RSQRT": either(_float_inverse_root, inverse_root),
    "SIN": either(partial(in_float32, np.sin)),
    "SQRT": either(np.sqrt),
    "SQUARE": either(np.square),
    "TANH": either(partial(in_float32, np.tanh)),
}
