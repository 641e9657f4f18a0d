"""Products of two tensors that may both be computed, as in attention."""

from functools import partial
from math import prod

import numpy as np

from edgeq.lowering.primitives import MatMul, Move
from edgeq.lowering.program import Value
from edgeq.lowering.site import Rule, Site
from edgeq.model.graph import Array, Shape


def batch_matmul(site: Site) -> Value:
    a, b = site.input(0), site.input(1)
    site.require(min(len(a.shape), len(b.shape)) >= 2, "an input has fewer than 2 dimensions")
    a = _turned(site, a) if site.options["adj_x"] else a
    b = _turned(site, b) if site.options["adj_y"] else b
    return product(site, a, b)


def product(site: Site, a: Value, b: Value, bias: Array | None = None) -> Value:
    """[..., rows, depth] times [..., depth, columns], with the scales of inputs 0 and 1."""
    (*_, rows, depth), columns = a.shape, b.shape[-1]
    problem = f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    site.require(b.shape[-2] == depth, problem)
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        site.invalid(problem)
    if prod(b.shape[:-2]) == 1:  # one matrix serves every row
        left, right = site.reshape(a, (1, a.size // depth, depth)), _stacked(site, b, ())
    else:
        left, right = _stacked(site, a, batch), _stacked(site, b, batch)
    (a_scale, a_zero), (b_scale, b_zero) = site.scale(site.tensor(0)), site.scale(site.tensor(1))
    requantize = site.requantize(float(a_scale * b_scale) / float(site.scale(site.result)[0]))
    bias = np.zeros(columns, np.int64) if bias is None else bias
    primitive = MatMul((a_zero, b_zero), bias, requantize)
    y = site.emit(primitive, [left, right], (*left.shape[:2], columns), requantize.dtype)
    return site.reshape(y, (*batch, rows, columns))


def _turned(site: Site, x: Value) -> Value:
    *batch, rows, columns = range(len(x.shape))
    return site.transpose(x, (*batch, columns, rows))


def _stacked(site: Site, x: Value, batch: Shape) -> Value:
    """As [matrix, row, column], with a matrix for each place in the batch."""
    shape = (*batch, *x.shape[-2:])
    if prod(shape) != x.size:
        x = site.emit(Move(partial(np.broadcast_to, shape=shape)), [x], shape)
    return site.reshape(x, (prod(batch), *shape[-2:]))


RULES: dict[str, Rule] = {"BATCH_MATMUL": batch_matmul}
