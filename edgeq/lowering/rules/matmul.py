"""Products of two tensors that may both be computed, as in attention."""

from math import prod

import numpy as np

from edgeq.lowering.primitives import MatMul
from edgeq.lowering.program import Value
from edgeq.lowering.site import Rule, Site
from edgeq.model.graph import Array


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
    # An axis along which one side only repeats makes more rows, or more columns, of the other.
    a, b = (site.reshape(x, (1,) * (len(batch) + 2 - len(x.shape)) + x.shape) for x in (a, b))
    places, last = range(len(batch)), len(batch)
    both = [k for k in places if a.shape[k] == b.shape[k]]
    down = [k for k in places if k not in both and b.shape[k] == 1]
    across = [k for k in places if k not in both + down]
    matrices = prod(batch[k] for k in both)
    left = site.transpose(a, (*both, *down, *across, last, last + 1))
    right = site.transpose(b, (*both, *down, last, *across, last + 1))
    left = site.reshape(left, (matrices, a.size // matrices // depth, depth))
    right = site.reshape(right, (matrices, depth, b.size // matrices // depth))
    (a_scale, a_zero), (b_scale, b_zero) = site.scale(site.tensor(0)), site.scale(site.tensor(1))
    requantize = site.requantize(float(a_scale * b_scale) / float(site.scale(site.result)[0]))
    bias = np.resize(np.int64(0) if bias is None else bias, right.shape[2])
    primitive = MatMul((a_zero, b_zero), bias, requantize)
    y = site.emit(primitive, [left, right], (*left.shape[:2], right.shape[2]), requantize.dtype)
    order, shape = [*both, *down, last, *across, last + 1], (*batch, rows, columns)
    y = site.reshape(y, tuple(shape[k] for k in order))
    return site.transpose(y, np.argsort(order).tolist())


def _turned(site: Site, x: Value) -> Value:
    *batch, rows, columns = range(len(x.shape))
    return site.transpose(x, (*batch, columns, rows))


RULES: dict[str, Rule] = {"BATCH_MATMUL": batch_matmul}
