"""The main scores, against pycocotools and against their definitions."""

import contextlib
import io
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeq.tasks.marks import area_under_curve
from edgeq.tasks.objects import Objects
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.usage import bind

SIZE = np.array([300, 400])
seeds = given(st.integers(0, 2**32))


def random_picture(chance, classes):
    """Labelled objects, and findings that are near, repeated, misnamed or made up."""
    count = chance.integers(1, 6)
    corners = chance.uniform(0, 0.6, (count, 2))
    boxes = np.hstack([corners, corners + chance.uniform(0.1, 0.4, (count, 2))])
    places = chance.uniform(boxes[:, None, :2], boxes[:, None, 2:], (count, 17, 2))
    points = np.dstack([places, chance.random((count, 17)) < 0.7])
    crowds = chance.random(count) < 0.15
    kinds, areas = chance.integers(classes, size=count), chance.uniform(0.02, 0.1, count)
    true = Objects(boxes, kinds, np.ones(count), points, crowds, areas)
    some = true[chance.integers(count, size=chance.integers(8))]
    noise = chance.choice([0.005, 0.02, 0.1], (len(some), 1))
    kinds = np.where(
        chance.random(len(some)) < 0.2, chance.integers(classes, size=len(some)), some.classes
    )
    boxes = some.boxes + noise * chance.uniform(-0.5, 0.5, (len(some), 4))
    points = some.points + noise[..., None] * chance.normal(size=some.points.shape) * (1, 1, 0)
    scores = np.sort(chance.integers(1, 20, len(some)) / 20)[::-1]  # with ties
    return Objects(boxes, kinds, scores, points, aspect=SIZE[1] / SIZE[0]), true


def as_coco(pictures):
    rows = []
    for image, objects in enumerate(pictures):
        for k in range(len(objects)):
            top, left, bottom, right = objects.boxes[k] * np.tile(SIZE, 2)
            points = objects.points[k] * (*SIZE, 2)
            row = {"id": len(rows) + 1, "image_id": image, "category_id": int(objects.classes[k])}
            row |= {"bbox": [left, top, right - left, bottom - top], "score": objects.scores[k]}
            row |= {"keypoints": points[:, [1, 0, 2]].ravel().tolist(), "num_keypoints": 1}
            area = 1 if objects.areas is None else objects.areas[k] * SIZE.prod()
            rows.append(row | {"iscrowd": int(objects.ignored[k]), "area": area})
    coco = pytest.importorskip("pycocotools.coco").COCO()
    images, categories = ([{"id": n} for n in range(count)] for count in (len(pictures), 3))
    coco.dataset = {"images": images, "categories": categories, "annotations": rows}
    coco.createIndex()
    return coco


@pytest.mark.parametrize(("task", "kind"), [("detections", "bbox"), ("poses", "keypoints")])
@settings(max_examples=25)
@seeds
def test_mean_average_precision_is_that_of_pycocotools(task, kind, seed):
    chance = np.random.default_rng(seed)
    found, true = zip(*(random_picture(chance, 3) for _ in range(12)), strict=True)
    marks = bind(TaskSpec(task, "yolov8", 3, 17), (), ()).mark(found, true, 1)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = pytest.importorskip("pycocotools.cocoeval").COCOeval(
            as_coco(true), as_coco(found), kind
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    assert [*marks.figures.values(), marks.main] == pytest.approx(evaluation.stats[:2], abs=1e-9)


@settings(max_examples=10)
@seeds
def test_a_sample_that_weighs_two_counts_as_if_it_were_there_twice(seed):
    chance, task = np.random.default_rng(seed), bind(TaskSpec("detections", "yolov8", 3), (), ())
    pairs = [random_picture(chance, 3) for _ in range(8)]
    for found, _ in pairs:
        found.scores[:] = np.sort(chance.random(len(found)))[::-1]
    weights = chance.integers(3, size=8)
    repeated = [pair for pair, weight in zip(pairs, weights, strict=True) for _ in range(weight)]
    weighted = task.mark(*zip(*pairs, strict=True), 1).scores[0].weighted(weights[None] * 1.0)
    assert weighted == pytest.approx(task.mark(*zip(*repeated, strict=True), 1).main)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=2))
def test_auc_is_the_chance_that_a_yes_outscores_a_no(rows):
    scores, yes = map(np.array, zip(*rows, (0, True), (0, False), strict=True))
    wanted = np.mean([(a > b) + (a == b) / 2 for a, b in product(scores[yes], scores[~yes])])
    assert area_under_curve(scores, yes).weighted(np.ones((1, len(yes)))) == pytest.approx(wanted)


def test_mean_iou_sums_pixels_over_the_samples_at_the_labels_size():
    true = np.array([[0, 0, 1, 1], [0, 0, 1, -1]]), np.array([[2, 2], [2, 0]])
    found = np.array([[0, 1]]), np.array([[2, 1], [2, 2]])
    marks = bind(TaskSpec("mask", "indices"), (), ()).mark(found, true, 1)
    assert marks.main == pytest.approx((4 / 5 + 3 / 4 + 2 / 4) / 3)
