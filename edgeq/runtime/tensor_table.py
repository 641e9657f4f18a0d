"""Gives a Runner the vendor interpreter's manners: tensors that are set and read by index."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeq.model.graph import Array, Graph, Shape, Tensor
from edgeq.runtime.numpy_backend import NumpyRunner
from edgeq.runtime.runner import Runner, TensorSpec, WrongInput, checked_inputs


class TensorTable:
    def __init__(self, graph: Graph, runner: Runner) -> None:
        self._graph, self._runner = graph, runner
        self._specs = {t.index: s for t, s in zip(graph.main.inputs, runner.inputs, strict=True)}
        self._inputs = {index: np.zeros(s.shape, s.dtype) for index, s in self._specs.items()}
        self._output_indices = [tensor.index for tensor in graph.main.outputs]
        self._outputs = self._indexed([np.zeros(s.shape, s.dtype) for s in runner.outputs])
        self._resized = False

    def can_resize(self, index: int, shape: Sequence[int]) -> bool:
        return self._spec(index).accepts(tuple(shape))

    def resize_tensor_input(self, index: int, shape: Sequence[int], strict: bool) -> None:
        spec, sizes = self._spec(index), tuple(map(int, shape))
        if not spec.accepts(sizes):
            raise RuntimeError(f"Input {index} is {spec}, and cannot be resized to {list(sizes)}.")
        if sizes != self._inputs[index].shape:
            self._inputs[index] = np.zeros(sizes, spec.dtype)
            self._resized = True

    def allocate_tensors(self) -> None:
        if self._resized:  # the outputs' new shapes show by running
            self.invoke()
            self._runner.reset()
            self._resized = False

    def set_tensor(self, index: int, value: Any) -> None:
        spec, array = self._spec(index), np.asarray(value)
        target = self._inputs[index]
        if array.shape != target.shape or array.dtype != target.dtype:
            checked_inputs([replace(spec, shape=target.shape, signature=None)], [array])
        target[...] = array

    def invoke(self) -> None:
        self._outputs = self._indexed(self._runner.run(*self._inputs.values()))

    def tensor(self, index: int) -> Callable[[], Array]:
        return lambda: self._values(index)

    def get_tensor(self, index: int, subgraph: int) -> Array:
        if subgraph:
            raise ValueError("Only the tensors of subgraph 0 can be read.")
        return self._values(index).copy()

    def reset_all_variables(self) -> None:
        self._runner.reset()

    def get_input_details(self) -> list[dict[str, Any]]:
        return list(map(self._details, self._graph.main.inputs))

    def get_output_details(self) -> list[dict[str, Any]]:
        return list(map(self._details, self._graph.main.outputs))

    def get_tensor_details(self) -> list[dict[str, Any]]:
        return list(map(self._details, self._graph.main.tensors))

    def _indexed(self, outputs: list[Array]) -> dict[int, Array]:
        return dict(zip(self._output_indices, outputs, strict=True))

    def _spec(self, index: int) -> TensorSpec:
        if index not in self._specs:
            raise WrongInput(f"tensor {index} is not an input. The inputs are {list(self._specs)}.")
        return self._specs[index]

    def _values(self, index: int) -> Array:
        if (held := self._inputs.get(index, self._outputs.get(index))) is not None:
            return held
        tensors = self._graph.main.tensors
        if not 0 <= index < len(tensors):
            raise ValueError(f"There is no tensor {index}; the model has {len(tensors)}.")
        if (data := tensors[index].data) is not None:
            return data
        if any(tensor.type == "resource" for tensor in tensors):
            raise ValueError("The inner tensors of a model with variables cannot be read.")
        # Compiled code keeps no inner tensor, so work it out again, with the same arithmetic.
        inner = NumpyRunner(self._graph.with_outputs([tensors[index]]))
        return inner.run(*self._inputs.values())[0]

    def _details(self, tensor: Tensor) -> dict[str, Any]:
        held = self._inputs.get(tensor.index, self._outputs.get(tensor.index))
        shape: Shape = tensor.shape if held is None else held.shape
        q = tensor.quantization
        return {
            "name": tensor.name,
            "index": tensor.index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(tensor.signature or shape, np.int32),
            "dtype": TensorSpec.of(tensor).dtype.type,
            "quantization": (q.scale, q.zero_point) if q and not q.per_axis else (0.0, 0),
            "quantization_parameters": {
                "scales": np.array(q.scales if q else (), np.float32),
                "zero_points": np.array(q.zero_points if q else (), np.int32),
                "quantized_dimension": q.axis if q else 0,
            },
            "sparsity_parameters": {},
        }
