"""Compares a quantized model with a reference, layer by layer, on the same samples.

Error flows downstream, so the layer with the poorest signal is rarely the culprit. Two figures
point at causes instead. A layer *clips* when the reference's values lie so far outside its range
that clipping does more harm than rounding. And a layer *adds noise* by as much as its ratio of
noise to signal exceeds that of its inputs.
"""

import math

import numpy as np
from msgspec import Struct

from edgeq.errors import UsageError
from edgeq.model.graph import Array, Graph, Tensor
from edgeq.model.spec import TensorSpec, dequantize
from edgeq.quality.quantizing.activations import Tap, activations
from edgeq.quality.quantizing.layers import Maker, makers, pair_layers
from edgeq.samples.samples import Progress, Samples, counted
from edgeq.tasks.usage import Usage

WORST = 3

# Rounding costs a value 1/12 of a step squared. Ranges that are chosen well clip a few outliers
# at a cost of that order, so only a clear excess counts.
_CLIPPING_OVER_ROUNDING = 10
_FEWEST_STEPS = 16
# Pools take their input's range and a softmax has a fixed one, however little of it they need.
_CALIBRATED = ("INPUT", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_FLOAT_NOISE = 1e-12  # as a share of the signal: all that float32 can tell apart


class ComparedLayer(Struct, frozen=True):
    place: str
    operator: str  # "INPUT" for an input
    number: int | None  # the operator's
    error_steps: float | None  # root mean square; None where the layer is not quantized
    largest_error_steps: float | None
    snr_db: float | None  # None where there is no error, or no signal
    added_noise: float  # as a share of the signal's power
    clipped: float  # the share of the reference's values that are over a step out of range
    clips: bool
    too_wide: bool  # all of the reference's values fall on a few of its steps
    range: tuple[float, float] | None  # what the layer can hold
    needed: tuple[float, float]  # what the reference reached


class Comparison(Struct, frozen=True):
    samples: int
    layers: list[ComparedLayer]
    first_clipping: str | None
    worst: list[str]  # the places that add the most noise, worst first
    unmatched: list[str]  # layers with no counterpart in the reference


def is_float(graph: Graph) -> bool:
    return not any(tensor.quantization for tensor in activations(graph))


def compare(
    reference: Graph,
    quantized: Graph,
    samples: Samples,
    usages: tuple[Usage, Usage],
    most: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    pairs = pair_layers(reference, quantized)
    made = makers(quantized)
    if all(made[tensor].number is None for tensor in pairs):
        raise UsageError(
            "The models have no layer in common. Give two forms of one network; "
            "`edgeq test --baseline` compares different ones."
        )
    theirs = Tap(reference, list(pairs.values()), usages[0])
    ours = Tap(quantized, list(pairs), usages[1])
    tallies = {tensor: _Tally(known, tensor) for tensor, known in pairs.items()}
    indices = samples.spread(most)
    for index in counted(indices, progress):
        # Kept until the next sample's exist, or malloc returns their pages and faults them in anew.
        sides = theirs.read(samples, index), ours.read(samples, index)
        for tally, *values in zip(tallies.values(), *sides, strict=True):
            tally.add(*values)
    layers = _layers(quantized, tallies)
    noisy = sorted((x for x in layers if x.added_noise > 0), key=lambda x: -x.added_noise)
    return Comparison(
        len(indices),
        layers,
        first_clipping=next((layer.place for layer in layers if layer.clips), None),
        worst=[layer.place for layer in noisy[:WORST]],
        unmatched=[maker.place for tensor, maker in made.items() if tensor not in pairs],
    )


class _Tally:
    """Running sums for one pair of tensors."""

    def __init__(self, known: Tensor, tensor: Tensor) -> None:
        self._known, self._spec = TensorSpec.of(known), TensorSpec.of(tensor)
        self._count = self._nonzero = self._clipped = 0
        self._signal = self._noise = self._clipping = self._largest = 0.0
        self._low, self._high = math.inf, -math.inf

    @property
    def noise_ratio(self) -> float:
        ratio = self._noise / self._signal if self._signal else 0.0
        return ratio if ratio > _FLOAT_NOISE else 0.0

    def add(self, known: Array, ours: Array) -> None:
        true = dequantize(known, self._known).ravel()
        error = dequantize(ours, self._spec).ravel() - true
        low, high = float(true.min()), float(true.max())
        self._count += true.size
        self._nonzero += int(np.count_nonzero(true != 0))
        self._signal += _power(true)
        self._noise += _power(error)
        self._largest = max(self._largest, float(error.max()), -float(error.min()))
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._spec.scale and self._spec.real_range:
            bottom, top = np.add(self._spec.real_range, (-self._spec.scale, self._spec.scale))
            if low < bottom or high > top:
                outside = true[(true < bottom) | (true > top)]
                self._clipped += outside.size
                self._clipping += _power(outside - outside.clip(bottom, top))

    def layer(self, maker: Maker, added_noise: float) -> ComparedLayer:
        step, span = self._spec.scale, self._high - self._low
        rounding = self._nonzero * (step or 0) ** 2 / 12
        return ComparedLayer(
            maker.place,
            maker.code,
            maker.number,
            error_steps=math.sqrt(self._noise / self._count) / step if step else None,
            largest_error_steps=self._largest / step if step else None,
            snr_db=-10 * math.log10(self.noise_ratio) if 0 < self.noise_ratio < math.inf else None,
            added_noise=added_noise,
            clipped=self._clipped / self._count,
            clips=self._clipping > _CLIPPING_OVER_ROUNDING * rounding,
            too_wide=maker.code in _CALIBRATED and 0 < span < _FEWEST_STEPS * (step or 0),
            range=self._spec.real_range,
            needed=(self._low, self._high),
        )


def _layers(graph: Graph, tallies: dict[Tensor, _Tally]) -> list[ComparedLayer]:
    ratios = {tensor: tally.noise_ratio for tensor, tally in tallies.items()}
    added = dict(ratios)
    for op in graph.main.operators:
        sources = [tensor for tensor in op.inputs if tensor in ratios and tensor]
        inherited = max((ratios[tensor] for tensor in sources), default=0.0)
        for tensor in op.outputs:
            ratios.setdefault(tensor, inherited)
            # A pool or reshape keeps its input's range, and only passes that error on.
            ranges = {TensorSpec.of(t).real_range for t in (*sources, tensor)}
            passes_on = bool(sources and tensor.quantization) and len(ranges) == 1
            passes_on &= not any(t and t.is_constant and t.quantization for t in op.inputs)
            added[tensor] = 0.0 if passes_on else max(ratios[tensor] - inherited, 0.0)
    made = makers(graph)
    return [tally.layer(made[tensor], added[tensor]) for tensor, tally in tallies.items()]


def _power(values: Array) -> float:
    return float(np.einsum("i,i", values, values))
