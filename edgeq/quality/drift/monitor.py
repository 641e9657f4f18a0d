"""Notices when live calls stop looking like the release's samples, without any labels.

About one call in four is kept, as at most 1,024 of its input values and its answer, in a window
of the last 100. Nothing else happens on a call's path. For a reading, each kept call is reduced
to a few features, such as brightness and the class predicted, and each feature is compared with
the samples' by the Kolmogorov-Smirnov distance. An alarm needs a distance that is large, and
that chance alone would give less than once in ten million readings.

A model's task says how its answers are read, with one of these keys:

| Key | The watched output is | Features |
|---|---|---|
| classifier | A score for each class | The best class and its score |
| peaks | [any, rows, columns], with scores in rows `first` to `end` | The same, of the best cell |
| map | [any, classes, columns], or one value a pixel | The commonest class; how much is marked |
| anomaly | A copy of the input | Their mean squared difference |
| none of those | Anything | Its mean |

This file also runs in standalone workers, so it is Python 3.7 and imports nothing of edgeq.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

WINDOW = 100
MOST_VALUES = 1024

_MEAN_GAP = 4
_LEAST_DISTANCE = 0.25
_CHANCE = 1e-7
_FEWEST_CALLS = 25
_MORE_CLIPPED = 0.01  # less clipping than in the samples, or a trace more, does no harm
# How a feature's mean is told to people; the first three describe inputs.
_WORDS = {
    "level": "inputs have a mean of {live:.3g}, against {samples:.3g}",
    "spread": "inputs have a spread of {live:.3g}, against {samples:.3g}",
    "clipped": "{live:.1%} of input values are clipped, against {samples:.1%}",
    "class": "the mix of predicted classes differs from that",
    "confidence": "the top score averages {live:.3g}, against {samples:.3g}",
    "marked": "{live:.1%} of pixels are marked, against {samples:.1%}",
    "anomaly": "the anomaly score averages {live:.3g}, against {samples:.3g}",
    "output": "outputs have a mean of {live:.3g}, against {samples:.3g}",
}


class Monitor:
    """`reference` is what `edgeq.quality.drift.reference.reference` made for this release."""

    def __init__(self, reference: Mapping[str, Any]) -> None:
        self._reference = reference
        self._window: deque[tuple[Any, Any]] = deque(maxlen=WINDOW)
        # Uneven gaps, so that an app which takes turns between cameras has them all looked at.
        chance = random.Random(0)
        self._gaps = itertools.cycle([chance.randint(1, 2 * _MEAN_GAP - 1) for _ in range(251)])
        self._countdown = 1

    def observe(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Call this after every call of the model. It copies what it keeps."""
        self._countdown -= 1
        if not self._countdown:
            self._countdown = next(self._gaps)
            self._window.append(excerpt(self._reference, inputs, outputs))

    def reading(self) -> dict[str, Any] | None:
        """The fields of `edgeq.quality.gating.verdict.Drift`, or None after too few calls."""
        calls = list(self._window.copy())
        if len(calls) < _FEWEST_CALLS:
            return None
        live, known = features(self._reference, calls), self._reference["features"]
        distances = {name: _distance(live[name], np.array(known[name])) for name in live}
        if live["clipped"].mean() < np.mean(known["clipped"]) + _MORE_CLIPPED:
            distances["clipped"] = 0.0
        sizes = 1 / len(calls) + 1 / len(known["level"])
        limit = max(_LEAST_DISTANCE, math.sqrt(math.log(2 * len(live) / _CHANCE) / 2 * sizes))
        reasons = [
            _WORDS[name].format(live=live[name].mean(), samples=np.mean(known[name]))
            + " in the release's samples"
            for name, distance in distances.items()
            if distance > limit
        ]
        of_inputs = [distances.pop(name) for name in ("level", "spread", "clipped")]
        return {
            "inputs": round(max(of_inputs), 3),
            "predictions": round(max(distances.values()), 3),
            "clipped": round(float(live["clipped"].mean()), 4),
            "clipped_in_samples": round(float(np.mean(known["clipped"])), 4),
            "reasons": reasons,
        }


def excerpt(
    layout: Mapping[str, Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> tuple[Any, Any]:
    """What is kept of a call. A classifier's scores are kept whole: their step is 1."""
    x, y = layout["input"], layout["output"]
    kept, values = inputs[x["index"]].ravel()[: x["size"] : x["step"]].copy(), outputs[y["index"]]
    if "peaks" in layout:
        rows, first, end, columns = layout["peaks"]
        return kept, values.reshape(-1, rows, columns)[:, first:end].max(axis=(0, 2))
    if "map" in layout:
        classes, columns, cut = layout["map"]
        step = values.size // classes // MOST_VALUES | 1
        pixels = values.reshape(-1, classes, columns)[::step, :, ::step]
        if classes > 1:
            return kept, pixels.argmax(axis=1).ravel()
        return kept, pixels.flatten() if cut is None else pixels.ravel() > cut
    return kept, values.ravel()[: y["size"] : y["step"]].copy()


def features(layout: Mapping[str, Any], calls: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """For each feature, one number per call."""
    inputs, outputs = (_stacked(side) for side in zip(*calls))
    real_inputs, real_outputs = _real(inputs, layout["input"]), _real(outputs, layout["output"])
    found = {
        "level": real_inputs.mean(axis=1),
        "spread": real_inputs.std(axis=1),
        "clipped": sum(
            ((inputs == end).mean(axis=1) for end in layout["ends"]), np.zeros(len(inputs))
        ),
    }
    if layout.get("classifier") or "peaks" in layout:
        found["class"], found["confidence"] = outputs.argmax(axis=1), real_outputs.max(axis=1)
    elif "map" in layout:
        marked = [row[row > 0].astype(np.int64) for row in outputs]
        found["class"] = np.array([np.bincount(row, minlength=1).argmax() for row in marked])
        found["marked"] = (outputs > 0).mean(axis=1)
    elif layout.get("anomaly"):
        found["anomaly"] = np.square(real_outputs - real_inputs).mean(axis=1)
    else:
        found["output"] = real_outputs.mean(axis=1)
    # Equal calls must tie, however the sums above were ordered.
    return {name: np.nan_to_num(np.float32(values)) for name, values in found.items()}


def _stacked(rows: Sequence[Any]) -> Any:
    """A model that takes any size can leave some rows short."""
    length = max(map(len, rows))
    return np.stack([row if len(row) == length else np.resize(row, length) for row in rows])


def _real(values: Any, tensor: Mapping[str, Any]) -> Any:
    return (values.astype(np.float64) - tensor["zero_point"]) * tensor["scale"]


def _distance(live: Any, known: Any) -> float:
    """The widest gap between two cumulative distributions."""
    live, known = np.sort(live), np.sort(known.astype(np.float32))
    points = np.concatenate([live, known])
    below_live = np.searchsorted(live, points, "right") / len(live)
    below_known = np.searchsorted(known, points, "right") / len(known)
    return float(np.abs(below_live - below_known).max())
