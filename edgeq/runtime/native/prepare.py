"""Rewrites a program until each step is what some kernel takes, or is left to NumPy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from edgeq.codegen.isa.base import Isa
from edgeq.codegen.isa.scaling import MAX_SUM
from edgeq.lowering.primitives import (
    ArgMax,
    Bilinear,
    Formula,
    Lookup,
    MatMul,
    Move,
    Pad,
    Quantize,
    Reshape,
    Softmax,
)
from edgeq.lowering.program import Primitive, Program, Step, Value
from edgeq.lowering.simplify import simplify, tabulate
from edgeq.lowering.windows import AveragePool, Conv, MaxPool, SumPool
from edgeq.model.graph import Array
from edgeq.runtime.native.fusion import fuse
from edgeq.runtime.native.kernels.elementwise import Repeating, held_table
from edgeq.runtime.native.layout import lay_out_conv, lay_out_sum, moved, padded
from edgeq.runtime.native.pruning import prune
from edgeq.runtime.native.tracing import trace_moves

_ALWAYS_NATIVE = (AveragePool, Bilinear, Lookup, MaxPool, Move, Pad, Quantize, Softmax, SumPool)


@dataclass(frozen=True)
class InNumpy:
    """Marks a primitive that has no kernel."""

    primitive: Primitive


def prepare(program: Program, isa: Isa) -> Program:
    program = prune(simplify(program), max(isa.lanes, 8))
    program = fuse(tabulate(_flip_edges(program, isa)))
    steps = [new for step in program.steps for new in _expand(isa, step)]
    return trace_moves(program.with_steps(steps))


def _has_kernel(step: Step) -> bool:
    if isinstance(step.primitive, Conv):
        weights = step.primitive.weights
        return int(abs(weights).sum(axis=(1, 2, 3), dtype=np.int64).max()) * 255 <= MAX_SUM
    if isinstance(step.primitive, MatMul):
        return step.inputs[0].shape[2] * 255 * 255 <= MAX_SUM
    if isinstance(step.primitive, ArgMax):
        return step.inputs[0].is_byte
    return isinstance(step.primitive, _ALWAYS_NATIVE)


def _flip_edges(program: Program, isa: Isa) -> Program:
    """Kernels hold every byte in one signedness, while callers and NumPy want each tensor's own.

    The difference is the top bit. Flipping it is a table like any other, and merges with others.
    """
    steps: list[Step] = []

    def twin(value: Value) -> Value:
        differs = value.is_byte and isa.offset(value.dtype)
        return Value(value.shape, value.dtype) if differs else value

    def flip(place: str, source: Value, target: Value) -> Value:
        if source is not target:
            steps.append(Step(place, Formula(_flipped), (source,), (target,)))
        return target

    def outward(place: str, value: Value) -> Value:
        if value.data is not None and twin(value) is not value:
            return Value.constant(_flipped(value.data))
        return flip(place, value, twin(value))

    inputs = tuple(map(twin, program.inputs))
    for outside, value in zip(inputs, program.inputs, strict=True):
        flip("input", outside, value)
    for step in program.steps:
        if _has_kernel(step):
            steps.append(step)
            continue
        operands = tuple(outward(step.place, value) for value in step.inputs)
        results = tuple(map(twin, step.outputs))
        steps.append(Step(step.place, InNumpy(step.primitive), operands, results))
        for outside, value in zip(results, step.outputs, strict=True):
            flip(step.place, outside, value)
    outputs = tuple(outward("output", value) for value in program.outputs)
    return replace(program, inputs=inputs, outputs=outputs).with_steps(steps)


def _flipped(x: Array) -> Array:
    return np.asarray(x.view(np.uint8) ^ np.uint8(0x80)).view(x.dtype)


def _expand(isa: Isa, step: Step) -> Iterator[Step]:
    primitive = step.primitive
    if isinstance(primitive, Conv):
        yield from lay_out_conv(isa, step)
    elif isinstance(primitive, MaxPool | AveragePool):
        yield (yield from padded(step, primitive.low if isinstance(primitive, MaxPool) else 0))
    elif isinstance(primitive, SumPool):
        yield from lay_out_sum(isa, step)
    elif isinstance(primitive, Lookup) and len(step.inputs) == 2:
        yield from _broadcast(isa, step)
    elif isinstance(primitive, Lookup) and step.output.is_byte:
        unchanged = (held_table(isa, step, primitive).view(np.uint8) == np.arange(256)).all()
        yield replace(step, primitive=Reshape.to(step.output.shape)) if unchanged else step
    else:
        yield step


def _broadcast(isa: Isa, step: Step) -> Iterator[Step]:
    """An input that only repeats as a whole is read in a ring. Any other is written out in full."""
    shape, inputs, periods = step.output.shape, [], list[int | None]()
    for x in step.inputs:
        ones = next((k for k, size in enumerate(x.shape) if size > 1), len(x.shape))
        rings = x.size < prod(shape) and x.shape[ones:] == shape[len(shape) - len(x.shape) + ones :]
        periods.append(x.size if rings else None)
        if rings:
            ring = (x.size + isa.width,)
            x = yield from moved(step, x, Move(partial(np.resize, new_shape=ring)), ring)
        elif x.size < prod(shape):
            x = yield from moved(step, x, Move(partial(np.broadcast_to, shape=shape)), shape)
        inputs.append(x)
    yield replace(step, primitive=Repeating(step.primitive, tuple(periods)), inputs=tuple(inputs))
