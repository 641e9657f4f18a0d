"""Reads images with masks, whose pixels are class numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edgeq.errors import UsageError
from edgeq.inputs.images import opened, read_mask, upright_size
from edgeq.model.labels import Labels
from edgeq.samples.files import some_of
from edgeq.samples.samples import Samples

UNLABELLED = 255  # Pascal VOC's and Cityscapes' value for pixels that do not count


def read_masks(
    masks: Mapping[Path, Path], among: Sequence[Path], names: Labels | None, classes: int
) -> Samples:
    """`masks` gives each image's mask. `classes` is how many the model has, or 0."""
    counts = np.zeros(256, np.int64)
    for image, path in masks.items():
        mask = read_mask(path)
        with opened(image) as header:
            height, width = upright_size(header)
        if abs(mask.shape[0] / mask.shape[1] * width / height - 1) > 0.05:
            raise UsageError(
                f"{path} is {mask.shape[1]} x {mask.shape[0]}, and its image is {width} x "
                f"{height}. Give a mask of the same proportions."
            )
        counts += np.bincount(mask.ravel(), minlength=256)
    values = np.arange(256)
    notes = some_of(sorted({*among} - {*masks}), "image(s) with no mask are left out")
    black_and_white = (
        counts[1:UNLABELLED].sum() < counts[UNLABELLED] and not counts[1] > counts[2] * 8
    )
    if black_and_white and (classes == 2 or not counts[1:UNLABELLED].any()):
        values //= 128
    elif counts[UNLABELLED]:
        values[UNLABELLED] = -1
        notes += (f"pixels of value {UNLABELLED} in the masks do not count",)
    values[counts == 0] = -1
    if names and values.max() >= len(names):
        raise UsageError(
            f"The masks hold the value {values.max()}, and the set names {len(names)} classes. "
            "Name every class, the background first."
        )
    return Samples(
        (list(masks),),
        names=names or (),
        masks=list(masks.values()),
        mask_classes=values,
        notes=notes,
        ordered_names=True,
    )
