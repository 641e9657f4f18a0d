"""Random small models, one kind of layer each, in sizes that fit no vector width."""

import numpy as np

from edgeq.model.builder import GraphBuilder

ACTIVATIONS = ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 24, 31, 33, 48, 65, 70, 131)
LAYERS = {}


def layer(function):
    LAYERS[function.__name__] = function
    return function


class Draw(GraphBuilder):
    """A builder with a source of chance, and one 8-bit type for the whole model."""

    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.type = self.pick(["int8", "uint8"])
        self.lowest = int(np.iinfo(self.type).min)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pair(self, low, high):
        return self.number(low, high), self.number(low, high)

    def scaled(self, around=0.05):
        """Powers of two make exact ties, where roundings differ."""
        scale = around * 2 ** self.random.uniform(-1.5, 1.5)
        scale = 2 ** np.round(np.log2(scale)) if self.number(0, 3) == 0 else scale
        zero_point = self.lowest + self.pick([0, 128, self.number(0, 255), self.number(100, 150)])
        return {"scale": scale, "zero_point": zero_point}

    def shape(self, least_rank=1):
        sizes = [self.number(1, 6) for _ in range(self.number(least_rank, 4) - 1)]
        return (*sizes, self.pick(CHANNELS))

    def data(self, shape=None, **quantization):
        shape = self.shape() if shape is None else shape
        return self.input(shape, self.type, **(quantization or self.scaled()))

    def image(self, least=(1, 1), channels=None):
        size = [side + self.pick([0, self.number(0, 4), self.number(0, 19)]) for side in least]
        return self.data((self.pick([1, 1, 1, 2, 3]), *size, channels or self.pick(CHANNELS)))

    def bytes(self, shape):
        return self.random.integers(0, 256, shape) + self.lowest

    def filters(self, x, shape, axis, per_channel=True):
        """Weights, a bias, and an output scale that leaves most results within range."""
        count = shape[axis]
        if self.type == "uint8":
            zero_point = self.number(90, 170)
            values = self.random.normal(zero_point, self.pick([30, 90]), shape).clip(0, 255)
            weights = self.constant(values, "uint8", self.scaled(0.01)["scale"], zero_point)
        else:
            many = per_channel and self.number(0, 3)
            scales = [self.scaled(0.01)["scale"] for _ in range(count if many else 1)]
            values = self.random.normal(0, 50, shape).clip(-127, 127)
            weights = self.constant(values, "int8", scales, axis=axis)
        spread = np.sqrt(weights.size / count) * 50 * 75
        bias = self.random.normal(0, spread / 2, count)
        return weights, bias, self.scaled(x.quantization.scale * 0.01 * spread / 40)

    def window(self):
        """A size, the options of a convolution, and the smallest input that suits them."""
        size = self.pick([(1, 1), (3, 3), (3, 3), (5, 5), self.pair(1, 7)])
        stride = self.pick([(1, 1), (1, 1), (2, 2), self.pair(1, 4)])
        dilation = self.pick([(1, 1), (1, 1), self.pair(1, 3)])
        options = {"stride": stride, "dilation": dilation, "padding": self.pick(["SAME", "VALID"])}
        reach = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
        least = reach if options["padding"] == "VALID" else (1, 1)
        return size, options | {"activation": self.pick(ACTIVATIONS)}, least

    def padded(self, x, widths, code="PAD", *fill):
        shape = np.add(x.shape, np.sum(widths, axis=1))
        return self.op(code, [x, self.constant(widths), *fill], shape)

    def maybe_padded(self, x):
        widths = [(0, 0), self.pair(0, 3), self.pair(0, 3), (0, 0)]
        return x if self.number(0, 3) else self.padded(x, widths)

    def convolved(self, x, size, channels=None, groups=1, **options):
        """Depthwise if `groups` is 0."""
        channels = channels or x.shape[3]
        shape = (channels, *size, x.shape[3] // groups) if groups else (1, *size, channels)
        weights, bias, output = self.filters(x, shape, 0 if groups else 3)
        return self.conv(x, weights, bias, depthwise=not groups, **options, **output)


@layer
def conv(d):
    (size, options, least), groups = d.window(), d.pick([1, 1, 1, 2, 3])
    x = d.maybe_padded(d.image(least, d.pick(CHANNELS[:14]) * groups))
    return d.convolved(x, size, d.pick(CHANNELS) * groups, groups, **options)


@layer
def pointwise(d):
    return d.convolved(d.image(), (1, 1), d.pick(CHANNELS), activation=d.pick(ACTIVATIONS))


@layer
def depthwise(d):
    size, options, least = d.window()
    x = d.maybe_padded(d.image(least))
    return d.convolved(x, size, x.shape[3] * d.pick([1, 1, 1, 2, 3]), 0, **options)


@layer
def dense(d):
    x = d.data((d.pick([1, 1, 2, 9]), d.pick([*CHANNELS, 517, 1999])))
    weights, bias, output = d.filters(x, (d.pick([*CHANNELS, 301]), x.shape[1]), 0)
    return d.dense(x, weights, bias, activation=d.pick(ACTIVATIONS), **output)


def _product_scale(d, a, b, depth):
    return d.scaled(a.quantization.scale * b.quantization.scale * np.sqrt(depth) * 200)


@layer
def computed_dense(d):
    d.type, d.lowest = "int8", -128
    rows, depth, units = d.pick([1, 2, 9, 49]), d.pick(CHANNELS), d.pick(CHANNELS)
    x, weights = d.data((rows, depth)), d.data((units, depth))
    bias = d.pick([None, d.random.normal(0, 5000, units)])
    return d.dense(x, weights, bias, version=6, **_product_scale(d, x, weights, depth))


@layer
def batch_matmul(d):
    d.type, d.lowest = "int8", -128
    rows, depth, columns = (d.pick(CHANNELS) for _ in range(3))
    batches = d.pick([((), ()), ((1, 2), (1, 2)), ((3,), ()), ((1,), (2,)), ((2, 1), (1, 3))])
    batches = d.pick([batches, batches, ((1, 2), (5, 2)), ((2, 3, 1), (3, 2))])
    turned = {"adj_x": d.pick([True, False]), "adj_y": d.pick([True, False])}
    a = d.data((*batches[0], *(rows, depth)[:: -1 if turned["adj_x"] else 1]))
    shape = (*batches[1], *(depth, columns)[:: -1 if turned["adj_y"] else 1])
    b = d.data(shape) if d.number(0, 3) else d.constant(d.bytes(shape), d.type, **d.scaled())
    shape = (*np.broadcast_shapes(*batches), rows, columns)
    return d.op(
        "BATCH_MATMUL", [a, b], shape, version=2, **turned, **_product_scale(d, a, b, depth)
    )


@layer
def transposed_conv(d):
    size, stride, padding = d.pair(1, 4), d.pair(1, 3), d.pick(["SAME", "VALID"])
    x, channels = d.image(channels=d.pick(CHANNELS[:10])), d.pick(CHANNELS[:12])
    weights, bias, output = d.filters(x, (channels, *size, x.shape[3]), 0)
    sides = np.multiply(x.shape[1:3], stride) + (padding == "VALID") * np.subtract(size, stride)
    shape = (x.shape[0], *sides, channels)
    bias = d.constant(bias, "int32", weights.quantization.scales * x.quantization.scale)
    options = {"stride_h": stride[0], "stride_w": stride[1], "padding": padding, "version": 3}
    inputs = [d.constant(shape), weights, x, bias]
    return d.op("TRANSPOSE_CONV", inputs, shape, d.type, **output, **options)


def pooled(d, code, x, size, stride, padding):
    sides = -(-(np.array(x.shape[1:3]) - (padding == "VALID") * np.subtract(size, 1)) // stride)
    options = {"filter_height": size[0], "filter_width": size[1], "padding": padding}
    options |= {"stride_h": stride[0], "stride_w": stride[1]}
    shape = (x.shape[0], *sides, x.shape[3])
    return d.op(code, [x], shape, fused_activation_function=d.pick(ACTIVATIONS), **options)


@layer
def pool(d):
    size = d.pick([(2, 2), (3, 3), d.pair(1, 11)])
    code, padding = d.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), d.pick(["SAME", "VALID"])
    return pooled(d, code, d.image(size), size, d.pair(1, 3), padding)


@layer
def reduction(d):
    x, code, keep = (
        d.data(),
        d.pick(["MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]),
        d.pick([True, False]),
    )
    axes = d.random.permutation(len(x.shape))[: d.number(1, len(x.shape))]
    if d.number(0, 1):
        d.inputs.clear()
        x, axes = d.image(), np.array([1, 2])
    shape = np.zeros(x.shape).sum(tuple(axes), keepdims=keep).shape
    output = d.scaled() if code in ("MEAN", "SUM") and d.number(0, 2) else {}
    return d.op(code, [x, d.constant(axes)], shape, keep_dims=keep, **output)


def operands(d, quantization=None):
    """Two that broadcast. The second may be a constant."""
    shape = d.shape()
    shapes = [shape, d.pick([shape, shape, shape[-1:], (1,), [d.pick([1, n]) for n in shape]])]
    first, second = shapes[:: d.pick([1, 1, -1])]
    a, given = d.data(first, **quantization or {}), quantization or d.scaled()
    b = d.data(second, **given) if d.number(0, 2) else d.constant(d.bytes(second), d.type, **given)
    return [a, b], shape


@layer
def arithmetic(d):
    code = d.pick(["ADD", "ADD", "SUB", "MUL"])
    output = d.scaled(0.2 if code == "MUL" else 0.08)
    return d.op(code, *operands(d), fused_activation_function=d.pick(ACTIVATIONS), **output)


@layer
def extremum(d):
    return d.op(d.pick(["MINIMUM", "MAXIMUM"]), *operands(d, d.scaled()))


@layer
def prelu(d):
    x = d.data(d.shape(3))
    alpha = d.constant(d.bytes(x.shape[-1:]), d.type, **d.scaled(0.004))
    return d.op("PRELU", [x, alpha], **d.scaled())


@layer
def activation(d):
    code = d.pick(["RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH"])
    output = {
        "LOGISTIC": {"scale": 1 / 256, "zero_point": d.lowest},
        "TANH": {"scale": 1 / 128, "zero_point": d.lowest + 128},
        "LEAKY_RELU": d.scaled() | {"alpha": d.random.uniform(0, 1.5)},
    }
    return d.op(code, [d.data((*d.shape(), 7)[-4:])], **output.get(code, d.scaled()))


@layer
def softmax(d):
    x = d.data(d.shape(), **d.scaled(d.pick([0.01, 0.1, 0.5])))
    return d.op("SOFTMAX", [x], scale=1 / 256, zero_point=d.lowest, beta=d.pick([1.0, 0.7]))


@layer
def log_softmax(d):
    x = d.data(d.shape(), **d.scaled(d.pick([0.01, 0.1, 0.5])))
    return d.op("LOG_SOFTMAX", [x], scale=1 / 16, zero_point=d.lowest + 255, version=2)


@layer
def function(d):
    d.type, d.lowest = "int8", -128
    code = d.pick(["ABS", "EXP", "GELU", "RSQRT", "SQUARED_DIFFERENCE"])
    if code == "SQUARED_DIFFERENCE":
        return d.op(code, *operands(d), **d.scaled(0.5))
    given = d.scaled(0.015) | ({"zero_point": -128} if code == "RSQRT" else {})
    options = {"approximate": d.pick([True, False])} if code == "GELU" else {}
    return d.op(code, [d.data((*d.shape(), 7)[-4:], **given)], **options, **d.scaled(0.02))


@layer
def top_k(d):
    x = d.data(d.pick([d.shape(), (2, 700)]))
    shape, q = (*x.shape[:-1], d.number(1, x.shape[-1])), x.quantization
    outputs = [d.tensor(shape, d.type, q.scale, q.zero_point), d.tensor(shape, "int32")]
    d.add("TOPK_V2", [x, d.constant(shape[-1])], outputs)
    return outputs


@layer
def choice(d):
    (a, b), shape = operands(d, d.pick([None, d.scaled()]))
    if d.number(0, 1):
        a, b = (d.op("DEQUANTIZE", [x], type="float32") for x in (a, b))
    codes = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
    first, second = (d.op(d.pick(codes), [a, b], shape, "bool") for _ in range(2))
    both = d.op(d.pick(["LOGICAL_AND", "LOGICAL_OR"]), [first, d.op("LOGICAL_NOT", [second])])
    yes = d.data(shape)
    no = d.data(shape, scale=yes.quantization.scale, zero_point=yes.quantization.zero_point)
    chosen = d.tensor(shape, d.type, yes.quantization.scale, yes.quantization.zero_point)
    d.add(d.pick(["SELECT", "SELECT_V2"]), [both, yes, no], [chosen])
    return [chosen, d.op("CAST", [first], type="int64"), both]


@layer
def l2_normalization(d):
    return d.op("L2_NORMALIZATION", [d.data()], scale=1 / 128, zero_point=d.lowest + 128)


@layer
def conversion(d):
    x = d.op("QUANTIZE", [d.input(d.shape(), "float32")], type=d.type, **d.scaled(0.02))
    d.type = d.pick(["int8", "uint8"])
    d.lowest = int(np.iinfo(d.type).min)
    x = d.op("QUANTIZE", [x], type=d.type, **d.pick([d.scaled(0.02), d.scaled(0.2)]))
    return d.pick([x, d.op("DEQUANTIZE", [x], type="float32")])


@layer
def arg_max(d):
    x = d.data(d.pick([d.shape(), (2, 300, 3), (3, 1001)]))
    axis, kind = d.number(0, len(x.shape) - 1), d.pick(["int32", "int64"])
    shape, code = np.delete(x.shape, axis), d.pick(["ARG_MAX", "ARG_MAX", "ARG_MIN"])
    return d.op(code, [x, d.constant([axis])], shape, kind, output_type=kind.upper())


def resized(d, x, size, code):
    corners, centres = d.pick([(False, False), (True, False), (False, True)])
    shape = (x.shape[0], *size, x.shape[3])
    return d.op(
        code, [x, d.constant(size)], shape, align_corners=corners, half_pixel_centers=centres
    )


@layer
def resize(d):
    x = d.image()
    size = d.pick([np.multiply(x.shape[1:3], d.pick([1, 2, 4])), d.pair(1, 23)])
    return resized(d, x, size, d.pick(["RESIZE_BILINEAR"] * 2 + ["RESIZE_NEAREST_NEIGHBOR"]))


def model(name, seed):
    """A graph, and inputs for it."""
    d = Draw(seed)
    outputs = LAYERS[name](d)
    graph = d.graph(*(outputs if isinstance(outputs, list) else [outputs]))
    return graph, [random_input(d.random, tensor) for tensor in d.inputs]


def random_input(random, tensor):
    if tensor.type == "float32":
        return (random.integers(-512, 512, tensor.shape) / 128).astype(np.float32)
    limits = np.iinfo(tensor.type)
    # Wider than the type, so that its two ends come up often.
    values = random.integers(limits.min - 20, limits.max + 20, tensor.shape)
    return values.clip(limits.min, limits.max).astype(tensor.type)
