"""Drops channels that provably hold one value, or that nothing reads. No byte of output moves.

Training with weight decay leaves many: over half, in some small MobileNets. Each channel's range
is carried forward through the layers. A channel can then go from the convolution that makes it,
from every step that treats channels separately, and from the convolution that reads it.
"""

from dataclasses import replace

import numpy as np

from edgeq.lowering.primitives import Lookup, Reshape
from edgeq.lowering.program import Program, Step, Value
from edgeq.lowering.windows import AveragePool, Conv, MaxPool, SumPool
from edgeq.model.graph import Array
from edgeq.runtime.native.fusion import readers_of


def prune(program: Program, unit: int) -> Program:
    """What remains of a layer is a multiple of `unit` channels."""
    ranges, readers = _Ranges(program), readers_of(program)
    makers = {value: step for step in program.steps for value in step.outputs}
    rewritten = {step: step for step in program.steps}
    for reader in filter(_mixes_channels, reversed(program.steps)):
        chain = [reader]
        while (x := chain[0].inputs[0]) in makers and len(readers[x]) == 1:
            chain.insert(0, makers[x])
            if not _keeps_channels_apart(chain[0]):
                break
        if len(chain) == 1 or not _mixes_channels(chain[0]):
            continue
        conv, (low, high) = rewritten[reader].primitive, ranges.under_window(reader)
        needed = (low != high) & conv.weights.any(axis=(0, 1, 2))
        count = max(-(-int(needed.sum()) // unit), 1) * unit
        if count >= len(needed):
            continue
        kept, dropped = map(np.sort, np.split(np.argsort(~needed, kind="stable"), [count]))
        x = chain[0].inputs[0]
        for step in chain[:-1]:
            rewritten[step] = _with_channels(rewritten[step], x, kept)
            x = rewritten[step].output
        share = conv.weights[..., dropped] * (low[dropped] - conv.input_zero_point)
        bias = conv.bias + share.sum(axis=(1, 2, 3))
        conv = replace(conv, stored_weights=conv.stored_weights[..., kept], bias=bias)
        rewritten[reader] = replace(rewritten[reader], primitive=conv, inputs=(x,))
    return program.with_steps([*rewritten.values()])


def _mixes_channels(step: Step) -> bool:
    return isinstance(step.primitive, Conv) and step.primitive.groups == 1


def _keeps_channels_apart(step: Step) -> bool:
    x, y = step.inputs[0], step.outputs[0]
    if len(step.inputs) > 1 or not (x.is_byte and y.is_byte and x.shape[-1:] == y.shape[-1:] != ()):
        return False
    if isinstance(step.primitive, Conv):
        return bool(step.primitive.groups == x.shape[-1] > 1)
    if isinstance(step.primitive, Reshape):
        return x.dtype == y.dtype
    return isinstance(step.primitive, AveragePool | Lookup | MaxPool | SumPool)


def _with_channels(step: Step, x: Value, kept: Array) -> Step:
    primitive, shape = step.primitive, (*step.output.shape[:-1], len(kept))
    if isinstance(primitive, Conv):
        primitive = replace(primitive.with_channels(kept), groups=min(primitive.groups, len(kept)))
    elif isinstance(primitive, Reshape):
        primitive = Reshape.to(shape)
    elif isinstance(primitive, Lookup):
        primitive = replace(primitive, shape=shape)
    return Step(step.place, primitive, (x,), (Value(shape, step.output.dtype),))


class _Ranges:
    """The least and the greatest value of each channel, as an array of [2, channel]."""

    def __init__(self, program: Program) -> None:
        self._known: dict[Value, Array] = {}
        for step in program.steps:
            if _mixes_channels(step) or _keeps_channels_apart(step):
                self._known[step.output] = self._after(step).astype(np.int64)

    def of(self, x: Value) -> Array:
        limits = np.iinfo(x.dtype)
        return self._known.get(x, np.repeat([[limits.min], [limits.max]], x.shape[-1], axis=1))

    def under_window(self, step: Step) -> Array:
        """Of a convolution's input, with its padding."""
        conv, x = step.primitive, step.inputs[0]
        low, high = self.of(x)
        if np.any(conv.window.margins(*x.shape[1:3])):
            low, high = low.clip(max=conv.input_zero_point), high.clip(min=conv.input_zero_point)
        return np.array([low, high])

    def _after(self, step: Step) -> Array:
        primitive, ends = step.primitive, self.of(step.inputs[0])
        if isinstance(primitive, Conv):
            weights, ends = primitive.weights, self.under_window(step) - primitive.input_zero_point
            ends = ends[:, None] if primitive.groups == 1 else ends[..., None]
            up, down = (w.sum(axis=(1, 2)) for w in (weights.clip(min=0), weights.clip(max=0)))
            sums = (up * ends + down * ends[::-1]).sum(axis=2) + primitive.bias
            return primitive.requantize(sums)
        if isinstance(primitive, SumPool):
            return primitive.requantize(ends * np.prod(primitive.window.size) + primitive.bias)
        if isinstance(primitive, Lookup):
            limits = np.iinfo(step.inputs[0].dtype)
            values = np.arange(limits.min, limits.max + 1)[:, None]
            reached = primitive.table[values.clip(*ends) % 256]
            return np.array([reached.min(axis=0), reached.max(axis=0)])
        return ends if isinstance(primitive, Reshape) else ends.clip(primitive.low, primitive.high)
