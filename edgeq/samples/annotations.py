"""Gathers labelled boxes from any of the layouts, and checks them."""

from collections.abc import Sequence
from functools import cache
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeq.errors import UsageError
from edgeq.inputs.framing import Size
from edgeq.inputs.images import opened, upright_size
from edgeq.model.graph import Array
from edgeq.samples.files import some_of
from edgeq.samples.samples import Samples
from edgeq.tasks.names import number_names

SHARES: Size = (1, 1)  # the size of any picture, for coordinates that run from 0 to 1


class PixelBox(NamedTuple):
    """In pixels of the size that is given with it."""

    name: str
    left: float
    top: float
    right: float
    bottom: float
    crowd: bool = False
    points: Sequence[float] = ()  # x, y and whether it is labelled, for each
    area: float | None = None


class Annotations:
    def __init__(self, source: Path) -> None:
        self._source = source
        self._images: dict[Path, int] = {}
        self._boxes: list[tuple[PixelBox, Size, int]] = []
        self._flat: list[str] = []
        self._own_size = cache(_sizes)

    def size(self, image: Path, height: float = 0, width: float = 0) -> Size:
        """What an image's pixel coordinates count to: the size stated with them, or its own."""
        upright, stored = self._own_size(image)
        if not (height >= 1 and width >= 1 and isfinite(height + width)):
            return upright
        if upright != stored and abs(height / width - stored[0] / stored[1]) < 0.02:
            raise UsageError(
                f"{image} was labelled on its side, and its EXIF tag turns it upright. Export the "
                "set with the images turned, or remove the tag."
            )
        return round(height), round(width)

    def add_image(self, image: Path) -> int:
        return self._images.setdefault(image, len(self._images))

    def add(self, place: str, image: Path, box: PixelBox, size: Size) -> None:
        number, (height, width) = self.add_image(image), size
        ordered = box.left <= box.right and box.top <= box.bottom
        if not (box.name and ordered and all(map(isfinite, (*box[1:5], *box.points)))):
            raise UsageError(
                f"{place}: {box.name!r} from x {box.left:g}, y {box.top:g} to x {box.right:g}, "
                f"y {box.bottom:g} is no box. Give a label, and each min below its max."
            )
        if box.left > width or box.top > height or min(box.right, box.bottom) < 0:
            raise UsageError(f"{place}: the box lies outside its image. Check its unit.")
        if box.left == box.right or box.top == box.bottom:
            self._flat.append(place)
        else:
            self._boxes.append((box, size, number))

    def samples(self, among: Sequence[Path] = ()) -> Samples:
        """`among` are the images that were there to be labelled."""
        if not self._boxes:
            raise UsageError(f"{self._source} has no box at all. Give a set with objects in it.")
        boxes, sizes, numbers = zip(*self._boxes, strict=True)
        scale = np.array(sizes, np.float64)
        corners = np.array([(b.top, b.left, b.bottom, b.right) for b in boxes]) / np.tile(scale, 2)
        classes, names = number_names([box.name for box in boxes])
        crowds, areas = np.array([box.crowd for box in boxes]), [box.area for box in boxes]
        points, left_out = self._points(boxes, scale), sorted({*among} - {*self._images})
        return Samples(
            (list(self._images),),
            objects=np.column_stack([corners.clip(0, 1), classes, numbers]),
            names=names,
            crowds=crowds if crowds.any() else None,
            points=points,
            areas=None if points is None or None in areas else np.array(areas) / scale.prod(axis=1),
            notes=some_of(self._flat, "box(es) with no area are left out")
            + some_of(left_out, "image(s) that the annotations do not list are left out"),
        )

    def _points(self, boxes: Sequence[PixelBox], scale: Array) -> Array | None:
        lengths = {len(box.points) for box in boxes} - {0}
        if not lengths:
            return None
        if len(lengths) > 1 or (length := min(lengths)) % 3:
            raise UsageError(f"{self._source}: objects differ in how many points they have.")
        rows = np.reshape([box.points or [0] * length for box in boxes], (len(boxes), -1, 3))
        return np.dstack([rows[..., 1::-1] / scale[:, None], rows[..., 2] > 0])


def _sizes(image: Path) -> tuple[Size, Size]:
    with opened(image) as header:
        return upright_size(header), (header.height, header.width)
