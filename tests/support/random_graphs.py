"""Random models of several layers: rearrangements, and networks large enough to run in bands."""

import numpy as np

from tests.support.random_layers import CHANNELS, LAYERS, layer, model, pooled, resized

__all__ = ["LAYERS", "model"]


def transpose(d, x):
    order = d.random.permutation(len(x.shape))
    return d.op("TRANSPOSE", [x, d.constant(order)], np.take(x.shape, order))


def reshape(d, x):
    shape = (*d.random.permutation(x.shape[2:]).astype(int), int(np.prod(x.shape[:2])))
    return d.op("RESHAPE", [x, d.constant(shape)], shape)


def pad(d, x):
    widths = [d.pick([(0, 0), d.pair(0, 2)]) for _ in x.shape]
    q = x.quantization
    fill = d.constant(d.bytes(1), d.type, q.scale, q.zero_point)
    return d.padded(x, widths, *d.pick([("PAD",), ("PADV2", fill)]))


def plain_slice(d, x):
    begin = [d.pick([0, d.number(0, n - 1)]) for n in x.shape]
    size = [d.pick([-1, d.number(1, n - b)]) for n, b in zip(x.shape, begin, strict=True)]
    shape = np.where(np.equal(size, -1), np.subtract(x.shape, begin), size)
    return d.op("SLICE", [x, d.constant(begin), d.constant(size)], shape)


def strided_slice(d, x):
    begins = [d.number(-n, n - 1) for n in x.shape]
    steps = [d.pick([1, 1, 2, -1, -3]) for _ in x.shape]
    masks = {"begin_mask": d.number(0, 15), "end_mask": 15}
    index = [
        slice(None if masks["begin_mask"] >> k & 1 else b, None, steps[k])
        for k, b in enumerate(begins)
    ]
    inputs = [x, d.constant(begins), d.constant(begins), d.constant(steps)]
    return d.op("STRIDED_SLICE", inputs, np.zeros(x.shape)[tuple(index)].shape, **masks)


