"""What a caller needs to know about one of a model's inputs or outputs."""

from dataclasses import dataclass
from math import dist
from typing import Any

import numpy as np

from edgeq.model.graph import DTYPES, Array, Shape, Tensor, free_sizes

_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    scale: float | None = None  # None unless quantized: real = scale * (stored - zero point)
    zero_point: int = 0
    signature: Shape | None = None  # the shape with -1 where a caller may choose the size

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape | None = None) -> "TensorSpec":
        """`shape` replaces the file's, which is empty for the outputs of some operators."""
        dtype = DTYPES.get(tensor.type, np.dtype(object))
        shape = tensor.shape if shape is None else shape
        if (q := tensor.quantization) and q.scale > 0 and dtype.kind in "iu":
            return cls(tensor.name, shape, dtype, q.scale, q.zero_point, tensor.signature)
        return cls(tensor.name, shape, dtype, signature=tensor.signature)

    @classmethod
    def from_details(cls, details: dict[str, Any]) -> "TensorSpec":
        """From an entry of an interpreter's `get_input_details` or `get_output_details`."""
        shape, signature = (tuple(map(int, details[key])) for key in ("shape", "shape_signature"))
        dtype = np.dtype(details["dtype"])
        scale, zero_point = details["quantization"] if dtype.kind in "iu" else (0, 0)
        dynamic = free_sizes(shape, signature)
        return cls(details["name"], shape, dtype, float(scale) or None, int(zero_point), dynamic)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TensorSpec":
        signature = tuple(fields["signature"]) if fields["signature"] else None
        shape, dtype = tuple(fields["shape"]), np.dtype(fields["dtype"])
        return cls(fields["name"], shape, dtype, fields["scale"], fields["zero_point"], signature)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "dtype": "object" if self.is_text else self.dtype.name}

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OS"

    @property
    def has_free_size(self) -> bool:
        """Whether more than the batch is dynamic. The file's shape is then only a placeholder."""
        return -1 in (self.signature or ())[1:]

    @property
    def real_range(self) -> tuple[float, float] | None:
        """The real values that a quantized tensor can hold."""
        if self.scale is None:
            return None
        limits = np.iinfo(self.dtype)
        low, high = limits.min - self.zero_point, limits.max - self.zero_point
        return low * self.scale, high * self.scale

    @property
    def holds_pixels(self) -> bool:
        """Whether the range is one that pixels fill exactly under a usual normalisation."""
        if not self.scale or not (ends := self.real_range) or self.dtype.itemsize > 1:
            return False
        return any(dist(ends, pixels) < 2 * self.scale for pixels in _PIXEL_RANGES)

    @property
    def channel_axis(self) -> int | None:
        """Where an image has its colours: 3 for NHWC, 1 for NCHW. None if this is no image."""
        if len(self.shape) != 4:
            return None
        return next((axis for axis in (3, 1) if self.shape[axis] in (1, 3, 4)), None)

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """Height, width and channels."""
        if self.channel_axis is None:
            return None
        _, a, b, c = self.shape
        return (a, b, c) if self.channel_axis == 3 else (b, c, a)

    def filled(self, value: int) -> Array:
        """An input for when any will do."""
        return np.full(self.shape, b"" if self.is_text else value, self.dtype)

    def noise(self) -> Array:
        """Seeded: any value of a quantized type, 0 to 1 for floats, and 0 for indices."""
        random = np.random.default_rng(0)
        if self.dtype.kind == "f":
            return np.asarray(random.random(self.shape), self.dtype)
        if not (self.scale or self.dtype == np.uint8):
            return self.filled(0)
        limits = np.iinfo(self.dtype)
        return random.integers(limits.min, limits.max, self.shape, self.dtype, endpoint=True)

    def accepts(self, shape: Shape) -> bool:
        wanted = self.signature or self.shape
        return len(shape) == len(wanted) and all(
            size == want or (want == -1 and size > 0)
            for size, want in zip(shape, wanted, strict=True)
        )

    def __str__(self) -> str:
        sizes = ", ".join("any" if n == -1 else str(n) for n in self.signature or self.shape)
        return f"{'string' if self.is_text else self.dtype.name} [{sizes}]"


def dequantize(array: Array, spec: TensorSpec) -> Array:
    if spec.scale is None:
        return array
    return (array.astype(np.float32) - spec.zero_point) * np.float32(spec.scale)
