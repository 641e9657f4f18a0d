"""Folds tables, slices and concatenations into the layers beside them. No byte of output moves."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from edgeq.lowering.primitives import Add, Concatenate, Lookup, MatMul, Move, Reshape
from edgeq.lowering.program import Program, Step, Value
from edgeq.lowering.windows import Conv
from edgeq.runtime.native.kernels.conv import MOST_INPUTS

_FEWEST_CHANNELS = 8  # a layer of fewer leaves its vectors mostly empty


def fuse(program: Program) -> Program:
    return _newest_first(_fold_concatenations(_fold_slices(_fold_tables(program))))


def readers_of(program: Program) -> dict[Value, list[Step | None]]:
    """None stands for the caller."""
    readers = defaultdict[Value, list[Step | None]](list)
    for value in program.results:
        readers[value].append(None)
    for step in program.steps:
        for value in step.inputs:
            readers[value].append(step)
    return readers


def _fold_tables(program: Program) -> Program:
    """A layer looks its results up before it stores them."""
    readers, layers, steps = readers_of(program), dict[Value, Step](), []
    for step in program.steps:
        primitive, x = step.primitive, step.inputs[0]
        before = layers.get(x) if len(readers[x]) == len(step.inputs) == 1 else None
        if isinstance(primitive, Conv | MatMul):
            layers[step.output] = step
        elif before and isinstance(primitive, Reshape):
            layers[step.output] = before
        elif before and isinstance(primitive, Lookup) and step.output.is_byte:
            layer, y = before.primitive, Value(before.output.shape, step.output.dtype)
            layer = replace(layer, requantize=replace(layer.requantize, table=primitive.table))
            steps.append(replace(before, primitive=layer, outputs=(y,)))
            step = replace(step, primitive=Reshape.to(step.output.shape), inputs=(y,))
            if y.shape == step.output.shape:
                step = replace(steps.pop(), outputs=step.outputs)
        steps.append(step)
    return program.with_steps(steps)


def _fold_slices(program: Program) -> Program:
    """A layer whose channels are only ever taken apart becomes a layer for each part."""
    readers, parts = readers_of(program), dict[Step, Step]()
    for step in program.steps:
        if not isinstance(conv := step.primitive, Conv) or conv.groups > 1:
            continue
        slices = {r: r and _channels_taken(r) for r in readers[step.output]}
        taken = [channel for some in slices.values() for channel in some or ()]
        if all(slices.values()) and len(taken) == len({*taken}):
            for reader, channels in slices.items():
                assert reader and channels
                part = conv.with_channels(np.array(channels))
                parts[reader] = replace(step, primitive=part, outputs=reader.outputs)
    return program.with_steps([parts.get(step, step) for step in program.steps])


def _channels_taken(step: Step) -> range | None:
    """If the step is a slice of the last axis, and not a thin one."""
    if not isinstance(step.primitive, Move) or len(step.inputs) > 1:
        return None
    whole = np.empty(step.inputs[0].shape, np.uint8)
    (view,) = step.evaluate([whole])
    start = view.ctypes.data - whole.ctypes.data
    if view.shape[:-1] != whole.shape[:-1] or view.strides != whole.strides:
        return None
    inside = 0 <= start <= whole.shape[-1] - view.shape[-1]
    return (
        range(start, start + view.shape[-1])
        if inside and view.shape[-1] >= _FEWEST_CHANNELS
        else None
    )


def _fold_concatenations(program: Program) -> Program:
    """A 1x1 convolution reads the parts where they are, the newest first."""
    joins = {s.output: s for s in program.steps if isinstance(s.primitive, Concatenate)}
    ages, steps = _ages(program), []
    for step in program.steps:
        conv, x = step.primitive, step.inputs[0]
        if isinstance(conv, Conv) and conv.is_pointwise(x.shape) and (join := joins.get(x)):
            depths = [part.shape[-1] for part in join.inputs]
            fits = min(*depths, len(conv.bias)) >= _FEWEST_CHANNELS and len(depths) <= MOST_INPUTS
            if fits and join.primitive.axis == 3:
                order = np.argsort([-ages.get(part, -1) for part in join.inputs], kind="stable")
                parts = np.split(conv.stored_weights, np.cumsum(depths)[:-1], axis=3)
                conv = replace(conv, stored_weights=np.concatenate([parts[k] for k in order], 3))
                step = replace(step, primitive=conv, inputs=tuple(join.inputs[k] for k in order))
        steps.append(step)
    return program.with_steps(steps)


def _newest_first(program: Program) -> Program:
    """Only a step's first input can reach it in bands, so a residual goes second."""
    ages, steps = _ages(program), []
    for step in program.steps:
        lookup = step.primitive
        if isinstance(lookup, Lookup) and isinstance(add := lookup.origin, Add):
            a, b = (ages.get(value, -1) for value in step.inputs)
            if a < b:
                add = replace(add, factors=add.factors[::-1], zero_points=add.zero_points[::-1])
                lookup = replace(lookup, table=lookup.table.T, origin=add)
                step = replace(step, primitive=lookup, inputs=step.inputs[::-1])
        steps.append(step)
    return program.with_steps(steps)


def _ages(program: Program) -> dict[Value, int]:
    return {value: k for k, step in enumerate(program.steps) for value in step.outputs}
