"""Checks what a model's ranges give away about the data that it was calibrated on."""

from collections.abc import Iterator
from dataclasses import replace

from edgeq.errors import Finding
from edgeq.model.graph import Graph, Tensor
from edgeq.model.normalisation import Normalisation
from edgeq.model.spec import TensorSpec
from edgeq.preflight.consistency import PASS_THROUGH
from edgeq.preflight.input_range import input_range
from edgeq.preflight.layers import Layer
from edgeq.preflight.report import error
from edgeq.preflight.scales import quantization_of

_EMPTY_RANGE = 4e-6  # converters widen a range of nothing to 1e-6 either side of zero
_FEW_STEPS = 16  # half of 8 bits


def check_calibration(graph: Graph) -> Iterator[Finding]:
    for tensor in filter(None, (quantized_input(graph, t) for t in graph.main.inputs)):
        low, high = TensorSpec.of(tensor).real_range or (0, 1)
        if high - low < _EMPTY_RANGE:
            message = (
                f"this input holds only {low:.2g} to {high:.2g}, so it was calibrated on zeros "
                "and any real sample is clipped"
            )
            fix = "Quantize again with real samples as the representative dataset."
            yield error("empty-calibration", tensor.place, message, fix)
    yield from _squeezed_branches(graph)
    yield from _hybrid(graph)


def _hybrid(graph: Graph) -> Iterator[Finding]:
    """Converters with no calibration data still write "int8" into the file's name."""
    layers = list(filter(None, map(Layer.of, graph.operators)))
    if any(layer.hybrid for layer in layers) and not any(layer.integer for layer in layers):
        message = (
            "only its weights are 8-bit, and it computes in floats, so neither edgeq's own kernels "
            "nor an Edge TPU can run it"
        )
        fix = "Make it full-integer with `edgeq quantize MODEL --data SAMPLES`."
        yield Finding("warning", "weights-only", "model", message, fix)


def quantized_input(graph: Graph, tensor: Tensor) -> Tensor | None:
    """Where an input's values are first quantized, if nothing but moves comes before."""
    for op in graph.main.operators:
        if tensor.type != "float32":
            break
        if tensor in op.inputs and op.outputs:
            if op.code != "QUANTIZE" and op.code not in PASS_THROUGH - {"CONCATENATION"}:
                return None
            tensor = op.outputs[0]
    return tensor if quantization_of(tensor) else None


def check_normalisation(
    graph: Graph, given: Normalisation | None, embedded: Normalisation | None
) -> Iterator[Finding]:
    declared = given or embedded
    if not declared or not graph.main.inputs:
        return
    first = graph.main.inputs[0]
    quantized = quantized_input(graph, first)
    finding = quantized and input_range(TensorSpec.of(quantized, first.shape), declared)
    if finding and given:
        yield finding
    elif finding:  # the arithmetic is sound, and `predict` sets such metadata aside
        yield replace(finding, severity="warning", place="metadata", fix="Correct the metadata.")


def _squeezed_branches(graph: Graph) -> Iterator[Finding]:
    """Joined tensors share a scale, so scores beside boxes can be left with no steps at all."""
    requantized = {
        op.outputs[0]: op.inputs[0]
        for op in graph.operators
        if op.code == "QUANTIZE" and op.inputs and op.outputs
    }
    for op in graph.operators:
        if op.code != "CONCATENATION" or not op.outputs:
            continue
        if not (joined := quantization_of(op.outputs[0])) or joined.scale <= 0:
            continue
        for part in filter(None, op.inputs):
            source = requantized.get(part) or part
            low, high = TensorSpec.of(source).real_range or (0, 0)
            steps = (high - low) / joined.scale
            if high - low > _EMPTY_RANGE and steps < _FEW_STEPS and not source.is_constant:
                message = (
                    f"{source.place} spans {low:.3g} to {high:.3g}, which is {steps:.2g} steps of "
                    f"the scale that it must share here ({joined.scale:.3g})"
                )
                fix = "Export the parts as separate outputs, or bring them to like ranges."
                yield Finding("warning", "precision-loss", op.place, message, fix)
