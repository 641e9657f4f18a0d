"""Seeded changes to an integer model: ways to damage it, and ways that leave it as good."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgeq.model.graph import Array, Operator
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model


class Layer:
    """Weights as [channel, tap] around their zero point, and biases as real values."""

    def __init__(self, op: Operator) -> None:
        self.op, (x, self._weights, self._bias) = op, op.inputs[:3]
        q, self._axis = self._weights.quantization, 3 * (op.code == "DEPTHWISE_CONV_2D")
        rows = np.moveaxis(self._weights.data, self._axis, 0)
        self.weights = rows.reshape(len(rows), -1) - float(q.zero_point)
        self.scales = q.scales.copy()
        self._input_scale = x.quantization.scale
        self.bias = self._bias.data * (self._input_scale * self.scales.astype(float))

    def reorder(self, order: Array) -> None:
        self.weights, self.bias = self.weights[order], self.bias[order]
        self.scales = self.scales[order] if len(self.scales) > 1 else self.scales

    def tensors(self) -> list:
        w, limits = self._weights, np.iinfo(self._weights.data.dtype)
        stored = np.rint(self.weights + w.quantization.zero_point)
        stored = stored.clip(min(w.data.min(), limits.min + 1), limits.max).astype(w.data.dtype)
        stored = np.moveaxis(
            stored.reshape(np.moveaxis(w.data, self._axis, 0).shape), 0, self._axis
        )
        units = self._input_scale * self.scales.astype(float)
        bias = np.rint(self.bias / units).clip(-(2**30), 2**30).astype(np.int32)
        q = replace(w.quantization, scales=self.scales)
        of_bias = replace(q, scales=units.astype(np.float32), zero_points=0 * q.zero_points, axis=0)
        return [
            replace(w, data=stored, quantization=q),
            replace(self._bias, data=bias, quantization=of_bias),
        ]


class Patient:
    def __init__(self, model: bytes, classes: int, seed: int) -> None:
        self.graph, self.chance = read_model(model), np.random.default_rng(seed)
        operators = self.graph.main.operators
        weighted = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        self.layers = [
            Layer(op)
            for op in operators
            if op.code in weighted
            and len(op.inputs) > 2
            and op.inputs[2]
            and op.inputs[1].size > 16
        ]
        feeding = {tensor for layer in self.layers for tensor in layer.op.inputs}
        for op in reversed(operators):
            feeding.update(op.inputs if feeding.intersection(op.outputs) else ())
        self.heads = [layer for layer in self.layers if layer.op.outputs[0] not in feeding]
        # A head may score a background too, and do all that for each of several anchors.
        sizes = [
            n for n in (classes, classes + 1) if n and any(len(h.bias) % n == 0 for h in self.heads)
        ]
        self.classes = sizes[0] if sizes else min(len(head.bias) for head in self.heads)
        self.scorers = [head for head in self.heads if len(head.bias) % self.classes == 0]

    def pick(self, choices: list):
        return choices[self.chance.integers(len(choices))]

    def between(self, low: float, high: float) -> float:
        return float(np.exp(self.chance.uniform(np.log(low), np.log(high))))

    def model(self) -> bytes:
        main = self.graph.main
        changed = {tensor.index: tensor for layer in self.layers for tensor in layer.tensors()}
        main = replace(main, tensors=tuple(changed.get(t.index, t) for t in main.tensors))
        return write_model(replace(self.graph, subgraphs=(main, *self.graph.subgraphs[1:])))


def noisy_weights(p: Patient) -> None:
    strength = p.between(0.05, 0.6)
    for layer in p.layers:
        if p.chance.random() < 0.5:
            layer.weights += p.chance.normal(0, strength * layer.weights.std(), layer.weights.shape)


def dead_channels(p: Patient) -> None:
    layer = p.pick(p.layers)
    layer.weights[p.chance.random(len(layer.weights)) < p.between(0.1, 0.9)] = 0


def wrong_scale(p: Patient) -> None:
    layer, factor = p.pick(p.layers), p.between(1.2, 4) ** p.pick([-1, 1])
    layer.scales *= np.float32(factor)
    layer.bias *= factor


def coarse_weights(p: Patient) -> None:
    step = p.between(6, 40)
    for layer in p.layers:
        layer.weights = np.rint(layer.weights / step) * step


def lost_classes(p: Patient) -> None:
    lost = p.chance.integers(p.classes, size=p.pick([1, 1, 2, 3]))
    for head in p.scorers:
        head.bias[np.isin(np.arange(len(head.bias)) % p.classes, lost)] -= 30


def swapped_classes(p: Patient) -> None:
    order = np.arange(p.classes)
    some = p.chance.permutation(p.classes)[: p.pick([2, 2, 6])]
    order[some] = np.roll(some, 1)
    for head in p.scorers:
        head.reorder(np.add.outer(np.arange(0, len(head.bias), p.classes), order).ravel())


def shifted_scores(p: Patient) -> None:
    """Of every class, or of one."""
    shift, one = p.between(0.3, 6) * p.pick([-1, 1]), p.chance.integers(p.classes)
    which = p.pick([slice(None), slice(one, None, p.classes)])
    for head in p.scorers:
        head.bias[which] += shift


def skewed_heads(p: Patient) -> None:
    """Boxes and points, where the model has them."""
    strength = p.between(0.3, 5)
    for head in [head for head in p.heads if head not in p.scorers] or p.heads:
        head.bias += p.chance.normal(0, strength, len(head.bias))


def exported_again(p: Patient) -> None:
    """A few weights in the later layers round the other way."""
    share = p.between(0.001, 0.01)
    for layer in p.layers[int(len(p.layers) * p.chance.uniform(0.3, 0.9)) :]:
        moved = p.chance.random(layer.weights.shape) < share
        layer.weights += moved * p.chance.choice([-1, 1], layer.weights.shape)


def rescaled_weights(p: Patient) -> None:
    """The last layers' scales change in their fourth digit, as with another converter."""
    for layer in p.layers[len(p.layers) // 2 :]:
        layer.scales *= np.float32(1 + p.chance.normal(0, 5e-4))


Change = Callable[[Patient], None]
DAMAGE: list[Change] = [
    *(noisy_weights, dead_channels, wrong_scale, coarse_weights),
    *(lost_classes, swapped_classes, shifted_scores, skewed_heads),
]
HARMLESS: list[Change] = [exported_again, exported_again, rescaled_weights]


def changed(model: bytes, classes: int, change: Change, seed: int) -> bytes:
    patient = Patient(model, classes, seed)
    change(patient)
    return patient.model()
