"""A picture to draw a prediction over."""

from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgeq.inputs.encode import is_image
from edgeq.inputs.images import open_image, to_mode
from edgeq.model.graph import Array
from edgeq.tasks.prediction import Class, Detection, Point

_MIN_SIDE = 320  # room for a caption
_GOLDEN = 0.618034  # steps of hue that keep neighbouring classes apart


class Canvas:
    def __init__(self, image: Image.Image) -> None:
        picture, zoom = to_mode(image, "RGB"), -(-_MIN_SIDE // max(image.size))
        size = picture.width * zoom, picture.height * zoom
        self.picture = picture.resize(size, Image.Resampling.NEAREST)
        self._pen = ImageDraw.Draw(self.picture)
        self._font = ImageFont.load_default(max(14, max(size) // 40))
        self._line = max(2, size[0] // 300)

    def box(self, found: Detection) -> None:
        top, left, bottom, right = np.nan_to_num(found.box)
        corner = self._at(min(top, bottom), min(left, right))
        opposite = self._at(max(top, bottom), max(left, right))
        self._pen.rectangle((corner, opposite), outline=_colour(found.index), width=self._line)
        above = corner[1] - self._pen.textbbox((0, 0), "(", self._font)[3] - 2
        self.captions([found], (corner[0], max(above, 0)))

    def captions(self, classes: Sequence[Class], corner: tuple[float, float] = (0, 0)) -> None:
        x, y = corner
        for found in classes:
            text = f" {found.name.split(',')[0]} ({found.score:.2f}) "
            _, _, right, bottom = self._pen.textbbox((x, y), text, self._font)
            self._pen.rectangle((x, y, right, bottom + 2), fill=_colour(found.index))
            self._pen.text((x, y), text, "black", self._font)
            y = bottom + 3

    def skeleton(self, points: Mapping[int, Point], limbs: Sequence[Sequence[int]]) -> None:
        places = {k: self._at(point.y, point.x) for k, point in points.items()}
        for a, b in (pair for limb in limbs for pair in pairwise(limb)):
            if a in places and b in places:
                self._pen.line((places[a], places[b]), "white", self._line)
        reach = 1.5 * self._line
        for k, (x, y) in places.items():
            self._pen.ellipse((x - reach, y - reach, x + reach, y + reach), _colour(k))

    def tint(self, mask: Array) -> None:
        """Class 0 is the background, and stays as it is."""
        palette = np.array([(*_colour(k), 140 if k else 0) for k in range(256)], np.uint8)
        self._lay_over(palette[mask % 256])

    def shade(self, values: Array) -> None:
        """From dark blue for the least value to yellow for the greatest."""
        values = np.nan_to_num(values.astype(np.float64))
        shares = (values - values.min()) / (np.ptp(values) or 1)
        low, high = np.array([20, 10, 110, 210]), np.array([255, 230, 30, 210])
        self._lay_over((low + shares[..., None] * (high - low)).astype(np.uint8))

    def _lay_over(self, pixels: Array) -> None:
        layer = Image.fromarray(pixels).resize(self.picture.size, Image.Resampling.NEAREST)
        self.picture.paste(layer, mask=layer)

    def _at(self, y: float, x: float) -> tuple[float, float]:
        return x * self.picture.width, y * self.picture.height


def canvas_of(sample: Any, at_least: int | None = None) -> Canvas | None:
    """None if the sample is no picture."""
    if isinstance(sample, np.ndarray | np.generic) and not is_image(sample := np.squeeze(sample)):
        return None
    image, (height, width) = open_image(sample, at_least)
    if at_least or image.size != (width, height):  # a stored photo may have been stretched
        zoom = min((at_least or max(image.size)) / max(height, width), 1)
        image = image.resize((max(round(width * zoom), 1), max(round(height * zoom), 1)))
    return Canvas(image)


def _colour(index: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * part) for part in hsv_to_rgb(index * _GOLDEN % 1, 0.7, 1))
    return red, green, blue
