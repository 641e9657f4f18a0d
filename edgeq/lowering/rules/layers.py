"""Convolutions, dense layers and pools."""

from functools import partial
from math import prod
from operator import itemgetter

import numpy as np

from edgeq.lowering.program import Value
from edgeq.lowering.rules.matmul import product
from edgeq.lowering.rules.reductions import require_reducible
from edgeq.lowering.site import BYTES, Rule, Site
from edgeq.lowering.windows import AveragePool, Conv, MaxPool, Pair, Window
from edgeq.model.graph import Array

_WEIGHTS = (*BYTES, "int4")


def conv(site: Site) -> Value:
    x, weights = site.input(0, rank=4), site.constant(1, _WEIGHTS, rank=4)
    channels, group = x.shape[3], weights.shape[3]
    fits = channels % group == 0 and len(weights) % (channels // group) == 0
    site.require(fits, f"weights {list(weights.shape)} do not fit {channels} input channels")
    return _convolve(site, x, weights, _window(site, x.shape[1:3], weights.shape[1:3]))


def depthwise(site: Site) -> Value:
    x, weights = site.input(0, rank=4), site.constant(1, _WEIGHTS, rank=4)
    fits = len(weights) == 1 and weights.shape[3] % x.shape[3] == 0
    site.require(fits, f"weights {list(weights.shape)} do not fit {x.shape[3]} input channels")
    window = _window(site, x.shape[1:3], weights.shape[1:3])
    return _convolve(site, x, weights.transpose(3, 1, 2, 0), window)


def dense(site: Site) -> Value:
    x, weights = site.input(0), site.input(1, _WEIGHTS, rank=2)
    if site.options["weights_format"] != "DEFAULT":
        site.unsupported(f"its weights are in the format {site.options['weights_format']}")
    units, depth = weights.shape
    site.require(x.size % depth == 0, f"input {list(x.shape)} is not rows of {depth} values")
    rows = x.size // depth
    if weights.data is None:
        turned = site.transpose(weights, (1, 0))
        y = product(site, site.reshape(x, (rows, depth)), turned, _bias(site, 2, units))
    else:
        column = site.reshape(x, (1, rows, 1, depth))
        y = _convolve(site, column, weights.data[:, None, None], Window((1, 1), (rows, 1)))
    leading = x.shape[:-1] if site.options["keep_num_dims"] else (rows,)
    return site.reshape(y, (*leading, units))


def transposed_conv(site: Site) -> Value:
    """Each place within a stride has an ordinary convolution of its own, by a few of the taps."""
    shape, weights, x = site.integers(0), site.constant(1, _WEIGHTS, rank=4), site.input(2, rank=4)
    batch, height, width, channels = x.shape
    fits = len(shape) == 4 and (shape[0], shape[3], channels) == (batch, *weights.shape[::3])
    site.require(
        fits, f"input {list(x.shape)} and weights {list(weights.shape)} cannot make {shape}"
    )
    forward = _window(site, tuple(shape[1:3]), weights.shape[1:3])
    site.require(
        forward.output == (height, width),
        f"its output {shape} does not convolve back to its input {list(x.shape)}",
    )
    (down, across), (top, left), count = forward.stride, forward.padding, shape[3]
    taps = (-(-forward.size[0] // down), -(-forward.size[1] // across))
    cells = (-(-(top + shape[1]) // down), -(-(left + shape[2]) // across))
    window = Window(taps, cells, padding=(taps[0] - 1, taps[1] - 1))
    site.value((count, taps[0] * down, taps[1] * across, channels), np.int16)
    whole = _layer(site, x, weights, window, source=2)
    spare = (taps[0] * down - forward.size[0], taps[1] * across - forward.size[1])
    filled = np.pad(whole.weights, ((0, 0), (0, spare[0]), (0, spare[1]), (0, 0)))
    phases = filled.reshape(count, taps[0], down, taps[1], across, channels)[:, ::-1, :, ::-1]
    layer = whole.repeated(window, phases.transpose(2, 4, 0, 1, 3, 5).reshape(-1, *taps, channels))
    y = site.reshape(_emit_conv(site, layer, x), (batch, *cells, down, across, count))
    y = site.transpose(y, (0, 1, 3, 2, 4, 5))
    y = site.reshape(y, (batch, cells[0] * down, cells[1] * across, count))
    return site.view(itemgetter(np.s_[:, top : top + shape[1], left : left + shape[2]]), y)


def _window(site: Site, image: tuple[int, ...], size: tuple[int, ...]) -> Window:
    options = site.options
    stride: Pair = (options["stride_h"], options["stride_w"])
    dilation: Pair = (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1))
    site.require(
        min(*stride, *dilation, *size) > 0 and max(*stride, *dilation) < 1 << 15,
        f"its window is {list(size)} with stride {list(stride)} and dilation {list(dilation)}",
    )
    site.require(options["padding"] in ("SAME", "VALID"), f"its padding is {options['padding']}")
    output, padding = [], []
    for length, taps, step, gap in zip(image, size, stride, dilation, strict=True):
        reach = (taps - 1) * gap
        count = -((reach * (options["padding"] == "VALID") - length) // step)
        site.require(count > 0, f"its window {list(size)} is larger than its input {list(image)}")
        output.append(count)
        padding.append(max((count - 1) * step + reach + 1 - length, 0) // 2)
    return Window(
        (size[0], size[1]), (output[0], output[1]), stride, dilation, (padding[0], padding[1])
    )


def _check_padded(site: Site, x: Value, window: Window) -> None:
    """A backend may make a padded copy of the input, so that has to be within the limits too."""
    rows, columns = window.margins(*x.shape[1:3])
    site.value(np.add(x.shape, (0, sum(rows), sum(columns), 0)).tolist(), x.dtype)


def _convolve(site: Site, x: Value, weights: Array, window: Window) -> Value:
    return _emit_conv(site, _layer(site, x, weights, window), x)


def _emit_conv(site: Site, layer: Conv, x: Value) -> Value:
    _check_padded(site, x, layer.window)
    shape = (x.shape[0], *layer.window.output, len(layer.bias))
    return site.emit(layer, [x], shape, layer.requantize.dtype)


def _layer(site: Site, x: Value, weights: Array, window: Window, source: int = 0) -> Conv:
    """`source` is the input's position among the operands; the bias is the last of them."""
    channels, bias_position = len(weights), 3 if source else 2
    input_scale, input_zero_point = site.scale(site.tensor(source))
    quantization = site.tensor(1).quantization
    if quantization is None:
        site.unsupported(f"{site.tensor(1).place} has no scale", "unsupported-type")
    count = len(quantization.scales)
    site.require(count in (1, channels), f"it has {count} weight scales for {channels} channels")
    bias = _bias(site, bias_position, channels)
    # The reference's per-tensor kernels, which are uint8's and the dense one, round this product.
    per_tensor = count == 1 and (x.dtype == np.uint8 or site.operator.code == "FULLY_CONNECTED")
    scales = np.multiply(quantization.scales, input_scale, dtype="f4" if per_tensor else "f8")
    requantize = site.requantize(scales.astype(np.float64) / float(site.scale(site.result)[0]))
    groups = x.shape[3] // weights.shape[3]
    return Conv(
        window, weights, quantization.zero_points, bias, input_zero_point, groups, requantize
    )


def _bias(site: Site, position: int, channels: int) -> Array:
    if not site.has(position):
        return np.zeros(channels, np.int64)
    bias = site.constant(position, ("int32",)).astype(np.int64).ravel()
    site.require(len(bias) == channels, f"it has {len(bias)} biases for {channels} channels")
    return bias


def pool(average: bool, site: Site) -> Value:
    x = site.input(0, rank=4)
    site.dtype(site.result, [x.dtype.name])
    window = _window(
        site, x.shape[1:3], (site.options["filter_height"], site.options["filter_width"])
    )
    require_reducible(site, prod(window.size))
    _check_padded(site, x, window)
    counts, limits = window.counts(*x.shape[1:3]), site.limits()
    primitive = AveragePool(window, counts, *limits) if average else MaxPool(window, *limits)
    return site.emit(primitive, [x], (x.shape[0], *window.output, x.shape[3]))


RULES: dict[str, Rule] = {
    "AVERAGE_POOL_2D": partial(pool, True),
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": depthwise,
    "FULLY_CONNECTED": dense,
    "MAX_POOL_2D": partial(pool, False),
    "TRANSPOSE_CONV": transposed_conv,
}
