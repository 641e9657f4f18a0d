"""Every other model: its outputs are numbers whose meaning edgeq does not know.

With the layout "autoencoder", the output is a copy of the input, and their mean squared difference
is an anomaly score.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeq.errors import UsageError
from edgeq.inputs.encode import spread_step
from edgeq.model.graph import Array
from edgeq.model.labels import Labels
from edgeq.model.spec import dequantize
from edgeq.tasks.marks import CERTAIN, Changes, Events, Marks, area_under_curve, signed
from edgeq.tasks.prediction import Prediction
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.task import Call, Clues, Match, Task

if TYPE_CHECKING:
    from edgeq.tasks.canvas import Canvas

_SKETCH_VALUES = 1024  # of each output
_APART = 8  # an output of up to this many values may have a different unit for each
_ROUNDING = 0.25  # of how much values vary between samples; twice that for an anomaly score
_NORMAL = {"0", "good", "healthy", "negative", "no", "normal", "ok"}


class Values(Task[list[Array]]):
    """An answer is each output's real values, and after them an autoencoder's anomaly score."""

    name, labelled_with = "values", "classes"

    @classmethod
    def match(cls, clues: Clues) -> Match:
        shapes = [spec.shape for spec in (*clues.inputs, *clues.outputs) if not spec.is_text]
        copies = len(shapes) == 2 == len(clues.inputs) + 1 and shapes[0] == shapes[1]
        layout = "autoencoder" if copies and prod(shapes[0]) > 1 else ""
        return Match(TaskSpec(cls.name, layout), True)

    @property
    def _autoencoder(self) -> bool:
        return self.spec.layout == "autoencoder"

    @property
    def has_score(self) -> bool:
        """Whether an answer comes down to one number, which labels of yes and no can test."""
        return self._autoencoder or sum(prod(spec.shape) for spec in self.outputs) == 1

    def scores(self, names: Sequence[str], classes: Array) -> bool:
        """Whether samples of these classes are for its one number, and not for a classifier."""
        if not (self._autoencoder and len(classes)):
            return self.has_score and bool(len(classes))
        return any(name.lower() in _NORMAL for name in names) if names else classes.max() <= 1

    def class_numbers(self, names: Sequence[str], labels: Labels | None) -> Array:
        """Data sets for anomalies have one normal class, and any number of faults."""
        normal = np.array([name.lower() in _NORMAL for name in names])
        if self._autoencoder and normal.any() and not labels:
            return np.array(~normal, np.int64)
        return super().class_numbers(names, labels)

    def _anomaly(self, call: Call) -> Array:
        given = dequantize(call.inputs[0], self.inputs[0]).astype(np.float32)
        return np.array(np.square(dequantize(call.outputs[0], self.outputs[0]) - given).mean())

    def predict(
        self, call: Call, names: Labels, top: int, threshold: float | None = None
    ) -> Prediction:
        anomaly = float(self._anomaly(call)) if self._autoencoder else None
        return Prediction(self.name, call.outputs, self.outputs, anomaly=anomaly)

    def lines(self, prediction: Prediction) -> list[str]:
        rows = [
            f"{spec.name} {list(output.shape)}: "
            + np.array2string(output.ravel(), 10**6, 4, threshold=12, edgeitems=4)
            for spec, output in zip(self.outputs, prediction.outputs, strict=True)
        ]
        anomaly = prediction.anomaly
        return rows if anomaly is None else [f"anomaly score {anomaly:.4g}", *rows]

    def draw(self, canvas: "Canvas", prediction: Prediction) -> None:
        """An output that is a map, such as depth, is drawn as one."""
        maps = [x for x in map(np.squeeze, prediction.outputs) if x.ndim == 2 and min(x.shape) > 15]
        if not maps:
            raise UsageError("this model's outputs are plain values, which cannot be drawn.")
        canvas.shade(maps[0])

    def watch(self, call: Call) -> dict[str, Any]:
        largest = int(np.argmax([output.size for output in call.outputs]))
        return {"index": largest, "anomaly": self._autoencoder}

    def decode(self, call: Call) -> list[Array]:
        real = list(map(dequantize, call.outputs, self.outputs))
        return [*real, self._anomaly(call)] if self._autoencoder else real

    def sketch(self, answer: list[Array]) -> list[Array]:
        return [x.ravel()[:: spread_step(x.size, _SKETCH_VALUES)].copy() for x in answer]

    def mark(self, answers: Iterable[list[Array]], truths: Iterable[int], top_k: int) -> Marks:
        scores, yes = np.array([a[-1].item() for a in answers]), np.array(list(truths)) == 1
        if yes.all() or not yes.any():
            raise UsageError(
                "A score is tested on samples of both kinds, and these are all of one."
            )
        auc, spread = area_under_curve(scores, yes), np.nan_to_num(scores[~yes]).std() or 1

        def at(cut: float) -> Marks:
            right = (scores > cut) == yes
            margins = signed(
                (np.nan_to_num(abs(scores - cut)) / spread).clip(0, CERTAIN) * (2 * right - 1),
                right,
            )
            labelled = Events(np.arange(len(yes)), yes.astype(np.int64), margins)
            wrong = np.flatnonzero(~right)
            alarms = Events(wrong, (~yes[wrong]).astype(np.int64), -margins[wrong])
            return Marks(len(scores), [auc], labelled, alarms, cut=cut, at=at)

        return at(_best_cut(np.nan_to_num(scores), yes))

    def event_names(self, labels: Labels | None, labelled: bool) -> Labels:
        if labelled:
            return labels or (("normal", "anomaly") if self._autoencoder else ("no", "yes"))
        names = tuple(f'output "{spec.name}"' for spec in self.outputs)
        return (*names, "the anomaly score") if self._autoencoder else names

    def compare(self, old: Sequence[list[Array]], new: Sequence[list[Array]]) -> Changes:
        """Each output is an event, which the new model gives if its values are near enough.

        An output that never varies gives none, since no difference in it could be weighed.
        """
        steps = [*(spec.scale or 0.0 for spec in self.outputs), 0.0]
        columns = zip(zip(*old, strict=True), zip(*new, strict=True), steps, strict=False)
        gaps = np.transpose([_gaps(np.array(a), np.array(b), step) for a, b, step in columns])
        if self._autoencoder:
            gaps[:, -1] /= 2
        with np.errstate(divide="ignore"):
            kept = signed((CERTAIN * np.log2(1 / gaps)).clip(-CERTAIN, CERTAIN), gaps <= 1)
        events = []
        for row, margins in zip(gaps, kept, strict=True):
            weighed = np.flatnonzero(~np.isnan(row))
            events.append((weighed, np.transpose([abs(margins[weighed]), margins[weighed]])))
        return Changes(Events.joined(events, 2))


def _best_cut(scores: Array, yes: Array) -> float:
    """The threshold that an app would choose: it gets the largest share of each kind right."""
    order = np.argsort(scores)
    gains = np.cumsum(np.where(yes, -1 / yes.sum(), 1 / (~yes).sum())[order])[:-1]
    best = int(gains.argmax())
    return float(scores[order[best : best + 2]].mean())


@np.errstate(all="ignore")
def _gaps(old: Array, new: Array, step: float) -> Array:
    """For each sample, how far one output is from the old one's, where 1 is all that is allowed."""
    if old.dtype.kind not in "fc":
        return np.asarray((old != new).mean(axis=1) / _ROUNDING**2)
    errors = np.nan_to_num(np.square(abs(new - old), dtype=np.float64), nan=np.inf)
    errors[(old == new) | (np.isnan(old) & np.isnan(new))] = 0
    spreads = np.nan_to_num(old).var(axis=0, dtype=np.float64)
    if not spreads.any() and (errors <= step**2).all():
        return np.full(len(old), np.nan)
    if old.shape[1] > _APART:
        errors, spreads = errors.mean(axis=1, keepdims=True), spreads.mean()
    allowed = _ROUNDING * np.sqrt(spreads) + 1.01 * step + 1e-6 * np.nanmax(abs(old), initial=1e-9)
    return np.asarray((np.sqrt(errors) / allowed).max(axis=1))
