"""Operators that join, split and pick from tensors."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from edgeq.errors import UsageError
from edgeq.lowering.fixed_point import round_half_away
from edgeq.lowering.primitives import Concatenate, Formula, Move
from edgeq.lowering.program import Value
from edgeq.lowering.site import NUMBERS, Rule, Site
from edgeq.model.graph import Array


def _operands(site: Site) -> list[Value]:
    site.require(site.operator.inputs, "it has no inputs")
    if site.real_limits() != (-np.inf, np.inf):
        site.unsupported("it has a fused activation")
    return [_at_result_scale(site, position) for position in range(len(site.operator.inputs))]


def _at_result_scale(site: Site, position: int) -> Value:
    x = site.input(position, [site.dtype(site.result, NUMBERS).name])
    if not (x.is_byte and site.tensor(position).quantization and site.result.quantization):
        return x
    (scale, zero_point), new = site.scale(site.tensor(position)), site.scale(site.result)
    if (scale, zero_point) == new:
        return x
    ratio, limits = scale * (np.float32(1) / new[0]), site.limits()
    site.require(ratio < 2**100, "the ratio of its scales is beyond float32")

    def rescale(array: Array) -> Any:
        steps = round_half_away(array.astype(np.float32) * ratio - np.float32(zero_point) * ratio)
        return np.clip(steps + new[1], *limits).astype(array.dtype)

    return site.emit(Formula(rescale), [x], x.shape)


def join(site: Site, parts: Sequence[Value], axis: int) -> Value:
    shapes = [part.shape for part in parts]
    others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    site.require(len(others) == 1, f"its inputs differ in shape beside axis {axis}")
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    return site.emit(Concatenate(axis), parts, shape)


def concatenation(site: Site) -> Value:
    parts = _operands(site)
    return join(site, parts, site.axis(site.options["axis"], len(parts[0].shape)))


def pack(site: Site) -> Value:
    parts = _operands(site)
    axis = site.axis(site.options["axis"], len(parts[0].shape) + 1)
    return join(site, [site.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _pieces(site: Site, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes) >= 0
    site.require(
        fits, f"axis {axis} of {list(x.shape)} does not split into {len(sizes)} such parts"
    )
    bounds = pairwise(accumulate(sizes, initial=0))
    return [site.view(itemgetter((*[slice(None)] * axis, slice(*ends))), x) for ends in bounds]


def split(site: Site) -> list[Value]:
    x, count = site.input(1, NUMBERS), max(len(site.operator.outputs), 1)
    axis = site.axis(site.integer(0), len(x.shape))
    return _pieces(site, x, axis, [x.shape[axis] // count] * count)


def split_sizes(site: Site) -> list[Value]:
    x, sizes = site.input(0, NUMBERS), site.integers(1)
    axis = site.axis(site.integer(2), len(x.shape))
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return _pieces(site, x, axis, sizes)


def unpack(site: Site) -> list[Value]:
    x = site.input(0, NUMBERS)
    axis = site.axis(site.options["axis"], len(x.shape))
    pieces = _pieces(site, x, axis, [1] * max(len(site.operator.outputs), 1))
    return [site.reshape(piece, x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces]


def _within(indices: Array, sizes: int | Sequence[int]) -> bool:
    return bool(((indices >= 0) & (indices < np.asarray(sizes))).all())


def _check_indices(place: str, indices: Array, sizes: int | Sequence[int]) -> None:
    if not _within(indices, sizes):
        raise UsageError(
            f"{place}: these inputs lead to an index outside {sizes}. Check their range."
        )


def _take(place: str, axis: int, x: Array, indices: Array) -> Any:
    _check_indices(place, indices, x.shape[axis])
    return x.take(indices, axis)


def _take_points(place: str, x: Array, indices: Array) -> Any:
    _check_indices(place, indices, x.shape[: indices.shape[-1]])
    return x[tuple(indices[..., k] for k in range(indices.shape[-1]))]


def _pick(site: Site, function: Any, x: Value, sizes: Sequence[int], shape: Sequence[int]) -> Value:
    """With constant indices this is a move, and they are checked now."""
    indices = site.input(1, ("int32", "int64"))
    if (known := indices.data) is None:
        return site.emit(function, [x, indices], shape)
    site.require(_within(known, sizes), f"it has an index outside {list(sizes)}")
    return site.emit(Move(lambda array: function(array, known)), [x], shape)


def gather(site: Site) -> Value:
    x, indices = site.input(0, NUMBERS), site.input(1, ("int32", "int64"))
    if site.options["batch_dims"]:
        site.unsupported("it has batch dimensions")
    axis = site.axis(site.options["axis"], len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return _pick(site, partial(_take, site.operator.place, axis), x, [x.shape[axis]], shape)


def gather_points(site: Site) -> Value:
    x, indices = site.input(0, NUMBERS), site.input(1, ("int32", "int64"))
    fits = indices.shape and indices.shape[-1] <= len(x.shape)
    site.require(fits, f"indices {list(indices.shape)} do not fit shape {list(x.shape)}")
    *points, depth = indices.shape
    function = partial(_take_points, site.operator.place)
    return _pick(site, function, x, x.shape[:depth], (*points, *x.shape[depth:]))


RULES: dict[str, Rule] = {
    "CONCATENATION": concatenation,
    "GATHER": gather,
    "GATHER_ND": gather_points,
    "PACK": pack,
    "SPLIT": split,
    "SPLIT_V": split_sizes,
    "UNPACK": unpack,
}
