"""Objects in a picture, as found or as labelled, and the average precision of the former.

Matching and averaging follow COCO's evaluation, so the figures are those that pycocotools gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeq.inputs.framing import Framing
from edgeq.model.graph import Array

SAME = 0.5  # the overlap from which two boxes are one object
STRICTER = np.linspace(SAME, 0.95, 10)
MISSED, IGNORED = -1, -2

_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class Objects:
    """Each array has a row for each object. Found objects come best first."""

    boxes: Array  # top, left, bottom and right, as shares of the picture
    classes: Array
    scores: Array
    points: Array | None = None  # [object, point, (y, x, score)]
    crowds: Array | None = None  # labels that are neither to be found nor wrong to find
    areas: Array | None = None  # of labelled outlines, as shares of the picture
    aspect: float = 1.0  # the picture's width over its height

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Any) -> "Objects":
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return Objects(**arrays, aspect=self.aspect)

    @property
    def ignored(self) -> Array:
        return np.zeros(len(self), bool) if self.crowds is None else self.crowds

    def in_picture(self, framing: Framing) -> "Objects":
        """From shares of the model's input."""
        (down, top), (across, left) = framing.to_picture(0), framing.to_picture(1)
        boxes = (self.boxes * (down, across, down, across) + (top, left, top, left)).clip(0, 1)
        points = self.points
        if points is not None:
            points = (points * (down, across, 1) + (top, left, 0)).clip(0, 1)
        height, width = framing.original
        return replace(self, boxes=boxes, points=points, aspect=width / height)


def match(likeness: Array, ignored: Array, least: float = SAME) -> Array:
    """For each found object, best first, its labelled one. `likeness` is [found, labelled]."""
    matches, free = np.full(len(likeness), MISSED), np.where(ignored, 0, likeness)
    for row in np.flatnonzero((likeness >= least).any(axis=1)):
        best = free.shape[1] - 1 - free[row, ::-1].argmax()  # COCO gives a tie to the later one
        if free[row, best] >= least:
            matches[row] = best
            free[:, best] = 0
        elif (likeness[row, ignored] >= least).any():
            matches[row] = IGNORED
    return matches


class Precision:
    """Mean average precision over the labelled classes, with a weight for each sample."""

    def __init__(
        self, found: Sequence[Objects], matches: Sequence[Array], labelled: Sequence[Objects]
    ) -> None:
        def columns(each: Sequence[Objects]) -> list[Array]:
            samples = np.repeat(np.arange(len(each)), list(map(len, each)))
            return [samples, np.concatenate([objects.classes for objects in each])]

        samples, classes = columns(found)
        outcomes = np.concatenate(matches)
        order = np.argsort(-np.concatenate([objects.scores for objects in found]), kind="stable")
        order = order[outcomes[order] != IGNORED]
        owners, wanted = columns([objects[~objects.ignored] for objects in labelled])
        self._classes = [
            (samples[own], outcomes[own] >= 0, owners[wanted == index])
            for index in np.unique(wanted)
            for own in [order[classes[order] == index]]
        ]

    def __call__(self, weights: Array) -> Array:
        total, present = np.zeros(len(weights)), np.zeros(len(weights))
        for samples, hits, owners in self._classes:
            wanted = weights[:, owners].sum(axis=1)
            present += wanted > 0
            if hits.any():
                counted = weights[:, samples[: np.flatnonzero(hits)[-1] + 1]]
                right = counted[:, np.flatnonzero(hits)].cumsum(axis=1)
                precision = right / np.maximum(counted.cumsum(axis=1)[:, np.flatnonzero(hits)], 1)
                best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                # Each hit speaks for the levels of recall that it is the first to reach.
                reached = np.searchsorted(_RECALLS, right / np.maximum(wanted, 1)[:, None], "right")
                total += (best * np.diff(reached, axis=1, prepend=0)).sum(axis=1) / len(_RECALLS)
        result: Array = total / np.maximum(present, 1)
        return result
