"""Pose models: detectors whose objects also have points. `heads` lists the layouts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgeq.errors import UsageError
from edgeq.model.boxes import areas
from edgeq.model.labels import Labels
from edgeq.tasks.detections import Detections
from edgeq.tasks.heads import match_yolo
from edgeq.tasks.marks import Marks
from edgeq.tasks.objects import Objects
from edgeq.tasks.prediction import Point, Pose, Prediction
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.task import Call, Clues, Match, label_of

if TYPE_CHECKING:
    from edgeq.tasks.canvas import Canvas

# COCO's 17 points run from the nose to the ankles, left before right. How far its annotators
# disagreed on each is the unit of error.
_SPREADS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_OUTLINE_OF_BOX = 0.53  # the usual share that a person fills, for labels that give no area
_SEEN = 0.3  # a point's score
_MOVENETS = {(1, 1, 17, 3): "movenet", (1, 6, 56): "movenet-multi"}


class Poses(Detections):
    name = "poses"

    @classmethod
    def match(cls, clues: Clues) -> Match | None:
        if len(clues.outputs) == 1 and (layout := _MOVENETS.get(clues.outputs[0].shape)):
            return Match(TaskSpec(cls.name, layout, 1, 17, "black-letterbox"), True)
        yolo = match_yolo(clues)
        return yolo if yolo and yolo.spec.points else None

    def class_names(self, labels: Labels | None) -> Labels:
        human = (self.spec.classes, self.spec.points) == (1, 17)
        return super().class_names(labels) or (("person",) if human else ())

    def predict(
        self, call: Call, names: Labels, top: int, threshold: float | None = None
    ) -> Prediction:
        found = self._objects(call, threshold)
        assert found.points is not None
        columns = (found.classes, found.scores, found.boxes, found.points)
        poses = tuple(
            Pose(k, label_of(names, k), score, tuple(box), tuple(Point(*p) for p in points))
            for k, score, box, points in zip(*(c.tolist() for c in columns), strict=True)
        )
        return Prediction(self.name, call.outputs, self.outputs, poses=poses)

    def lines(self, prediction: Prediction) -> list[str]:
        rows = super().lines(prediction)
        for position, pose in enumerate(prediction.poses):
            seen = sum(point.score >= _SEEN for point in pose.points)
            rows[position] += f"  {seen} of {len(pose.points)} points"
        return rows

    def draw(self, canvas: "Canvas", prediction: Prediction) -> None:
        super().draw(canvas, prediction)
        for pose in prediction.poses:
            seen = {k: point for k, point in enumerate(pose.points) if point.score >= _SEEN}
            canvas.skeleton(seen, _LIMBS if len(pose.points) == 17 else ())

    def _likeness(self, found: Objects, wanted: Objects) -> Any:
        """COCO's object keypoint similarity, or the boxes' overlap where no point is labelled."""
        by_box = super()._likeness(found, wanted)
        if wanted.points is None or found.points is None:
            return by_box
        count = self.spec.points
        spreads = _SPREADS if count == 17 else np.full(count, 1 / count)
        gaps = (found.points[:, None, :, :2] - wanted.points[:, :, :2]) * (1, found.aspect)
        sizes = _OUTLINE_OF_BOX * areas(wanted.boxes) if wanted.areas is None else wanted.areas
        units = 8 * spreads**2 * (sizes[:, None] * found.aspect + 1e-12)
        seen = wanted.points[..., 2] >= _SEEN
        total = (np.exp(-np.square(gaps).sum(axis=3) / units) * seen).sum(axis=2)
        return np.where(seen.any(axis=1), total / np.maximum(seen.sum(axis=1), 1), by_box)

    def _score_name(self, labelled: Sequence[Objects]) -> str:
        return "mAP" if labelled[0].points is None else "keypoint mAP"

    def mark(self, answers: Iterable[Objects], truths: Iterable[Objects], top_k: int) -> Marks:
        return super().mark(answers, list(map(self._testable, truths)), top_k)

    def _testable(self, truth: Objects) -> Objects:
        """As in COCO, an object with none of its points labelled is ignored."""
        if truth.points is None:
            return truth
        if truth.points.shape[1] != self.spec.points:
            raise UsageError(
                f"The samples have {truth.points.shape[1]} points for each object, and the model "
                f"gives {self.spec.points}. Give samples that are labelled as it was trained."
            )
        return replace(truth, crowds=truth.ignored | ~truth.points[..., 2].any(axis=1))
