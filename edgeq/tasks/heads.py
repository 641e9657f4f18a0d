"""The layouts in which detectors and pose models hold their objects, and how to read each.

| Layout | Outputs |
|---|---|
| ssd | Boxes, classes, scores and a count, in any order |
| yolov5 | [1, cells, 5 + classes]: centre, size, objectness, a score for each class |
| yolov8 | [1, 4 + classes + points, cells], as YOLO11's are too |
| yolov8-rows | The same with the last two axes exchanged |
| end-to-end | [1, objects, 6 + points]: corners, score, class; YOLO26, or an export with `nms` |
| fomo | [1, rows, columns, 1 + classes]: a softmax for each cell, background first |
| movenet | [1, 1, 17, 3]: y, x and score for each point of one person |
| movenet-multi | [1, 6, 56]: the same for each of six people, then a box and a score |

Scores are compared as they are stored, so only the few cells that pass are dequantized.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from edgeq.model.boxes import overlaps, suppress
from edgeq.model.graph import Array
from edgeq.model.spec import TensorSpec, dequantize
from edgeq.tasks.objects import Objects
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.task import Clues, Match, Task

_STRIDES = ((8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (16, 32))
_MASK_COEFFICIENTS = 32  # that a YOLO for instance masks has after its scores
_MOST_CANDIDATES = 3000
_IN_PIXELS = 4  # a coordinate over this is no share of the input


class Head(NamedTuple):
    read: Callable[[Task[Objects], Sequence[Array], float, int], Objects]  # least score, most found
    acts_at: float  # the score from which its makers' own tools show an object
    sifted: bool = False  # the model has already dropped its weak and repeated boxes


def match_yolo(clues: Clues) -> Match | None:
    """Any of YOLO's heads, for boxes or for poses."""
    lists = [spec for spec in clues.outputs if len(spec.shape) == 3 and spec.shape[0] == 1]
    prototypes = [spec for spec in clues.outputs if len(spec.shape) == 4]
    export, image = clues.ultralytics, clues.inputs[0].image_shape
    if not image or len(lists) != 1 or len(clues.outputs) != 1 + len(prototypes[:1]):
        return None
    if export and export.task not in ("detect", "pose", "segment"):
        return None
    cells = {sum(ceil(image[0] / s) * ceil(image[1] / s) for s in some) for some in _STRIDES}
    (_, rows, columns), spare = lists[0].shape, _MASK_COEFFICIENTS * len(prototypes)
    named, points = len(clues.labels or ()), export.points if export else 0
    if columns in cells and rows > 4 + spare:
        layout, classes, certain = "yolov8", rows - 4 - spare, True
        beyond_box = clues.ending.parts[2 if clues.ending.parts[:2] == (2, 2) else 1 :]
        if export:
            classes = named
        elif len(beyond_box) == 2 and not spare:
            classes, points, certain = beyond_box[0], beyond_box[1] // 3, beyond_box[1] % 3 == 0
        elif rows == 56 and not beyond_box and named != classes:
            classes, points = 1, 17
    elif rows % 3 == 0 and rows // 3 in cells and columns > 5 + spare:
        layout, classes, certain = "yolov5", columns - 5 - spare, True
    elif rows in cells and columns > 4 + spare:  # YOLOX has this shape too, and another meaning
        classes = named if export else columns - 4 - spare
        layout, certain = "yolov8-rows", named == classes
    elif columns - spare - 6 in (2 * points, 3 * points):
        layout, classes, certain = "end-to-end", named * bool(export), bool(export) or rows == 300
    else:
        return None
    width = rows if layout == "yolov8" else columns
    if layout.startswith("yolov8") and width - spare - 4 - classes not in (2 * points, 3 * points):
        return None
    name = "poses" if points else "detections"
    return Match(TaskSpec(name, layout, classes, points, "letterbox", pixel_std=255), certain)


def main_output(outputs: Sequence[Array]) -> int:
    """Which output has the boxes, if there is one of masks beside it."""
    return int(np.argmin([output.ndim for output in outputs]))


def _stored(least: float, spec: TensorSpec) -> float:
    """What a stored score must reach for the real one to reach `least`."""
    if spec.scale is None:
        return least
    return min(ceil(least / spec.scale - 1e-6) + spec.zero_point, np.iinfo(spec.dtype).max)


def _as_shares(xy: Array, task: Task[Objects], in_pixels: bool) -> Any:
    """Pairs of x and y along the last axis, as y and x from 0 to 1."""
    height, width, _ = task.inputs[0].image_shape or (1, 1, 1)
    return xy[..., ::-1] / (height, width) if in_pixels else xy[..., ::-1]


