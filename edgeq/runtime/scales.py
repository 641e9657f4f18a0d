"""Converts arrays that were quantized for one release of a model into another's terms.

A recalibrated release has other scales, and perhaps another normalisation. An app that quantizes
for itself cannot know, so its arrays are converted on the way in and out.

Scales are given as in the socket's greeting: `inputs` and `outputs`, with `mean` and `std` for the
first input. This file also runs in the Edge TPU worker, so it is Python 3.7 and imports nothing of
edgeq.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

Convert = Callable[[Any], Any]


def scales_of(runner: Any) -> dict[str, Any]:
    normalisation = runner.normalisation
    return {
        "inputs": [spec.to_json() for spec in runner.inputs],
        "outputs": [spec.to_json() for spec in runner.outputs],
        "mean": normalisation and list(normalisation.mean),
        "std": normalisation and list(normalisation.std),
    }


def conversions(source: Mapping[str, Any], target: Mapping[str, Any], side: str) -> list[Convert]:
    """One for each of the "inputs" or "outputs". The tensors' shapes are the same."""
    found = []
    for position, (old, new) in enumerate(zip(source[side], target[side])):
        factor, offset = np.ones(1), np.zeros(1)
        if side == "inputs" and position == 0 and source["std"] and target["std"]:
            factor = np.divide(source["std"], target["std"])
            offset = np.subtract(source["mean"], target["mean"]) / target["std"]
        if len(old["shape"]) == 4 and old["shape"][3] not in (1, 3, 4):  # channels come first
            factor, offset = factor.reshape(-1, 1, 1), offset.reshape(-1, 1, 1)
        factor = factor * (old["scale"] or 1) / (new["scale"] or 1)
        offset = offset / (new["scale"] or 1) + new["zero_point"] - factor * old["zero_point"]
        found.append(_linear(factor, offset, np.dtype(old["dtype"]), np.dtype(new["dtype"])))
    return found


def unchanged(array: Any) -> Any:
    return array


def _linear(factor: Any, offset: Any, old: Any, new: Any) -> Convert:
    if old == new and (factor == 1).all() and not offset.any():
        return unchanged

    def convert(array: Any) -> Any:
        values = (array * factor + offset).reshape(array.shape)
        if new.kind in "iu":
            values = np.rint(values).clip(np.iinfo(new).min, np.iinfo(new).max)
        return values.astype(new)

    if old.itemsize > 1 or offset.size > 1:
        return convert
    table = convert(np.arange(256, dtype=np.uint8).view(old).reshape(-1, 1, 1)).ravel()
    return lambda array: table.take(array.view(np.uint8))
