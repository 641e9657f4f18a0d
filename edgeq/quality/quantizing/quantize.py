"""Rewrites a float model as a full-int8 one, with ranges that edgeq has chosen.

ai-edge-quantizer does the rewriting: weights per channel, activations per tensor, int8 at both
ends. It finds tensors by name, so names are made unique before it sees the model.
"""

import io
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from contextlib import redirect_stderr
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from edgeq.errors import EdgeqError, Finding, UsageError
from edgeq.model.graph import Graph, Operator, Signature, Tensor
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from edgeq.preflight.layers import WEIGHTED
from edgeq.preflight.report import condensed
from edgeq.quality.quantizing.activations import unpacks_weights
from edgeq.quality.quantizing.calibration import float_activations
from edgeq.quality.quantizing.ranges import DEFAULT_PERCENTILE, Method, choose_range
from edgeq.quality.quantizing.statistics import Statistics

_FLAT = 7.0  # a sigmoid is within a quarter of a step of its ends from here


def require_quantizer() -> None:
    if not find_spec("ai_edge_quantizer"):
        raise UsageError("quantizing needs an extra. In the checkout: pip install '.[quantize]'")


def quantize(
    data: bytes,
    statistics: Statistics,
    method: Method = "min-max",
    percentile: float = DEFAULT_PERCENTILE,
) -> bytes:
    require_quantizer()
    from ai_edge_quantizer import quantizer, recipe

    graph = _with_signature(_prepared(read_model(data)))
    ranges, useful = {}, _useful_ranges(graph)
    for tensor in float_activations(graph):
        activation = statistics.activations[tensor.index]
        low, high = choose_range(activation, statistics.samples, method, percentile)
        least, most = useful.get(tensor, (low, high))
        low, high = max(low, least), min(high, most)
        ranges[tensor.name] = {"min": np.float32(low), "max": np.float32(high)}
    try:
        # It warns about its own use of LiteRT, and draws a progress bar even when told not to.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            rewriter = quantizer.Quantizer(write_model(graph), recipe.static_wi8_ai8())
            for op in _sorting(graph):
                name = re.escape(op.outputs[0].name)
                rewriter.update_quantization_recipe(f"^{name};?$", "*", algorithm_key="no_quantize")
            result = rewriter.quantize(
                ranges, enable_progress_bar=False, enable_progress_report=False
            )
    except (ValueError, RuntimeError, KeyError, NotImplementedError) as error:
        raise EdgeqError(f"ai-edge-quantizer cannot rewrite this model: {error}") from error
    # Writing it once more brings weights that were put after the FlatBuffer back inside it.
    return _with_files_of(data, write_model(read_model(bytes(result.quantized_model))))


def as_float(data: bytes) -> bytes:
    """A hybrid model, whose weights alone are 8-bit, with those as floats. Any other as it is."""
    graph = read_model(data)
    main, quantized = graph.main, [tensor for tensor in graph.tensors if tensor.quantization]
    if not quantized or len(graph.subgraphs) > 1 or any(t.data is None for t in quantized):
        return data
    floats = {tensor.index: _real_weights(tensor) for tensor in quantized}
    tensors = tuple(floats.get(tensor.index, tensor) for tensor in main.tensors)
    unpacked = read_model(write_model(replace(graph, subgraphs=(replace(main, tensors=tensors),))))
    return _with_files_of(data, write_model(_prepared(unpacked)))


def _real_weights(tensor: Tensor) -> Tensor:
    q = tensor.quantization
    assert q and tensor.data is not None
    shape = [-1 if q.per_axis and axis == q.axis else 1 for axis in range(len(tensor.shape))]
    real = (tensor.data - q.zero_points.reshape(shape)) * q.scales.reshape(shape)
    return replace(tensor, type="float32", quantization=None, data=real.astype(np.float32))


def left_in_float(graph: Graph) -> list[Finding]:
    """Operators for which the quantizer has no int8 form."""
    message = "it has no int8 form, and stays in float"
    fix = "An Edge TPU or a microcontroller needs a model without it."
    findings = (
        Finding("warning", "left-in-float", op.place, message, fix)
        for op in graph.operators
        if op.code not in ("QUANTIZE", "DEQUANTIZE")
        and any(tensor and tensor.type == "float32" for tensor in (*op.inputs, *op.outputs))
    )
    return list(condensed(findings))


def _useful_ranges(graph: Graph) -> dict[Tensor, tuple[float, float]]:
    """A sigmoid is flat far from zero, and x * sigmoid(x) far below it. Steps there are wasted."""
    readers = defaultdict(list)
    for op in graph.operators:
        for tensor in op.inputs:
            readers[tensor].append(op)
    useful = {}
    for op in graph.operators:
        if op.code != "LOGISTIC" or not (x := op.inputs[0]) or x in graph.main.outputs:
            continue
        others = [reader for reader in readers[x] if reader is not op]
        if all(other.code == "MUL" and op.outputs[0] in other.inputs for other in others):
            useful[x] = -_FLAT, np.inf if others else _FLAT
    return useful


def _sorting(graph: Graph) -> list[Operator]:
    """What follows a TOPK_V2, as in YOLO26. Its classes and scores cannot share steps."""
    after: list[Operator] = []
    made: set[Tensor | None] = set()
    for op in graph.operators:
        if op.code == "TOPK_V2" or made.intersection(op.inputs):
            after.append(op)
            made.update(op.outputs)
    return after if not WEIGHTED.intersection(op.code for op in after) else []


def _prepared(graph: Graph) -> Graph:
    """With unique names, and packed weights as plain float32 constants."""
    main = graph.main
    uses = Counter(tensor.name for tensor in main.tensors)
    tensors = [
        t if uses[t.name] == 1 else replace(t, name=f"{t.name}#{t.index}") for t in main.tensors
    ]
    for op in filter(unpacks_weights, main.operators):
        packed, unpacked = op.inputs[0], op.outputs[0]
        assert packed and packed.data is not None
        values = packed.data.astype(np.float32)
        tensors[unpacked.index] = replace(tensors[unpacked.index], data=values)
        tensors[packed.index] = replace(tensors[packed.index], data=None)
    operators = tuple(op for op in main.operators if not unpacks_weights(op))
    rebuilt = replace(main, tensors=tuple(tensors), operators=operators)
    # Operators still point at the old tensors; the file refers to them by index alone.
    return read_model(write_model(replace(graph, subgraphs=(rebuilt,))))


def _with_signature(graph: Graph) -> Graph:
    if graph.signatures:
        return graph
    inputs, outputs = (
        {tensor.name: tensor.index for tensor in ends}
        for ends in (graph.main.inputs, graph.main.outputs)
    )
    return replace(graph, signatures=(Signature("serving_default", 0, inputs, outputs),))


def _with_files_of(source: bytes, model: bytes) -> bytes:
    """Carry over the label files that metadata keeps in a zip archive after the model."""
    if not zipfile.is_zipfile(io.BytesIO(source)):
        return model
    result = io.BytesIO(model)
    with zipfile.ZipFile(io.BytesIO(source)) as old, zipfile.ZipFile(result, "a") as new:
        for member in old.infolist():
            new.writestr(member, old.read(member))
    return result.getvalue()
