"""Traits of a model that some backend refuses or, worse, gets wrong without a word.

The probe runs a tiny model with each trait and lists those that a backend `lacks`. The check finds
the places in a real model where a trait is strong enough to matter.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgeq.errors import Finding
from edgeq.model.graph import Graph, Operator, Tensor
from edgeq.preflight.layers import TOLERANCE, WEIGHTED, IntegerLayer, Layer
from edgeq.preflight.report import error

_OWN = "Use the native or numpy backend, or "
_NEWER = "Use LiteRT on Python 3.12 or later, or "

Test = Callable[[Operator], str | None]  # says what it found


@dataclass(frozen=True)
class Feature:
    test: Test
    fix: str


def check_feature(graph: Graph, name: str, backend: str) -> Iterator[Finding]:
    """The finding's code is the feature's name."""
    if (feature := FEATURES.get(name)) is None:
        return  # a later release's probe may know more of them
    for op in graph.operators:
        if found := feature.test(op):
            message = f"{found}, which {backend} gets wrong or refuses"
            yield error(name, op.place, message, feature.fix)


def _layer(text: str, holds: Callable[[Layer], bool]) -> Test:
    return lambda op: text if (layer := Layer.of(op)) and holds(layer) else None


def _integer(test: Callable[[IntegerLayer], str | None]) -> Test:
    return lambda op: test(layer.integer) if (layer := Layer.of(op)) and layer.integer else None


def _operand(text: str, holds: Callable[[Tensor], bool]) -> Test:
    return lambda op: next((f"{t.place} {text}" for t in op.inputs if t and holds(t)), None)


def _typed(kind: str) -> Feature:
    test = _layer(f"it computes in {kind}", lambda it: kind in (it.input.type, it.weights.type))
    return Feature(test, "Export the model with another type, or reinstall the runtime.")


def _paired(activations: str, weights: str, *codes: str) -> Feature:
    """Kernels choose their code by the input's type, and may read the weights as another."""
    test = _layer(
        f"it has {activations} inputs and {weights} weights",
        lambda it: (
            (it.input.type, it.weights.type) == (activations, weights) and it.op.code in codes
        ),
    )
    return Feature(test, "Quantize inputs and weights to int8.")


def _is_dense(layer: Layer) -> bool:
    return layer.op.code == "FULLY_CONNECTED"


def _is_integer_conv_without_bias(layer: Layer) -> bool:
    return layer.op.code == "CONV_2D" and not layer.bias and layer.integer is not None


def _stray_axis(tensor: Tensor) -> bool:
    q = tensor.quantization
    return bool(q and tensor.shape and not 0 <= q.axis < len(tensor.shape))


def _per_channel_matmul(hybrid: bool) -> Test:
    def test(op: Operator) -> str | None:
        if op.code != "BATCH_MATMUL" or hybrid != any(t.type == "float32" for t in op.outputs):
            return None
        per_axis = any(t and t.quantization and t.quantization.per_axis for t in op.inputs)
        return "it has a scale for each channel" if per_axis else None

    return test


def _lookup(op: Operator) -> str | None:
    table = op.inputs[1] if op.code == "EMBEDDING_LOOKUP" and len(op.inputs) > 1 else None
    if table and (q := table.quantization) and (q.per_axis or q.zero_points.any()):
        return "its table has a zero point, or a scale for each row"
    return None


def _weight_zero_point(op: Operator) -> str | None:
    layer = Layer.of(op)
    q = layer.weights.quantization if layer else None
    if not layer or not q or not q.zero_points.any():
        return None
    if not layer.hybrid and (layer.weights.type == "uint8" or not layer.weights.is_constant):
        return None
    taps, largest = layer.weights.size // layer.channels, abs(q.zero_points).max()
    if (integer := layer.integer) and (
        largest * taps * max(map(abs, integer.input_span)) * integer.multiplier.max() <= TOLERANCE
    ):
        return None
    return (
        f"its {layer.weights.type} weights have zero point {q.zero_points[q.zero_points != 0][0]}"
    )


