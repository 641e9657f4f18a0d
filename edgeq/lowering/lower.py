"""Turns a graph into a Program, or says why edgeq's own kernels cannot run it.

Shapes are worked out from the inputs' alone, and those in the file are ignored. Generated code
checks no bounds, so every size and index that it relies on is proven here.
"""

from collections.abc import Sequence

import numpy as np

from edgeq.errors import Finding, ModelRejected
from edgeq.lowering.program import Program, Step, Value, Variable
from edgeq.lowering.rules import (
    activations,
    arithmetic,
    detection,
    joins,
    layers,
    logic,
    matmul,
    normalising,
    reductions,
    resize,
    shapes,
)
from edgeq.lowering.site import MAX_RANK, MAX_VALUES, NUMBERS, Rule, Site
from edgeq.model.graph import DTYPES, Array, Graph, Shape, Subgraph, Tensor

_RULES: dict[str, Rule] = {
    **activations.RULES,
    **arithmetic.RULES,
    **detection.RULES,
    **joins.RULES,
    **layers.RULES,
    **logic.RULES,
    **matmul.RULES,
    **normalising.RULES,
    **reductions.RULES,
    **resize.RULES,
    **shapes.RULES,
}
_CUSTOM = frozenset(detection.RULES)
OPERATORS = frozenset({*_RULES, "ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"})

_VariableName = tuple[str, str]


def lower(graph: Graph, input_shapes: Sequence[Shape] | None = None) -> Program:
    main, lowering = graph.main, _Lowering(graph)
    sizes = input_shapes or [tensor.shape for tensor in main.inputs]
    inputs = tuple(map(_input, main.inputs, sizes))
    lowering.values.update(zip(main.inputs, inputs, strict=True))
    if len(lowering.values) < len(inputs):
        raise _unsupported(main.inputs[0], "a tensor is listed twice among the model's inputs")
    with np.errstate(all="ignore"):  # the rules test for the infinities that matter
        lowering.run(main)
    outputs = tuple(map(lowering.output, main.outputs))
    variables = tuple(
        Variable(before, lowering.current[name], initial)
        for name, (before, initial) in lowering.variables.items()
    )
    return Program(inputs, outputs, (), variables).with_steps(lowering.steps)


def _input(tensor: Tensor, shape: Shape) -> Value:
    if tensor.type not in NUMBERS or tensor.encoding:
        raise _unsupported(tensor, f"this input is {tensor.type}")
    value = Value(shape, DTYPES[tensor.type])
    if not 0 < value.size <= MAX_VALUES or len(shape) > MAX_RANK:
        raise _unsupported(tensor, f"this input has shape {list(shape)}")
    return value


def _unsupported(tensor: Tensor, message: str) -> ModelRejected:
    fix = "edgeq's own kernels cannot take that; use the tflite backend."
    return ModelRejected([Finding("error", "unsupported-type", tensor.place, message, fix)])


class _Lowering:
    """Walks the operators. A variable is just a name for whichever value it was last given."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values: dict[Tensor, Value] = {}
        self.steps: list[Step] = []
        self.handles: dict[Tensor, _VariableName] = {}
        self.current: dict[_VariableName, Value] = {}
        self.variables: dict[_VariableName, tuple[Value, Array]] = {}

    def run(self, subgraph: Subgraph) -> None:
        for operator in subgraph.operators:
            site = Site(operator, self.values, self.steps)
            if operator.code not in OPERATORS or operator.custom != (operator.code in _CUSTOM):
                site.unsupported("edgeq has no kernel of its own for this operator")
            results = self._apply(site, subgraph)
            if results is not None:
                self._bind(site, [results] if isinstance(results, Value) else results)

    def output(self, tensor: Tensor) -> Value:
        if tensor in self.values:
            return self.values[tensor]
        if tensor.data is None or tensor.type not in NUMBERS:
            raise _unsupported(tensor, f"this {tensor.type} output is not computed by any operator")
        return Value.constant(tensor.data)

    def _apply(self, site: Site, subgraph: Subgraph) -> Value | Sequence[Value] | None:
        match site.operator.code:
            case "CALL_ONCE":
                self._initialise(site, subgraph)
            case "VAR_HANDLE":
                self.handles[site.result] = (site.options["container"], site.options["shared_name"])
            case "ASSIGN_VARIABLE":
                name, value = self._variable(site), site.input(1, NUMBERS)
                old = self.current.get(name, value)
                if (old.shape, old.dtype) != (value.shape, value.dtype):
                    site.unsupported("it changes the shape or type of a variable")
                self.current[name] = value
            case "READ_VARIABLE":
                site.require(self._variable(site) in self.current, "its variable has no value yet")
                return self.current[self._variable(site)]
            case code:
                return _RULES[code](site)
        return None

    def _variable(self, site: Site) -> _VariableName:
        name = self.handles.get(site.tensor(0))
        return name or site.invalid("input 0 is not a variable's handle")

    def _initialise(self, site: Site, caller: Subgraph) -> None:
        index = site.options["init_subgraph_index"]
        site.require(0 < index < len(self.graph.subgraphs), f"there is no subgraph {index} to call")
        if caller is not self.graph.main or self.current:
            site.unsupported("it is not the first operator to touch the model's variables")
        self.run(self.graph.subgraphs[index])
        for name, value in self.current.items():
            if value.data is None:
                site.unsupported("it gives a variable a value that is not constant")
            self.current[name] = Value(value.shape, value.dtype)
            self.variables[name] = (self.current[name], value.data)

    def _bind(self, site: Site, results: Sequence[Value]) -> None:
        tensors = site.operator.outputs
        site.require(
            len(tensors) == len(results), f"it has {len(tensors)} outputs, not {len(results)}"
        )
        for tensor, value in zip(tensors, results, strict=True):
            site.dtype(tensor, [value.dtype.name])
            self.values[tensor] = value
