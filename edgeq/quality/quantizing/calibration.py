"""Runs a float model on raw samples and gathers statistics on each of its activations."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from edgeq.errors import UsageError
from edgeq.model.graph import Graph, Tensor
from edgeq.model.reader import read_model
from edgeq.quality.quantizing.activations import Tap, activations
from edgeq.quality.quantizing.statistics import (
    VERSION,
    Observer,
    Statistics,
    merge,
    read_statistics,
)
from edgeq.samples.samples import Progress, Samples, counted
from edgeq.tasks.usage import Given, usage_of_graph


def float_activations(graph: Graph) -> list[Tensor]:
    """The tensors that need a range. Raises UsageError unless the model is a float one."""
    if quantized := next((tensor for tensor in graph.tensors if tensor.quantization), None):
        raise UsageError(
            f"The model is already quantized: {quantized.place} is {quantized.type}. "
            "Give the float model that it was made from."
        )
    if len(graph.subgraphs) > 1:
        raise UsageError(
            f"The model has {len(graph.subgraphs)} subgraphs (loops, branches or variables), and "
            "edgeq calibrates only the first. Quantize it with the converter that made it."
        )
    return [tensor for tensor in activations(graph) if tensor.type == "float32"]


def calibrate(
    data: bytes,
    samples: Samples,
    given: Given,
    most: int | None = None,
    progress: Progress | None = None,
) -> Statistics:
    """Statistics from up to `most` of the samples."""
    graph = read_model(data)
    tensors = float_activations(graph)
    tap = Tap(graph, tensors, usage_of_graph(data, graph, given))
    observers = {tensor.index: Observer(tensor.name) for tensor in tensors}
    indices = samples.spread(most)
    for index in counted(indices, progress):
        for observer, values in zip(observers.values(), tap.read(samples, index), strict=True):
            observer.observe(values)
    results = {index: observer.result() for index, observer in observers.items()}
    return Statistics(VERSION, hashlib.sha256(data).hexdigest(), len(indices), results)


def merge_files(paths: Sequence[Path], data: bytes) -> Statistics:
    """The saved statistics together. All must come from this very model."""
    digest = hashlib.sha256(data).hexdigest()
    wanted = {tensor.index for tensor in float_activations(read_model(data))}

    def read(path: Path) -> Statistics:
        statistics = read_statistics(path)
        if statistics.model_sha256 != digest or statistics.activations.keys() != wanted:
            raise UsageError(
                f"{path} was gathered with another model (SHA-256 {statistics.model_sha256[:12]!r}"
                f", where this one is {digest[:12]!r}). Gather it again with this float model."
            )
        return statistics

    total = read(paths[0])
    for path in paths[1:]:
        total = merge([total, read(path)])
    return total