def _minus_128(integer: IntegerLayer) -> str | None:
    """ARM kernels add two products in 16 bits, which wraps only if both are -128 * -128."""
    layer = integer.layer
    if layer.input.type != "int8" or layer.op.code == "DEPTHWISE_CONV_2D":
        return None
    if layer.weights.type != "int8" or (rows := integer.rows) is None or rows.min() > -128:
        return None
    steps = (rows == -128).sum(axis=1) // 2 * 2**16 * integer.multiplier
    if steps.max() <= TOLERANCE:
        return None
    return f"its weights include -128 (worth up to {min(steps.max(), 255):.0f} steps on ARM)"


def _large_multiplier(integer: IntegerLayer) -> str | None:
    largest = integer.multiplier.max()
    return f"input scale * weight scale / output scale is {largest:.4g}" if largest >= 256 else None


def _overflow(integer: IntegerLayer) -> str | None:
    if integer.layer.input.type == "int16":
        return None  # accumulated in 64 bits
    # A multiplier above one is applied by shifting the accumulator left.
    room = 2**31 / 2 ** np.ceil(np.log2(np.maximum(integer.multiplier, 1)))
    if (abs(integer.bias) + integer.rough_reach < room).all():
        return None
    low, high = integer.reach
    wraps = (integer.bias + high >= room) | (integer.bias + low < -room)
    steps = np.where(wraps, np.minimum(2 * room * integer.multiplier, 255), 0)
    if steps[worst := int(steps.argmax())] <= TOLERANCE:
        return None
    return (
        f"channel {worst}, with bias {integer.bias[worst]:,.0f}, can overflow 32 bits "
        f"(worth up to {steps[worst]:.0f} steps)"
    )


FEATURES = {
    **{kind: _typed(kind) for kind in ("int4", "int8", "uint8", "int16", "float32")},
    "accumulator-overflow": Feature(
        _integer(_overflow), _OWN + "prune dead channels and quantize again."
    ),
    "blockwise": Feature(
        _operand("is quantized in blocks", lambda t: t.encoding in ("blockwise", "multi-axis")),
        _NEWER + "quantize per channel.",
    ),
    "hybrid": Feature(
        _layer("it has float inputs and quantized weights", lambda it: it.hybrid),
        "Quantize the activations too, with a representative dataset.",
    ),
    "hybrid-int4-conv": _paired("float32", "int4", "CONV_2D"),
    "hybrid-per-channel-dense": Feature(
        _layer(
            "it has float inputs and a weight scale for each channel",
            lambda it: it.hybrid and it.per_channel and _is_dense(it),
        ),
        _NEWER + "quantize the activations too.",
    ),
    "hybrid-per-channel-matmul": Feature(
        _per_channel_matmul(hybrid=True), _NEWER + "quantize it per tensor."
    ),
    "int16-int4": _paired("int16", "int4", "CONV_2D", "FULLY_CONNECTED"),
    "int16-int4-depthwise": _paired("int16", "int4", "DEPTHWISE_CONV_2D"),
    "int8-uint8": _paired("int8", "uint8", *WEIGHTED),
    "uint8-int8": _paired("uint8", "int8", *WEIGHTED),
    "large-multiplier": Feature(
        _integer(_large_multiplier), _OWN + "calibrate again: the output's range is far too small."
    ),
    "no-bias": Feature(
        _layer("it has no bias", _is_integer_conv_without_bias),
        "Export the layer with a bias of zeros.",
    ),
    "per-channel-dense": Feature(
        _layer(
            "it has a weight scale for each channel",
            lambda it: it.per_channel and _is_dense(it) and not it.hybrid,
        ),
        "Quantize dense layers per tensor.",
    ),
    "per-channel-lookup": Feature(_lookup, _NEWER + "quantize it symmetrically, per tensor."),
    "per-channel-matmul": Feature(_per_channel_matmul(hybrid=False), "Quantize it per tensor."),
    "per-channel-uint8": Feature(
        _layer(
            "its uint8 weights have a scale for each channel",
            lambda it: it.per_channel and it.weights.type == "uint8",
        ),
        "Quantize to int8.",
    ),
    "sparse": Feature(
        _operand("is sparse", lambda t: t.encoding == "sparse"), "Export it with dense weights."
    ),
    "stray-axis": Feature(
        _operand("names a quantized axis that it does not have", _stray_axis),
        _OWN + "export with a current converter.",
    ),
    "weight-minus-128": Feature(_integer(_minus_128), _OWN + "clip the weights to -127."),
    "weight-zero-point": Feature(_weight_zero_point, _OWN + "quantize the weights symmetrically."),
}
