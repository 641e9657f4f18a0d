"""TFLite_Detection_PostProcess: decodes SSD boxes, and drops those that overlap a better one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeq.lowering.program import Value
from edgeq.lowering.rules.arithmetic import real_values
from edgeq.lowering.site import BYTES, Rule, Site
from edgeq.model.boxes import overlaps, suppress
from edgeq.model.graph import Array

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_REQUIRED = (
    *_SCALES,
    *("num_classes", "max_detections", "max_classes_per_detection"),
    *("nms_score_threshold", "nms_iou_threshold"),
)


@dataclass(frozen=True, eq=False)
class Detect:
    anchors: Array  # centre y, centre x, height, width
    scales: Array
    # For inputs that are quantized, the real value of each raw byte.
    box_values: Array | None
    score_values: Array | None
    classes: int
    most: int
    classes_per_box: int
    per_class: int | None  # set for "regular" suppression, which takes each class by itself
    least_score: np.float32
    most_overlap: np.float32

    def __call__(self, encodings: Array, scores: Array) -> tuple[Array, ...]:
        encodings, scores = encodings[0], scores[0, :, -self.classes :]
        with np.errstate(all="ignore"):
            if self.per_class is None:
                anchors, classes, count = self._across_classes(encodings, scores)
            else:
                anchors, classes, count = self._class_by_class(encodings, scores, self.per_class)
            found = (self._boxes(encodings, anchors), classes, self._real(scores[anchors, classes]))
        slots = self.most * self.classes_per_box
        results = tuple(np.zeros((1, slots, *part.shape[1:]), np.float32) for part in found)
        for result, part in zip(results, found, strict=True):
            result[0, : len(part)] = part
        return (*results, np.array([count], np.float32))

    def _across_classes(self, encodings: Array, scores: Array) -> tuple[Array, Array, int]:
        kept = self._suppress(encodings, scores.max(axis=1), self.most)
        best = np.argsort(-self._real(scores[kept]), kind="stable")[:, : self.classes_per_box]
        return kept.repeat(best.shape[1]), best.ravel(), len(kept)

    def _class_by_class(
        self, encodings: Array, scores: Array, most: int
    ) -> tuple[Array, Array, int]:
        order = np.arange(self.classes)[::-1]  # the reference puts the later class first in a tie
        kept = [self._suppress(encodings, scores[:, k], most) for k in order]
        anchors, classes = np.concatenate(kept), order.repeat([*map(len, kept)])
        best = np.argsort(-self._real(scores[anchors, classes]), kind="stable")[: self.most]
        return anchors[best], classes[best], len(best)

    def _suppress(self, encodings: Array, scores: Array, most: int) -> Array:
        """The best anchors, in order, whose boxes overlap no better one that was kept."""
        passing = np.flatnonzero(self._real(scores) >= self.least_score)
        keys = ~scores[passing] if self.score_values is not None else -scores[passing]

        def clashes(anchors: Array) -> Any:
            boxes = self._boxes(encodings, anchors)
            return overlaps(boxes, boxes) > self.most_overlap

        return suppress(passing[np.argsort(keys, kind="stable")], clashes, most)

    def _boxes(self, encodings: Array, chosen: Array) -> Array:
        """Top, left, bottom and right."""
        steps, anchors = _looked_up(self.box_values, encodings[chosen, :4]), self.anchors[chosen]
        offsets = steps / self.scales
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def _real(self, scores: Array) -> Array:
        return _looked_up(self.score_values, scores)


def _looked_up(values: Array | None, x: Array) -> Array:
    return x if values is None else values.take(x.view(np.uint8))


def _byte_values(site: Site, position: int, x: Value) -> Any:
    if not x.is_byte:
        return None
    every = np.arange(256, dtype=np.uint8).view(x.dtype)
    return real_values(*site.scale(site.tensor(position)), every)


def postprocess(site: Site) -> tuple[Value, ...]:
    types, options = (*BYTES, "float32"), site.options
    encodings, scores = site.input(0, types, rank=3), site.input(1, types, rank=3)
    anchors = site.constant(2, types, rank=2)
    for name in _REQUIRED:
        site.require(np.isfinite(options.get(name, np.nan)), f"its option {name} is missing")
    classes, most, per_box = (int(options[name]) for name in _REQUIRED[4:7])
    per_class = options.get("detections_per_class", 100) if options.get("use_regular_nms") else None
    site.require(
        min(classes, most, per_box, *(options[name] for name in _SCALES)) > 0
        and (per_class is None or per_class >= 1)
        and 0 < options["nms_iou_threshold"] <= 1,
        "a count, scale or threshold among its options is out of range",
    )
    site.require(
        encodings.shape[:2] == scores.shape[:2] == (1, len(anchors))
        and encodings.shape[2] >= anchors.shape[1] == 4
        and scores.shape[2] - classes in (0, 1),
        f"boxes {list(encodings.shape)}, scores {list(scores.shape)} and anchors "
        f"{list(anchors.shape)} do not fit one image and {classes} classes",
    )
    detect = Detect(
        _looked_up(_byte_values(site, 2, Value.constant(anchors)), anchors).astype(np.float64),
        np.array([options[name] for name in _SCALES], np.float32).astype(np.float64),
        _byte_values(site, 0, encodings),
        _byte_values(site, 1, scores),
        *(classes, most, per_box, per_class),
        np.float32(options["nms_score_threshold"]),
        np.float32(options["nms_iou_threshold"]),
    )
    shapes = [(1, most * per_box, 4), (1, most * per_box), (1, most * per_box), (1,)]
    return site.emit_several(
        detect, [encodings, scores], [site.value(s, np.float32) for s in shapes]
    )


RULES: dict[str, Rule] = {"TFLite_Detection_PostProcess": postprocess}
