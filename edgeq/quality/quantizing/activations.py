"""Looks inside a running model, by loading a copy whose outputs are its inner tensors."""

from collections.abc import Sequence
from dataclasses import replace

from edgeq.api import load
from edgeq.model.graph import Array, Graph, Operator, Tensor
from edgeq.model.writer import write_model
from edgeq.samples.samples import Samples
from edgeq.tasks.usage import Usage


def unpacks_weights(op: Operator) -> bool:
    return op.code == "DEQUANTIZE" and all(t and t.data is not None for t in op.inputs)


def activations(graph: Graph) -> list[Tensor]:
    """The inputs, then the real-valued tensors that operators make, in the order of a run."""
    made = [t for op in graph.main.operators if not unpacks_weights(op) for t in op.outputs]
    return [t for t in (*graph.main.inputs, *made) if t.type == "float32" or t.quantization]


class Tap:
    def __init__(self, graph: Graph, tensors: Sequence[Tensor], usage: Usage) -> None:
        self._tensors, self._inputs = tensors, graph.main.inputs
        self._inner = [tensor for tensor in tensors if tensor not in self._inputs]
        self._usage = usage
        # The check is not told the normalisation: a model whose input range contradicts it is
        # just what one wants to look into.
        opened = replace(graph.with_outputs(self._inner or graph.main.outputs), metadata={})
        self._runner = load(write_model(opened))

    def read(self, samples: Samples, index: int) -> list[Array]:
        """The tensors' stored values on one sample."""
        inputs, _ = samples.encoded(index, self._usage.task, self._usage.normalisation)
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(zip(self._inner, self._runner.run(*inputs), strict=False))
        return [values[tensor] for tensor in self._tensors]