def _points(rows: Array, task: Task[Objects]) -> Any:
    if not task.spec.points:
        return None
    values = rows.reshape(len(rows), task.spec.points, rows.shape[1] // task.spec.points)
    scores = values[..., 2:] if values.shape[2] == 3 else np.ones_like(values[..., :1])
    in_pixels = values[..., :2].max(initial=0) > _IN_PIXELS
    return np.concatenate([_as_shares(values[..., :2], task, in_pixels), scores], axis=2)


def _yolo(task: Task[Objects], outputs: Sequence[Array], least: float, most: int) -> Objects:
    position, layout, count = main_output(outputs), task.spec.layout, task.spec.classes
    cells, spec = outputs[position][0], task.outputs[position]
    cells, first = cells if layout == "yolov8" else cells.T, 5 if layout == "yolov5" else 4
    peaks = cells[4] if layout == "yolov5" else cells[4 : 4 + count].max(axis=0)
    rows = dequantize(cells[:, np.flatnonzero(peaks >= _stored(least, spec))].T, spec)
    classes = rows[:, first : first + count].argmax(axis=1)
    scores = rows[np.arange(len(rows)), first + classes]
    if layout == "yolov5":
        scores = scores * rows[:, 4]
    order = np.argsort(-scores, kind="stable")[: min((scores >= least).sum(), _MOST_CANDIDATES)]
    # The last cell is at the right edge, which shows the unit even in an empty picture.
    in_pixels = dequantize(cells[0, -1:], spec)[0] > _IN_PIXELS
    centres, sizes = (_as_shares(rows[:, k : k + 2], task, in_pixels) for k in (0, 2))
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    limit = 0.45 if layout == "yolov5" else 0.7  # as Ultralytics has them

    def clashes(some: Array) -> Any:
        alike = classes[some, None] == classes[some]
        return alike & (overlaps(boxes[some], boxes[some]) > limit)

    kept = suppress(order, clashes, most)
    points = _points(rows[kept, first + count :], task)
    return Objects(boxes[kept], classes[kept], scores[kept], points)


def _end_to_end(task: Task[Objects], outputs: Sequence[Array], least: float, most: int) -> Objects:
    position = main_output(outputs)
    rows = dequantize(outputs[position][0], task.outputs[position])
    in_pixels = rows[:, :4].max() > _IN_PIXELS
    rows = rows[_best(rows[:, 4], least, most)]
    boxes = _as_shares(rows[:, :4].reshape(-1, 2, 2), task, in_pixels).reshape(-1, 4)
    return Objects(boxes, _whole(rows[:, 5]), rows[:, 4], _points(rows[:, 6:], task))


def ssd_positions(outputs: Sequence[Array]) -> tuple[int, int, int, int]:
    """Where the boxes, classes, scores and count are among real outputs.

    Classes and scores have the same shape, and exporters disagree on their order. Classes are
    whole numbers. If both are, the order of TF1 (boxes first) or TF2 (scores first) decides.
    """
    count, first, second, boxes = sorted(range(4), key=lambda k: outputs[k].ndim)
    whole = [bool((outputs[k] == np.rint(outputs[k])).all()) for k in (first, second)]
    classes_first = whole[0] if whole[0] != whole[1] else boxes == 0
    return (boxes, first, second, count) if classes_first else (boxes, second, first, count)


def _ssd(task: Task[Objects], outputs: Sequence[Array], least: float, most: int) -> Objects:
    real = list(map(dequantize, outputs, task.outputs))
    boxes, classes, scores, count = (real[k][0] for k in ssd_positions(real))
    kept = _best(scores[np.arange(len(scores)) < count], least, most)
    return Objects(boxes[kept], _whole(classes[kept]), scores[kept])


def _fomo(task: Task[Objects], outputs: Sequence[Array], least: float, most: int) -> Objects:
    """Cells of one class that touch are one object. A weak one beside a strong one is dropped."""
    grid = dequantize(outputs[0][0], task.outputs[0])[..., 1:]
    cells = np.argwhere(grid >= least)
    cells = cells[_best(grid[tuple(cells.T)], least, _MOST_CANDIDATES)].tolist()
    unclaimed = {(y, x, k): grid[y, x, k] >= task.acts_at for y, x, k in cells}  # and if strong
    rows = []
    for y, x, k in cells:
        if (strong := unclaimed.pop((y, x, k), None)) is None:
            continue
        group = [(y, x)]
        for row, column in group:  # it grows on the way
            around = product(range(row - 1, row + 2), range(column - 1, column + 2))
            group += [near for near in around if unclaimed.pop((*near, k), None) == strong]
        rows.append([*np.min(group, axis=0), *np.max(group, axis=0) + 1, k, grid[y, x, k]])
    found = np.reshape(rows[:most], (-1, 6))
    return Objects(found[:, :4] / (grid.shape[:2] * 2), _whole(found[:, 4]), found[:, 5])


def _movenet(task: Task[Objects], outputs: Sequence[Array], least: float, most: int) -> Objects:
    people = dequantize(outputs[0], task.outputs[0]).reshape(outputs[0].shape[1], -1)
    points = people[:, :51].reshape(-1, 17, 3)
    boxes, scores = people[:, 51:55], people[:, -1]
    if people.shape[1] == 51:
        boxes = np.hstack([points[..., :2].min(axis=1), points[..., :2].max(axis=1)])
        scores = points[..., 2].mean(axis=1)
    return Objects(boxes, np.zeros(len(boxes), int), scores, points)[_best(scores, least, most)]


def _best(scores: Array, least: float, most: int) -> Array:
    return np.argsort(-scores, kind="stable")[: min((scores >= least).sum(), most)]


def _whole(classes: Array) -> Array:
    return np.asarray(np.rint(np.nan_to_num(classes)).clip(0, 2**31), np.int64)


HEADS = {
    "ssd": Head(_ssd, 0.4, sifted=True),
    "yolov5": Head(_yolo, 0.25),
    "yolov8": Head(_yolo, 0.25),
    "yolov8-rows": Head(_yolo, 0.25),
    "end-to-end": Head(_end_to_end, 0.25),
    "fomo": Head(_fomo, 0.5),
    "movenet": Head(_movenet, 0.25, sifted=True),
    "movenet-multi": Head(_movenet, 0.25),
}