def concatenate(d, x):
    axis, q = d.number(0, len(x.shape) - 1), x.quantization
    shape = list(x.shape)
    shape[axis] = d.number(1, 9)
    # Only uint8's reference kernel rescales.
    given = d.scaled() if d.type == "uint8" else {"scale": q.scale, "zero_point": q.zero_point}
    parts = [x, d.data(shape, **given), x][: d.number(2, 3)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    return d.op("CONCATENATION", parts, shape, axis=axis)


def gather(d, x):
    axis = d.number(0, len(x.shape) - 1)
    picks = d.random.integers(0, x.shape[axis], d.number(1, 2 * x.shape[axis]))
    return d.op(
        "GATHER", [x, d.constant(picks)], np.zeros(x.shape).take(picks, axis).shape, axis=axis
    )


def _like(d, x, shape):
    return d.tensor(shape, d.type, x.quantization.scale, x.quantization.zero_point)


def split(d, x):
    axis = d.number(0, len(x.shape) - 1)
    length = x.shape[axis]
    sizes = [length // 2, length - length // 2] if length > 1 else [1]
    parts = [_like(d, x, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]
    if len(set(sizes)) == 1:
        d.add("SPLIT", [d.constant(axis), x], parts, num_splits=len(parts))
    else:
        d.add("SPLIT_V", [x, d.constant([-1, sizes[1]]), d.constant(axis)], parts, num_splits=2)
    return d.pick(parts)


def repack(d, x):
    axis, to = int(np.argmin(x.shape)), d.number(0, len(x.shape) - 1)
    rest = np.delete(x.shape, axis)
    parts = [_like(d, x, rest) for _ in range(x.shape[axis])]
    d.add("UNPACK", [x], parts, num=len(parts), axis=axis)
    return d.op("PACK", parts, np.insert(rest, to, len(parts)), values_count=len(parts), axis=to)


def squeeze(d, x):
    axis = d.number(0, len(x.shape))
    wider = d.op("EXPAND_DIMS", [x, d.constant(axis)], np.insert(x.shape, axis, 1))
    return d.op("SQUEEZE", [wider], x.shape, squeeze_dims=(axis,))


def mirror_pad(d, x):
    mode = d.pick(["REFLECT", "SYMMETRIC"])
    widths = [d.pair(0, min(n - (mode == "REFLECT"), 2)) for n in x.shape]
    shape = np.add(x.shape, np.sum(widths, axis=1))
    return d.op("MIRROR_PAD", [x, d.constant(widths)], shape, mode=mode)


def tile(d, x):
    counts = [d.pick([1, 1, 2, 3]) if x.size < 5000 else 1 for _ in x.shape]
    return d.op("TILE", [x, d.constant(counts)], np.multiply(x.shape, counts))


def reverse(d, x):
    return d.op("REVERSE_V2", [x, d.constant([d.number(0, len(x.shape) - 1)])])


def broadcast(d, x):
    shape = [n if n > 1 else d.number(1, 3) for n in x.shape]
    return d.op("BROADCAST_TO", [x, d.constant(shape)], shape, version=3)


MOVES = (
    mirror_pad,
    tile,
    reverse,
    broadcast,
    transpose,
    reshape,
    pad,
    plain_slice,
    strided_slice,
    concatenate,
    gather,
    split,
    repack,
    squeeze,
)


@layer
def moves(d):
    made = [d.data(d.shape(2))]
    for _ in range(d.number(1, 4)):
        made.append(d.pick(MOVES)(d, made[-1]))
    return list(dict.fromkeys([made[-1], d.pick(made[1:])]))


@layer
def large_transpose(d):
    return transpose(d, d.data([d.pick([1, 2, 3, 15, 16, 17, 37]) for _ in range(d.number(2, 4))]))


@layer
def blocks(d):
    block, (rows, columns), channels = d.number(2, 3), d.pair(1, 7), d.number(1, 9)
    wide, deep = (
        (1, rows * block, columns * block, channels),
        (1, rows, columns, channels * block**2),
    )
    code, source, target = d.pick([("SPACE_TO_DEPTH", wide, deep), ("DEPTH_TO_SPACE", deep, wide)])
    return d.op(code, [d.data(source)], target, block_size=block)


@layer
def batched_blocks(d):
    """How converters write a dilated convolution that they could not fuse."""
    x = d.pick([d.image, lambda: d.data((1, d.number(1, 20), 5))])()
    block = np.array(d.pair(1, 3)[: len(x.shape) - 2])
    before = d.random.integers(0, 3, len(block))
    margins = np.stack([before, -(before + x.shape[1:-1]) % block], axis=1)
    shape = (x.shape[0] * block.prod(), *(margins.sum(1) + x.shape[1:-1]) // block, x.shape[-1])
    given = [d.constant(block), d.constant(margins)]
    apart = d.op("SPACE_TO_BATCH_ND", [x, *given], shape)
    return [apart, d.op("BATCH_TO_SPACE_ND", [apart, *given], x.shape)]


@layer
def gather_points(d):
    x = d.data((5, 7, d.number(1, 9)))
    best = d.op(
        "ARG_MAX", [d.data((3, 2, 5)), d.constant([2])], (3, 2), "int32", output_type="INT32"
    )
    return d.op("GATHER_ND", [x, best], (3, x.shape[2]))


@layer
def float_glue(d):
    """Float operators between bytes, as converters leave where they have no integer kernel."""
    shape = d.shape()
    positive = {"scale": 0.03, "zero_point": d.lowest}
    a, b = (d.op("DEQUANTIZE", [d.data(shape, **positive)], type="float32") for _ in range(2))
    b = d.op("ADD", [d.op("SQRT", [b]), d.constant([0.5], "float32")])
    return d.op("QUANTIZE", [d.op("DIV", [a, b])], type=d.type, **d.scaled())


@layer
def float_function(d):
    anywhere = "NEG ABS EXP SIN COS SQUARE FLOOR CEIL ROUND LOGISTIC TANH ELU GELU HARD_SWISH RELU6"
    rows = ["SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "SUM", "MEAN", "REDUCE_MAX"]
    code = d.pick([*anywhere.split(), "LEAKY_RELU", "LOG", "RSQRT", "POW", *rows])
    positive = (
        {"scale": 0.031, "zero_point": d.lowest}
        if code in ("LOG", "RSQRT", "POW")
        else d.scaled(0.015)
    )
    x = d.op("DEQUANTIZE", [d.data(d.shape(2), **positive)], type="float32")
    inputs, shape = [d.op("ADD", [x, d.constant([0.123], "float32")])], x.shape
    if code in rows[3:]:
        inputs, shape = [*inputs, d.constant([-1])], shape[:-1]
    inputs += [d.constant([1.7], "float32")] if code == "POW" else []
    options = {"LEAKY_RELU": {"alpha": 0.2}, "SOFTMAX": {"beta": 1.0}}.get(code, {})
    y = d.op(code, inputs, shape, **options)
    return d.op("QUANTIZE", [y], type=d.type, scale=0.0213, zero_point=d.lowest + 100)


@layer
def swish(d):
    x = d.data()
    gate = d.op("LOGISTIC", [x], scale=1 / 256, zero_point=d.lowest)
    shift = d.constant(d.bytes(1), d.type, **d.scaled())
    return d.op("ADD", [d.op("MUL", [x, gate], **d.scaled()), shift], **d.scaled())


@layer
def split_and_joined(d):
    """As in YOLO: an activation, slices of channels, a residual, and a layer over all the parts."""
    y = d.convolved(d.image(), d.pick([(1, 1), (3, 3)]), d.pick([16, 24, 37]), padding="SAME")
    y = d.op("MUL", [y, d.op("LOGISTIC", [y], scale=1 / 256, zero_point=d.lowest)], **d.scaled())
    cut, parts = d.number(7, y.shape[3] - 8), []
    for start, count in ((0, cut), (cut, y.shape[3] - cut)):
        shape = (*y.shape[:3], count)
        parts.append(d.op("SLICE", [y, d.constant([0, 0, 0, start]), d.constant(shape)], shape))
    for _ in range(d.number(0, 3)):
        same = {"scale": y.quantization.scale, "zero_point": y.quantization.zero_point}
        parts.append(d.op("ADD", [parts[-1], d.convolved(parts[-1], (1, 1))], **same))
    shape = (*y.shape[:3], sum(part.shape[3] for part in parts))
    return d.convolved(d.op("CONCATENATION", parts, shape, axis=3), (1, 1), d.pick([8, 19, 40]))


@layer
def decayed(d):
    """Most channels of its layers are constant, by zero weights or by a bias that swamps them."""

    def dying(x, size, channels, **options):
        depthwise = channels is None
        shape = (1, *size, x.shape[3]) if depthwise else (channels, *size, x.shape[3])
        weights, bias, output = d.filters(x, shape, 3 * depthwise)
        fate, q = d.random.choice(3, len(bias), p=[0.3, 0.4, 0.3]), weights.quantization
        values = np.array(weights.data).swapaxes(0, 3 * depthwise)
        values[fate == 1] = q.zero_point
        values = values.swapaxes(0, 3 * depthwise)
        weights = d.constant(values, d.type, q.scales, q.zero_points, axis=3 * depthwise)
        bias = np.where(fate == 2, d.pick([-1, 1]) * 2**28, bias)
        return d.conv(x, weights, bias, depthwise=depthwise, **options, **output)

    x = dying(d.image((6, 6), 8), (1, 1), d.pick([40, 67]), activation=d.pick(["NONE", "RELU"]))
    for _ in range(d.number(0, 2)):
        match d.pick(["depthwise", "table", "pool"]):
            case "depthwise":
                x = dying(x, (2, 2), None, padding=d.pick(["SAME", "VALID"]))
            case "table":
                x = d.op("LEAKY_RELU", [x], alpha=0.1)
            case _:
                x = pooled(d, d.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), x, (2, 2), (1, 1), "SAME")
    return d.convolved(x, d.pick([(1, 1), (1, 1), (3, 3)]), 9, padding=d.pick(["SAME", "VALID"]))


@layer
def network(d):
    x = d.data((1, d.number(40, 90), d.number(40, 90), d.pick([3, 8, 13])))
    for _ in range(d.number(3, 6)):
        size, options, _ = d.window()
        options |= {"padding": "SAME", "stride": d.pick([1, 1, 1, 2, (3, 1)])}
        match d.pick(["expand", "expand", "depthwise", "depthwise", "residual", "table", "other"]):
            case "expand":
                x = d.convolved(x, (1, 1), d.pick([24, 40, 67]), activation="RELU")
            case "depthwise":
                x = d.convolved(d.maybe_padded(x), size, groups=0, **options)
            case "residual":
                x = d.op("ADD", [d.convolved(x, (1, 1)), x], **d.scaled(x.quantization.scale * 2))
            case "table":
                x = d.op("LEAKY_RELU", [x], alpha=0.1)
            case _ if min(x.shape[1:3]) > 8:
                x = d.convolved(d.maybe_padded(x), (2, 3), 29, padding=d.pick(["SAME", "VALID"]))
                x = pooled(d, "MAX_POOL_2D", x, (3, 2), d.pair(1, 2), "VALID")
                x = resized(d, x, d.pair(40, 90), "RESIZE_BILINEAR")
    return x


def _joined(d, x, others):
    """With an earlier tensor that broadcasts against it, which may be itself."""
    fits = [t for t in others if all(n in (1, m) for n, m in zip(t.shape, x.shape, strict=True))]
    code = d.pick(["ADD", "ADD", "SUB", "MUL"])
    scale = x.quantization.scale * (x.quantization.scale * 100 if code == "MUL" else 2)
    pair = [x, d.pick(fits)][:: d.pick([1, -1])]
    return d.op(code, pair, x.shape, **d.scaled(min(max(scale, 0.01), 1)))


def _mean(d, x):
    axes = d.pick([(1, 2), (1, 2), (3,), (1,), (2,)])
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return d.op(d.pick(["MEAN", "REDUCE_MAX"]), [x, d.constant(axes)], shape, keep_dims=True)


def _windowed(d, x):
    size, options, _ = d.window()
    options["padding"] = "SAME"
    match d.pick(["conv", "pointwise", "depthwise", "MAX_POOL_2D", "AVERAGE_POOL_2D"]):
        case "conv":
            y = d.convolved(d.maybe_padded(x), size, d.pick(CHANNELS[:12]), **options)
        case "pointwise":
            y = d.convolved(x, (1, 1), d.pick(CHANNELS[:14]))
        case "depthwise":
            y = d.convolved(d.maybe_padded(x), size, x.shape[3] * d.pick([1, 1, 2]), 0, **options)
        case code:
            return pooled(d, code, x, size, options["stride"], "SAME")
    # Scales grow with every sum, and the reference's kernels abort beyond a few.
    return d.op("RELU", [y], **d.scaled()) if y.quantization.scale > 0.5 else y


def _through_floats(d, x):
    return d.op("QUANTIZE", [d.op("DEQUANTIZE", [x], type="float32")], type=d.type, **d.scaled())


_STEPS = (
    *[_windowed] * 6,
    *(_mean, _through_floats, transpose, pad, plain_slice, strided_slice, concatenate, gather),
    split,
    lambda d, x: d.op("LEAKY_RELU", [x], alpha=0.2),
    lambda d, x: d.op("SOFTMAX", [x], scale=1 / 256, zero_point=d.lowest, beta=1.0),
    lambda d, x: d.op("L2_NORMALIZATION", [x], scale=1 / 128, zero_point=d.lowest + 128),
    lambda d, x: resized(
        d, x, d.pair(1, 30), d.pick(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
    ),
)


@layer
def tangle(d):
    """Any operator after any other, with branches that meet again and inner tensors as outputs."""
    made = [d.data((d.pick([1, 1, 1, 2]), *d.pair(1, 30), d.pick(CHANNELS[:12])))]
    for _ in range(d.number(3, 9)):
        x = d.pick([made[-1]] * 3 + [d.pick(made)])
        y = d.pick(_STEPS)(d, x) if d.number(0, 4) else _joined(d, x, made)
        made += [y] * (y.size < 200_000 and y.shape[3] < 200)
    return list(dict.fromkeys([made[-1], *(d.pick(made[-3:]) for _ in range(d.number(0, 1)))]))


@layer
def detection(d):
    anchors, classes, most = d.number(20, 300), d.number(1, 6), d.number(1, 90)
    d.type, d.lowest = "uint8", 0
    inputs = [d.data((1, anchors, 4), scale=0.03, zero_point=128)]
    inputs.append(d.data((1, anchors, classes + d.number(0, 1)), scale=1 / 256, zero_point=0))
    inputs.append(d.constant(d.random.integers(30, 230, (anchors, 4)), "uint8", 1 / 256, 0))
    if d.number(0, 1):
        inputs[:2] = [d.op("DEQUANTIZE", [x], type="float32") for x in inputs[:2]]
        inputs[2] = d.constant(inputs[2].data / 256, "float32")
    outputs = [d.tensor((), "float32") for _ in range(4)]
    options = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    options |= {"num_classes": classes, "max_detections": most, "max_classes_per_detection": 1}
    options |= {
        "nms_score_threshold": d.pick([0.0, 0.5, 0.9]),
        "nms_iou_threshold": d.pick([0.3, 0.6]),
    }
    options |= {"use_regular_nms": d.pick([True, False]), "detections_per_class": d.number(1, 20)}
    d.add("TFLite_Detection_PostProcess", inputs, outputs, custom=True, **options)
    return outputs
