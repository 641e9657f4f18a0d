"""Operators that rearrange one tensor's values: reshapes, transposes, slices and pads."""

from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from edgeq.lowering.primitives import Pad
from edgeq.lowering.program import Value
from edgeq.lowering.rules.joins import join
from edgeq.lowering.site import NUMBERS, STORED, Rule, Site
from edgeq.model.graph import Array

Widths = tuple[tuple[int, int], ...]  # before and after, for each axis


def shape_of(site: Site) -> Value:
    dtype = site.dtype(site.result, ("int32", "int64"))
    shape = site.input(0, NUMBERS).shape
    site.value([len(shape)], dtype)
    return Value.constant(np.array(shape, dtype))


def reshape(site: Site) -> Value:
    x, shape = site.input(0, STORED), list(site.options["new_shape"])
    if site.has(1) and len(site.tensor(1).shape) == 1:
        shape = site.integers(1)
    elif shape == [0]:  # how old converters wrote a scalar's shape
        shape = []
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = x.size // -prod(shape)
    return site.reshape(x, shape)


def squeeze(site: Site) -> Value:
    x = site.input(0, NUMBERS)
    axes = {site.axis(axis, len(x.shape)) for axis in site.options["squeeze_dims"]}
    kept = [size for k, size in enumerate(x.shape) if (k not in axes if axes else size != 1)]
    return site.reshape(x, kept)


def expand_dims(site: Site) -> Value:
    x = site.input(0, STORED)
    axis = site.axis(site.integer(1), len(x.shape) + 1)
    return site.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def transpose(site: Site) -> Value:
    return site.transpose(site.input(0, NUMBERS), site.integers(1))


def _blocks(site: Site) -> tuple[Value, int]:
    block = site.options["block_size"]
    site.require(block > 0, f"its block size is {block}")
    return site.input(0, NUMBERS, rank=4), block


def depth_to_space(site: Site) -> Value:
    x, block = _blocks(site)
    batch, height, width, channels = *x.shape[:3], x.shape[3] // block**2
    x = site.reshape(x, (batch, height, width, block, block, channels))
    x = site.transpose(x, (0, 1, 3, 2, 4, 5))
    return site.reshape(x, (batch, height * block, width * block, channels))


def space_to_depth(site: Site) -> Value:
    x, block = _blocks(site)
    batch, height, width, channels = x.shape
    rows, columns = height // block, width // block
    x = site.reshape(x, (batch, rows, block, columns, block, channels))
    x = site.transpose(x, (0, 1, 3, 2, 4, 5))
    return site.reshape(x, (batch, rows, columns, channels * block**2))


def _margins(site: Site, position: int, axes: int) -> Widths:
    numbers = site.integers(position)
    fits = len(numbers) == 2 * axes and min(numbers, default=0) >= 0
    site.require(fits, f"the paddings {numbers} do not fit {axes} dimensions")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _grown(x: Value, widths: Widths) -> list[int]:
    return [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]


def _zero(site: Site, x: Value) -> Value:
    quantization = site.result.quantization if x.is_byte else None
    return Value.constant(np.array(quantization.zero_point if quantization else 0).astype(x.dtype))


def pad(site: Site) -> Value:
    x = site.input(0, NUMBERS)
    widths = _margins(site, 1, len(x.shape))
    fill = site.reshape(site.input(2, [x.dtype.name]), ()) if site.has(2) else _zero(site, x)
    return site.emit(Pad(widths), [x, fill], _grown(x, widths))


def mirror_pad(site: Site) -> Value:
    """Along one axis at a time, as slices and a join, which are quick at any size."""
    x, skip = site.input(0, NUMBERS), int(site.options["mode"] == "REFLECT")
    for axis, (before, after) in enumerate(_margins(site, 1, len(x.shape))):
        size = x.shape[axis]
        site.require(max(before, after) <= size - skip, f"it mirrors more than axis {axis} holds")
        ends = (skip, skip + before), (size - skip - after, size - skip)
        head, tail = (
            [site.view(partial(_mirrored, axis, start, stop), x)] if start < stop else []
            for start, stop in ends
        )
        x = join(site, [*head, x, *tail], axis) if head or tail else x
    return x


def _mirrored(axis: int, start: int, stop: int, x: Array) -> Array:
    return np.flip(x[(slice(None),) * axis + (slice(start, stop),)], axis)


def reverse(site: Site) -> Value:
    x = site.input(0, STORED)
    axes = [site.axis(axis, len(x.shape)) for axis in site.integers(1)]
    return site.view(partial(np.flip, axis=axes), x)


