"""Boxes as rows of top, left, bottom and right: how they overlap, and which to keep."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgeq.model.graph import Array

_BATCH = 64  # candidates compared at a time; the first batch usually fills the result


def areas(boxes: Array) -> Any:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(these: Array, those: Array) -> Any:
    """The area that each pair shares, as [these, those]."""
    a, b = these.T[:, :, None], np.ascontiguousarray(those.T)[:, None]
    height, width = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    return height * width


def overlaps(these: Array, those: Array) -> Any:
    """Intersection over union, as [these, those]. It is NaN for two boxes with no area."""
    shared = intersections(these, those)
    with np.errstate(all="ignore"):
        return shared / (areas(these)[:, None] + areas(those) - shared)


def suppress(order: Array, clashes: Callable[[Array], Array], most: int) -> Array:
    """Up to `most` of the candidates, which come best first, that clash with none already kept.

    `clashes` takes some candidates and says so for each pair of them.
    """
    kept = order[:0]
    for start in range(0, len(order), _BATCH):
        rivals = np.concatenate([kept, order[start : start + _BATCH]])
        pairs = clashes(rivals)
        chosen = list(range(len(kept)))
        beaten = pairs[chosen].any(axis=0)
        for k in range(len(kept), len(rivals)):
            if not beaten[k]:
                chosen.append(k)
                if len(chosen) == most:
                    return np.take(rivals, chosen)
                beaten |= pairs[k]
        kept = rivals[chosen]
    return kept
