"""The primitives that slide a window over NHWC images: convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgeq.lowering.fixed_point import Requantize
from edgeq.model.graph import Array, Shape

Pair = tuple[int, int]  # height and width

_PATCH_VALUES = 1 << 16  # of the unrolled input at a time; more makes malloc fault pages in


@dataclass(frozen=True)
class Window:
    size: Pair
    output: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)  # above and to the left; the rest follows from `output`

    def span(self, axis: int, outputs: int = 1) -> int:
        """How far along the padded input that many neighbouring outputs reach."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def margins(self, height: int, width: int) -> tuple[Pair, Pair]:
        """The padding before and after each axis."""
        (top, left), (rows, columns) = self.padding, self.output
        bottom, right = self.span(0, rows) - top - height, self.span(1, columns) - left - width
        return (top, max(bottom, 0)), (left, max(right, 0))

    def slide(self, x: Array, fill: float = 0) -> Array:
        """A view of the input as [batch, row, column, tap row, tap column, channel]."""
        batch, height, width, channels = x.shape
        (top, bottom), (left, right) = self.margins(height, width)
        if top or bottom or left or right:
            shape = (batch, top + height + bottom, left + width + right, channels)
            padded = np.full(shape, fill, x.dtype)
            padded[:, top : top + height, left : left + width] = x
            x = padded
        image, row, column, channel = x.strides
        strides = (row * self.stride[0], column * self.stride[1])
        taps = (row * self.dilation[0], column * self.dilation[1])
        shape6 = (batch, *self.output, *self.size, channels)
        return np.lib.stride_tricks.as_strided(x, shape6, (image, *strides, *taps, channel))

    def counts(self, height: int, width: int) -> Array:
        """For each output pixel, how many of its taps are not padding."""
        starts = [np.arange(self.output[k]) * self.stride[k] - self.padding[k] for k in (0, 1)]
        rows, columns = (
            np.minimum(start + size, limit) - np.maximum(start, 0)
            for start, size, limit in zip(starts, self.size, (height, width), strict=True)
        )
        return np.outer(rows, columns)


@dataclass(frozen=True, eq=False)
class Conv:
    """Any convolution: dense layers have a 1x1 window, depthwise ones a group per channel."""

    window: Window
    stored_weights: Array  # [output channel, height, width, input channel of the group]
    weight_zero_points: Array  # one, or one per output channel
    bias: Array
    input_zero_point: int
    groups: int
    requantize: Requantize

    @property
    def weights(self) -> Array:
        """With their zero points taken off, which can need nine bits."""
        zero_points = self.weight_zero_points.astype(np.int16).reshape(-1, 1, 1, 1)
        result: Array = self.stored_weights.astype(np.int16) - zero_points
        return result

    def is_pointwise(self, shape: Shape) -> bool:
        """Whether each output pixel is a dense layer of the same pixel of such an input."""
        window = self.window
        plain = window.size == window.stride == (1, 1) and window.output == shape[1:3]
        return plain and self.groups == 1 and window.padding == (0, 0)

    def with_channels(self, picks: Array) -> "Conv":
        """With these output channels, in this order. The caller sees to `groups`."""
        scaling, each = self.requantize, (self.weight_zero_points, self.bias)
        zero_points, bias, multiplier, shift = (
            np.broadcast_to(array, len(self.bias))[picks]
            for array in (*each, scaling.multiplier, scaling.shift)
        )
        return replace(
            self,
            stored_weights=self.stored_weights[picks],
            weight_zero_points=zero_points,
            bias=bias,
            requantize=replace(scaling, multiplier=multiplier, shift=shift),
        )

    def repeated(self, window: Window, weights: Array) -> "Conv":
        """With centred weights for several copies of its channels, one after the other."""
        copies = self.with_channels(np.arange(len(weights)) % len(self.bias))
        zero = np.zeros(1, np.int64)
        return Conv(window, weights, zero, copies.bias, self.input_zero_point, 1, copies.requantize)

    @cached_property
    def _matrices(self) -> Array:
        """[group, tap, channel] as floats, which BLAS is quick with, wide enough to be exact."""
        weights = self.weights.reshape(self.groups, len(self.bias) // self.groups, -1)
        fits = np.abs(weights).sum(axis=2, dtype=np.int64).max() * 255 < 2**24
        return np.ascontiguousarray(weights.transpose(0, 2, 1), np.float32 if fits else np.float64)

    def __call__(self, x: Array) -> Array:
        centred = np.subtract(x, self.input_zero_point, dtype=self._matrices.dtype)
        patches = self.window.slide(centred)
        result = np.empty((*patches.shape[:3], len(self.bias)), self.requantize.dtype)
        for band in self._bands(patches):
            sums = self._sums(patches[band]).astype(np.int64).reshape(result[band].shape)
            result[band] = self.requantize(sums + self.bias)
        return result

    def _sums(self, patches: Array) -> Any:
        groups, taps, channels = self._matrices.shape
        if channels == 1 and patches.shape[-1] == groups:
            weights = self._matrices.reshape(groups, *self.window.size).transpose(1, 2, 0)
            return np.einsum("nyxijc,ijc->nyxc", patches, np.ascontiguousarray(weights))
        grouped = np.moveaxis(patches.reshape(*patches.shape[:5], groups, -1), 5, 0)
        return (grouped.reshape(groups, -1, taps) @ self._matrices).transpose(1, 0, 2)

    def _bands(self, patches: Array) -> Iterator[tuple[slice, slice]]:
        batch, height, width = patches.shape[:3]
        rows = max(_PATCH_VALUES // max(patches[0, 0].size, width * len(self.bias)), 1)
        images = max(rows // height, 1)
        for image in range(0, batch, images):
            for row in range(0, height, rows):
                yield slice(image, image + images), slice(row, row + rows)


@dataclass(frozen=True)
class MaxPool:
    window: Window
    low: int
    high: int

    def __call__(self, x: Array) -> Any:
        return self.window.slide(x, self.low).max(axis=(3, 4)).clip(self.low, self.high)


@dataclass(frozen=True)
class AveragePool:
    """The mean of the stored integers, padding left out, with halves rounded away from zero."""

    window: Window
    counts: Array  # for each output pixel, its taps that are not padding
    low: int
    high: int

    def __call__(self, x: Array) -> Any:
        sums = self.window.slide(x).sum(axis=(3, 4), dtype=np.int64)
        counts = self.counts[:, :, None]
        means = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return means.clip(self.low, self.high).astype(x.dtype)


@dataclass(frozen=True)
class SumPool:
    """Sums over a window that needs no padding, requantized: what MEAN becomes."""

    window: Window
    bias: int
    requantize: Requantize

    def __call__(self, x: Array) -> Array:
        return self.requantize(self.window.slide(x).sum(axis=(3, 4), dtype=np.int64) + self.bias)
