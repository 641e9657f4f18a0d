"""Where a picture goes in a model's input, and the way back from the model's coordinates."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from edgeq.errors import UsageError

if TYPE_CHECKING:
    from edgeq.model.spec import TensorSpec

Size = tuple[int, int]  # height and width

# A letterbox keeps the whole picture, between grey or black bars. A crop keeps its middle.
Fit = Literal["stretch", "letterbox", "black-letterbox", "crop"]
BARS = {"letterbox": 114, "black-letterbox": 0}


class Photo(NamedTuple):
    """An image file in memory, which may have been shrunk from its `original` size."""

    data: bytes
    original: Size

    def __str__(self) -> str:
        return "a stored photo"


class Framing(NamedTuple):
    """A picture of size `original`, resized to `size`, with its corner at `corner` of `canvas`."""

    original: Size = (1, 1)
    size: Size = (1, 1)
    corner: Size = (0, 0)  # negative for a crop
    canvas: Size = (1, 1)

    @classmethod
    def of(cls, original: Size, canvas: Size, fit: Fit) -> "Framing":
        if fit == "stretch":
            return cls(original, canvas, (0, 0), canvas)
        ratio = (max if fit == "crop" else min)(canvas[0] / original[0], canvas[1] / original[1])
        height, width = (max(round(side * ratio), 1) for side in original)
        corner = (canvas[0] - height) // 2, (canvas[1] - width) // 2
        return cls(original, (height, width), corner, canvas)

    def to_picture(self, axis: int) -> tuple[float, float]:
        """The factor and the offset that take a share of the input to a share of the picture."""
        return self.canvas[axis] / self.size[axis], -self.corner[axis] / self.size[axis]


WHOLE = Framing()


def wanted_size(spec: "TensorSpec") -> tuple[int, int, int]:
    """Height, width and channels; 0 where the model takes any size."""
    if len(spec.shape) == 3 and spec.shape[0] == 1:  # grey, with no axis for channels
        return spec.shape[1], spec.shape[2], 1
    if spec.image_shape is None:
        raise UsageError(f'input "{spec.name}" is {spec}, which is not an image. Give an array.')
    sizes = list(spec.signature or spec.shape)
    del sizes[spec.channel_axis or 0]
    return max(sizes[1], 0), max(sizes[2], 0), spec.image_shape[2]