def tile(site: Site) -> Value:
    x, counts = site.input(0, STORED), site.integers(1)
    site.require(len(counts) == len(x.shape), f"the counts {counts} do not fit {list(x.shape)}")
    shape = site.value([n * size for n, size in zip(counts, x.shape, strict=True)], x.dtype).shape
    for axis, count in enumerate(counts):
        if count > 1:
            outer, inner = prod(x.shape[:axis]), prod(x.shape[axis:])
            copies = partial(np.broadcast_to, shape=(outer, count, inner))
            grown = (*shape[: axis + 1], *x.shape[axis + 1 :])
            x = site.reshape(site.view(copies, site.reshape(x, (outer, 1, inner))), grown)
    return x


def broadcast_to(site: Site) -> Value:
    return site.view(partial(np.broadcast_to, shape=site.integers(1)), site.input(0, STORED))


def fill(site: Site) -> Value:
    return site.view(partial(np.broadcast_to, shape=site.integers(0)), site.input(1, STORED, 0))


def _spatial_blocks(site: Site) -> tuple[Value, int, int, Widths]:
    """The input as images, a block's sides, and the margins. A sequence is one column."""
    x, block = site.input(0, NUMBERS), site.integers(1)
    fits = len(x.shape) in (3, 4) and len(block) == len(x.shape) - 2 and min(block) > 0
    site.require(fits, f"the block {block} does not fit shape {list(x.shape)}")
    rows, columns = (*_margins(site, 2, len(block)), (0, 0))[:2]
    x = site.reshape(x, (*x.shape[:-1], *[1] * (2 - len(block)), x.shape[-1]))
    return x, block[0], [*block, 1][1], ((0, 0), rows, columns, (0, 0))


def _with_rank_of_input(site: Site, x: Value) -> Value:
    sequence = len(site.input(0, NUMBERS).shape) == 3
    return site.reshape(x, (*x.shape[:2], x.shape[3])) if sequence else x


def space_to_batch(site: Site) -> Value:
    x, down, across, widths = _spatial_blocks(site)
    batch, height, width, channels = _grown(x, widths)
    x = site.emit(Pad(widths), [x, _zero(site, x)], (batch, height, width, channels))
    rows, columns = height // down, width // across
    x = site.reshape(x, (batch, rows, down, columns, across, channels))
    x = site.transpose(x, (2, 4, 0, 1, 3, 5))
    x = site.reshape(x, (down * across * batch, rows, columns, channels))
    return _with_rank_of_input(site, x)


def batch_to_space(site: Site) -> Value:
    x, down, across, (_, (top, bottom), (left, right), _) = _spatial_blocks(site)
    batch, (rows, columns, channels) = x.shape[0] // (down * across), x.shape[1:]
    x = site.reshape(x, (down, across, batch, rows, columns, channels))
    x = site.transpose(x, (2, 3, 0, 4, 1, 5))
    height, width = rows * down, columns * across
    x = site.reshape(x, (batch, height, width, channels))
    kept = np.s_[:, top : max(height - bottom, 0), left : max(width - right, 0)]
    return _with_rank_of_input(site, site.view(itemgetter(kept), x))


def plain_slice(site: Site) -> Value:
    x, begins, sizes = site.input(0, NUMBERS), site.integers(1), site.integers(2)
    problem = f"a slice of size {sizes} at {begins} does not fit shape {list(x.shape)}"
    site.require(len(begins) == len(sizes) == len(x.shape), problem)
    index = []
    for begin, size, length in zip(begins, sizes, x.shape, strict=True):
        end = length if size == -1 else begin + size
        site.require(0 <= begin <= end <= length, problem)
        index.append(slice(begin, end))
    return site.view(itemgetter(tuple(index)), x)


def strided_slice(site: Site) -> Value:
    x, options = site.input(0, NUMBERS), site.options
    begins, ends, strides = (site.integers(position) for position in (1, 2, 3))
    site.require(
        len(begins) == len(ends) == len(strides), "its begin, end and strides differ in length"
    )
    index: list[Any] = []
    for k, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        first = None if options["begin_mask"] >> k & 1 else begin
        last = None if options["end_mask"] >> k & 1 else end + begin * options["offset"]
        if options["ellipsis_mask"] >> k & 1:
            index.append(...)
        elif options["new_axis_mask"] >> k & 1:
            index.append(None)
        elif options["shrink_axis_mask"] >> k & 1:
            index.append(first or 0)
        else:
            index.append(slice(first, last, stride))
    return site.view(itemgetter(tuple(index)), x)


RULES: dict[str, Rule] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "BROADCAST_TO": broadcast_to,
    "DEPTH_TO_SPACE": depth_to_space,
    "EXPAND_DIMS": expand_dims,
    "FILL": fill,
    "MIRROR_PAD": mirror_pad,
    "PAD": pad,
    "PADV2": pad,
    "RESHAPE": reshape,
    "REVERSE_V2": reverse,
    "SHAPE": shape_of,
    "SLICE": plain_slice,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SPACE_TO_DEPTH": space_to_depth,
    "SQUEEZE": squeeze,
    "STRIDED_SLICE": strided_slice,
    "TILE": tile,
    "TRANSPOSE": transpose,
}
