"""Tiny models whose answers are known, one for each feature that a backend may lack.

Each is one layer. Its answer is the layer's meaning worked out in float64, so it depends on no
backend; a right backend comes within rounding of it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgeq.model.builder import GraphBuilder
from edgeq.model.graph import Array, Tensor
from edgeq.model.spec import TensorSpec, dequantize

_CHANNELS = 16
_INPUT_SCALE, _WEIGHT_SCALE = 0.02, 0.005


@dataclass(frozen=True)
class Recipe:
    kind: str = "conv"  # or "depthwise", "dense", "matmul", "lookup"
    activations: str = "int8"
    weights: str = "int8"
    per_channel: bool = True
    weight_zero_point: int = 0
    version: int = 3
    bias: int | None = 2000  # its largest magnitude
    bias_axis: int = 0
    multiplier: float | None = None  # by default, the output's range is what the answer needs
    extremes: bool = False  # half of the weights and inputs are -128


RECIPES = {
    "int8": Recipe(),
    "uint8": Recipe(activations="uint8", weights="uint8", per_channel=False, weight_zero_point=120),
    "int4": Recipe(weights="int4", version=7),
    "int16": Recipe(activations="int16", version=4),
    "float32": Recipe(activations="float32", weights="float32", version=1),
    "accumulator-overflow": Recipe(bias=2**31 - 1),
    "hybrid": Recipe(activations="float32", per_channel=False, version=2),
    "hybrid-int4-conv": Recipe(activations="float32", weights="int4"),
    "hybrid-per-channel-dense": Recipe("dense", activations="float32"),
    "hybrid-per-channel-matmul": Recipe("matmul", activations="float32", bias=None, version=4),
    "int16-int4": Recipe(activations="int16", weights="int4"),
    "int16-int4-depthwise": Recipe("depthwise", activations="int16", weights="int4"),
    "int8-uint8": Recipe("dense", weights="uint8", per_channel=False, weight_zero_point=128),
    "uint8-int8": Recipe(activations="uint8", per_channel=False),
    "large-multiplier": Recipe(multiplier=400),
    "no-bias": Recipe(bias=None),
    "per-channel-dense": Recipe("dense", version=4),
    "per-channel-lookup": Recipe("lookup"),
    "per-channel-matmul": Recipe("matmul", bias=None, version=2),
    "per-channel-uint8": Recipe(activations="uint8", weights="uint8", weight_zero_point=128),
    "stray-axis": Recipe(bias_axis=3),
    "weight-minus-128": Recipe(extremes=True),
    "weight-zero-point": Recipe(per_channel=False, weight_zero_point=-9),
}


@dataclass(frozen=True, eq=False)
class Question:
    sample: Array
    output: Tensor
    answer: Array  # real values

    def is_answered_by(self, result: Array) -> bool:
        spec = TensorSpec.of(self.output)
        wanted = self.answer.clip(*spec.real_range) if spec.real_range else self.answer
        tolerance = 1.5 * spec.scale if spec.scale else 0.03 * abs(wanted).max()
        return result.shape == spec.shape and bool(
            abs(dequantize(result, spec) - wanted).max() <= tolerance
        )


def add_question(builder: GraphBuilder, recipe: Recipe) -> Question:
    """Add an input and a layer to the model."""
    random = np.random.RandomState(0)
    if recipe.kind == "lookup":
        return _lookup(builder, recipe, random)
    conv, depthwise = recipe.kind in ("conv", "depthwise"), recipe.kind == "depthwise"
    x, sample = _input(builder, recipe, (1, 6, 6, _CHANNELS) if conv else (1, 64), random)
    taps = (3, 3, 1 if depthwise else _CHANNELS) if conv else (64,)
    w, real_weights = _weights(builder, recipe, taps, random)
    bias, real_bias = _bias(builder, recipe, x, w)
    real = dequantize(sample, TensorSpec.of(x)).astype(float)
    if conv:
        windows = sliding_window_view(real[0], (3, 3, _CHANNELS))
        sums = "hwnyxo,oyxc->nhwo" if depthwise else "hwnyxc,oyxc->nhwo"
        answer = np.einsum(sums, windows, real_weights) + real_bias
    else:
        answer = real @ real_weights.T + real_bias
    scale = None
    if recipe.multiplier:
        scale = _INPUT_SCALE * _WEIGHT_SCALE / recipe.multiplier
    elif x.quantization:
        scale = abs(answer).max() / (30000 if x.type == "int16" else 120)
    output: dict[str, Any] = {
        "scale": scale,
        "zero_point": 128 * (x.type == "uint8"),
        "version": recipe.version,
    }
    if conv:
        y = builder.conv(x, w, bias, depthwise=depthwise, padding="VALID", **output)
    elif recipe.kind == "dense":
        y = builder.dense(x, w, bias, **output)
    else:
        y = builder.op("BATCH_MATMUL", [x, w], answer.shape, adj_y=True, **output)
    return Question(sample, y, answer)


def _lookup(builder: GraphBuilder, recipe: Recipe, random: np.random.RandomState) -> Question:
    rows = np.array([0, 5, _CHANNELS - 1], np.int32)
    x = builder.input(rows.shape, "int32")
    table, real = _weights(builder, recipe, (64,), random)
    y = builder.op("EMBEDDING_LOOKUP", [x, table], real[rows].shape, "float32")
    return Question(rows, y, real[rows])


def _input(
    builder: GraphBuilder, recipe: Recipe, shape: tuple[int, ...], random: np.random.RandomState
) -> tuple[Tensor, Array]:
    kind = recipe.activations
    values = _draw(shape, -128, 127, recipe.extremes, random)
    if kind == "float32":
        return builder.input(shape, kind), (values * _INPUT_SCALE).astype(kind)
    shift = 128 * (kind == "uint8")
    zero_point = 0 if kind == "int16" else shift - 5
    return builder.input(shape, kind, _INPUT_SCALE, zero_point), (values + shift).astype(kind)


def _weights(
    builder: GraphBuilder, recipe: Recipe, taps: tuple[int, ...], random: np.random.RandomState
) -> tuple[Tensor, Array]:
    most = 7 if recipe.weights == "int4" else 110
    values = _draw((_CHANNELS, *taps), -most, most, recipe.extremes, random)
    scales = _WEIGHT_SCALE * np.linspace(1, 2, _CHANNELS if recipe.per_channel else 1)
    real = (values.T * scales).T
    if recipe.weights == "float32":
        return builder.constant(real, "float32"), real
    zero_point, axis = recipe.weight_zero_point, 3 * (recipe.kind == "depthwise")
    stored = values.swapaxes(0, axis) + zero_point
    return builder.constant(stored, recipe.weights, scales, zero_point, axis), real


def _bias(
    builder: GraphBuilder, recipe: Recipe, x: Tensor, w: Tensor
) -> tuple[Tensor | None, Array]:
    if recipe.bias is None:
        return None, np.zeros(_CHANNELS)
    values = np.linspace(-recipe.bias, recipe.bias, _CHANNELS).round()
    if not (x.quantization and w.quantization):
        real = values * _INPUT_SCALE * _WEIGHT_SCALE
        return builder.constant(real, "float32"), real
    scales = x.quantization.scales * w.quantization.scales
    kind = "int64" if x.type == "int16" else "int32"
    return builder.constant(values, kind, scales, axis=recipe.bias_axis), values * scales


def _draw(
    shape: tuple[int, ...], low: int, high: int, extremes: bool, random: np.random.RandomState
) -> Array:
    values = random.randint(low, high + 1, shape)
    return np.where(random.random(shape) < 0.5, -128, values) if extremes else values
