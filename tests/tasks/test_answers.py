"""From outputs to what `predict` gives, for each layout."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import edgeq
from edgeq.inputs.framing import WHOLE, Framing
from edgeq.model.spec import TensorSpec
from edgeq.tasks.canvas import Canvas
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.task import Call
from edgeq.tasks.usage import bind
from tests.support import scenes

SOURCE = TensorSpec("x", (1, 100, 200, 3), np.dtype("float32"))


def predict(spec, *outputs, labels=None, framing=WHOLE, inputs=(), scale=None, **options):
    arrays = [np.asarray(y, np.float32) if isinstance(y, list) else y for y in outputs]
    specs = [TensorSpec("y", y.shape, y.dtype, scale) for y in arrays]
    task = bind(spec, [replace(SOURCE, shape=inputs[0].shape) if inputs else SOURCE], specs)
    names = task.class_names(labels)
    prediction = task.predict(Call(inputs, arrays, framing), names, 5, **options)
    json.dumps(prediction.to_json(), allow_nan=False)
    assert task.lines(prediction)
    if spec.name != "values":
        canvas = Canvas(Image.new("RGB", (40, 30)))
        task.draw(canvas, prediction)
        assert canvas.picture.getbbox() or not prediction.best
    return prediction


def found(prediction):
    every = prediction.detections or prediction.poses
    return [(d.label, round(d.score, 3), *np.round(d.box, 3)) for d in every]


def test_classes_come_best_first_with_real_scores():
    spec, scores = TaskSpec("classes", "probabilities", 3), np.array([[64, 0, 192]], np.uint8)
    prediction = predict(spec, scores, labels=("a", "b", "c"), scale=1 / 256)
    assert [(c.label, c.score) for c in prediction.classes] == [("c", 0.75), ("a", 0.25), ("b", 0)]
    assert (prediction.label, prediction.outputs[0].tolist()) == ("c", [[0.25, 0, 0.75]])


@pytest.mark.parametrize(("layout", "score"), [("probability", 0.75), ("logit", np.log(3))])
def test_one_score_names_the_second_of_two_classes(layout, score):
    prediction = predict(TaskSpec("classes", layout, 2), [[score]], labels=("empty", "full"))
    assert [(c.label, round(c.score, 5)) for c in prediction.classes] == [
        ("full", 0.75),
        ("empty", 0.25),
    ]
    assert predict(TaskSpec("classes", layout, 2), [[-0.1]], labels=("dog",)).label == "not dog"


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 2, 1, 0)])
@pytest.mark.parametrize("labels", [("cat", "dog"), ("???", "cat", "dog")])
def test_ssds_outputs_are_read_in_any_order(order, labels):
    boxes = [[0, 0, 0.5, 0.5], [0.25, -0.5, 1, 1], [0, 0, 0, 0]]
    parts = [np.float32([v]) for v in (boxes, [0, 1, 0], [0.125, 0.75, 0], 2)]
    prediction = predict(
        TaskSpec("detections", "ssd", 2), *(parts[i] for i in order), labels=labels
    )
    assert found(prediction) == [("dog", 0.75, 0.25, 0, 1, 1), ("cat", 0.125, 0, 0, 0.5, 0.5)]


# Centre x, centre y, width, height, and two scores.
CELLS = np.array(
    [
        [0.25, 0.5, 0.3, 0.2, 0.9, 0.1],
        [0.26, 0.5, 0.3, 0.2, 0.8, 0.1],  # the same cat again
        [0.25, 0.5, 0.3, 0.2, 0.1, 0.5],  # a dog in its place is no repeat
        [0.9, 0.9, 0.1, 0.1, 0.2, 0.0],  # too weak
    ],
    np.float32,
)
PETS = [("cat", 0.9, 0.4, 0.1, 0.6, 0.4), ("dog", 0.5, 0.4, 0.1, 0.6, 0.4)]


@pytest.mark.parametrize(
    "unit", [(1, 1, 1, 1, 1, 1), (200, 100, 200, 100, 1, 1)], ids=["shares", "pixels"]
)
@pytest.mark.parametrize("layout", ["yolov8", "yolov8-rows", "yolov5", "end-to-end"])
def test_every_yolo_gives_the_same_objects(layout, unit):
    cells = CELLS * np.float32(unit)
    corners = np.hstack([cells[:, :2] - cells[:, 2:4] / 2, cells[:, :2] + cells[:, 2:4] / 2])
    output = {
        "yolov8": cells.T,
        "yolov8-rows": cells,
        "yolov5": np.column_stack([cells[:, :4], [0.95] * 4, cells[:, 4:] / 0.95]),
        "end-to-end": np.column_stack([corners, CELLS[:, 4:].max(1), CELLS[:, 4:].argmax(1)])[
            [2, 3, 0]
        ],
    }[layout][None]
    spec = TaskSpec("detections", layout, 2)
    assert found(predict(spec, output, labels=("cat", "dog"))) == PETS
    assert len(predict(spec, output, threshold=0.15).detections) == 3
    assert predict(spec, output, threshold=0.95).detections == ()


def test_fomo_joins_neighbouring_cells_of_one_class():
    grid = np.zeros((1, 4, 8, 3), np.float32)
    grid[0, 1, 2:4, 1], grid[0, 2, 4, 1], grid[0, 1, 4, 2], grid[0, 3, 0, 1] = 0.6, 0.8, 0.7, 0.4
    prediction = predict(TaskSpec("detections", "fomo", 2), grid, labels=("background", "a", "b"))
    assert found(prediction) == [
        ("a", 0.8, 0.25, 0.25, 0.75, 0.625),
        ("b", 0.7, 0.25, 0.5, 0.5, 0.625),
    ]


def test_points_come_back_in_the_pictures_coordinates():
    framing = Framing.of((50, 50), (100, 200), "letterbox")  # it fills the middle half
    yolo = [[[0.5], [0.5], [0.25], [0.5], [0.9], [0.625], [0.2], [0.7]]]
    (pose,) = predict(TaskSpec("poses", "yolov8", 1, 1), yolo, framing=framing).poses
    assert pose.box == pytest.approx((0.25, 0.25, 0.75, 0.75))
    assert (pose.points[0].x, pose.points[0].y, pose.points[0].score) == pytest.approx(
        (0.75, 0.2, 0.7)
    )
    movenet = np.tile(np.float32([0.2, 0.625, 0.7]), (1, 1, 17, 1))
    (pose,) = predict(TaskSpec("poses", "movenet", 1, 17), movenet, framing=framing).poses
    assert (pose.label, pose.points[16].x, pose.points[16].y) == (
        "person",
        0.75,
        pytest.approx(0.2),
    )


@given(st.integers(0, 1000), st.sampled_from([1, 2, 5]))
def test_a_yolo_needs_no_flag_and_its_boxes_lie_on_the_picture(seed, zoom):
    pixels, boxes = scenes.scene(seed)
    runner = edgeq.load(scenes.toy_yolo(), "numpy")
    prediction = runner.predict(pixels.repeat(zoom, 0).repeat(zoom, 1))
    size = (scenes.HEIGHT, scenes.WIDTH) * 2
    got = {(d.label, *np.round(np.multiply(d.box, size))) for d in prediction.detections}
    assert got == {
        (scenes.NAMES[k], top, left, bottom, right) for k, left, top, right, bottom in boxes
    }


def test_a_yolo_takes_pixels_real_values_and_stored_values_alike():
    runner, pixels = edgeq.load(scenes.toy_yolo(), "numpy"), scenes.scene(0)[0][:64, :64].copy()
    pixels[:8, :8] = 255, 0, 0
    forms = pixels, pixels.astype(np.float32), pixels / 255, (pixels ^ 128).view(np.int8)
    first, *others = (runner.predict(form).detections for form in forms)
    assert first and others == [first] * 3


def test_masks_from_indices_scores_and_probabilities():
    wanted = np.zeros((16, 16), np.int64)
    wanted[:4] = 1
    scores = np.eye(2, dtype="f")[wanted]
    for layout, array in {
        "indices": wanted,
        "scores": scores,
        "scores-first": scores.transpose(2, 0, 1),
        "probability": wanted[..., None] * 0.4 + 0.3,
        "logit": wanted[..., None] * 0.2 - 0.1,
    }.items():
        prediction = predict(TaskSpec("mask", layout, 2), array[None], labels=("bird",))
        assert np.array_equal(prediction.mask, wanted)
        assert [(c.label, c.score) for c in prediction.classes] == [
            ("background", 0.75),
            ("bird", 0.25),
        ]


def test_values_are_what_json_can_hold_and_an_autoencoder_has_a_score():
    assert predict(TaskSpec("values"), [[np.nan]]).to_json() == {
        "task": "values",
        "outputs": [[[None]]],
    }
    copy = predict(TaskSpec("values", "autoencoder"), [[1, 2]], inputs=[np.float32([[1, 5]])])
    assert copy.anomaly == copy.to_json()["anomaly"] == 4.5
