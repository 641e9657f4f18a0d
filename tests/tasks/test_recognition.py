"""Which task a model has, from what it shows."""

import io
import zipfile

import numpy as np
import pytest

import edgeq
from edgeq.errors import UsageError
from edgeq.model.ending import Ending
from edgeq.model.metadata import Ultralytics
from edgeq.model.spec import TensorSpec
from edgeq.tasks.task import Clues
from edgeq.tasks.usage import as_unstated, recognise
from tests.support import scenes
from tests.support.numbered import CLASSES, numbered, sample

IMAGE, FLOATS = (1, 320, 320, 3), np.dtype("float32")
CELLS = 1600 + 400 + 100


def clues(*outputs, source=IMAGE, last="CONV_2D", parts=(), export=None, labels=0):
    specs = [TensorSpec("y", *(o if isinstance(o[0], tuple) else (o, FLOATS))) for o in outputs]
    names = tuple(f"n{k}" for k in range(labels)) or None
    ultralytics = export and Ultralytics(*export)
    return Clues(
        [TensorSpec("x", source, FLOATS)], specs, Ending(last, parts=parts), ultralytics, names
    )


JOINED = {"last": "CONCATENATION"}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (clues((1, 10), last="SOFTMAX"), "classes (probabilities, 10 classes)"),
        (clues((1, 1000)), "classes (logits, 1,000 classes)"),
        (clues((1, 7), labels=7), "classes (logits, 7 classes)"),
        (clues((1, 1), last="LOGISTIC"), "classes (probability, 2 classes)"),
        (clues((1, 5), export=("classify",), labels=5), "classes (logits, 5 classes, crop)"),
        (
            clues((1, 84, CELLS), **JOINED, parts=(2, 2, 80)),
            "detections (yolov8, 80 classes, letterbox)",
        ),
        (
            clues((1, 56, CELLS), **JOINED, parts=(4, 52)),
            "detections (yolov8, 52 classes, letterbox)",
        ),
        (
            clues((1, 56, CELLS), **JOINED, parts=(4, 1, 51)),
            "poses (yolov8, 1 class, 17 points, letterbox)",
        ),
        (
            clues((1, 13, CELLS), export=("pose", 4), labels=1),
            "poses (yolov8, 1 class, 4 points, letterbox)",
        ),
        (
            clues((1, 39, CELLS), (1, 80, 80, 32), export=("segment",), labels=3),
            "detections (yolov8, 3 classes, letterbox)",
        ),
        (clues((1, 3 * CELLS, 6)), "detections (yolov5, 1 class, letterbox)"),
        (clues((1, 300, 6)), "detections (end-to-end, letterbox)"),
        (clues((1, 10, 4), (1, 10), (1, 10), (1,)), "detections (ssd)"),
        (clues((1, 40, 40, 3), last="SOFTMAX"), "detections (fomo, 2 classes)"),
        (clues((1, 1, 17, 3)), "poses (movenet, 1 class, 17 points, black-letterbox)"),
        (clues(((1, 320, 320), np.dtype("int64"))), "mask (indices)"),
        (clues((1, 320, 320, 21)), "mask (scores, 21 classes)"),
        (clues((1, 320, 320, 1), last="LOGISTIC"), "mask (probability, 2 classes)"),
        (clues((1, 640), source=(1, 640)), "values (autoencoder)"),
        (clues(IMAGE, last="LOGISTIC"), "values (autoencoder)"),
    ],
)
def test_a_task_is_found_where_there_is_no_doubt(given, wanted):
    assert str(recognise(given).spec) == wanted


@pytest.mark.parametrize(
    "given",
    [
        pytest.param(clues((1, 4)), id="regressor"),
        pytest.param(clues((1, 4), last="LOGISTIC"), id="bounded regressor"),
        pytest.param(clues((1, 1)), id="one number"),
        pytest.param(clues((1, 1280), last="L2_NORMALIZATION"), id="embedding"),
        pytest.param(clues((1, 320, 320, 1)), id="depth"),
        pytest.param(clues((1, 640, 640, 3)), id="super-resolution"),
        pytest.param(clues((1, 80, 80, 17)), id="heat maps"),
        pytest.param(clues((1, CELLS, 85)), id="YOLOX"),
        pytest.param(clues((1, 20, CELLS), export=("obb",), labels=15), id="rotated boxes"),
    ],
)
def test_anything_else_gives_values(given):
    assert recognise(given).name == "values"


def test_the_user_can_settle_a_doubt_but_not_ask_the_impossible():
    assert "if it gives classes, say so with --task" in str(recognise(clues((1, 4))))
    assert recognise(clues((1, 4)), "classes").spec.classes == 4
    assert recognise(clues((1, 320, 320, 1)), "mask").spec.layout == "logit"
    assert recognise(clues((1, 10), last="SOFTMAX"), "values").name == "values"
    with pytest.raises(UsageError, match="no layout of detections"):
        recognise(clues((1, 4)), "detections")
    with pytest.raises(UsageError, match="no task 'boxes'"):
        edgeq.load(numbered(1), "numpy", task="boxes")


def test_a_release_that_states_no_task_answers_as_it_did_when_it_was_made():
    shapes = (1, 4), (1, 1), (1, 320, 320, 1)
    assert [as_unstated(recognise(clues(s))).name for s in shapes] == ["classes", "values", "mask"]


def test_labels_make_a_classifier_of_logits():
    assert edgeq.load(numbered(1), "numpy").predict(sample(2)).to_json().keys() == {
        "task",
        "outputs",
    }
    assert edgeq.load(numbered(1), "numpy", labels=CLASSES).predict(sample(2)).label == "south"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("temp_meta.txt", "{'task': 'detect', 'names': {0: 'a', 1: 'b', 2: 'no'}, 'nms': False}"),
        ("metadata.yaml", "task: detect\nnames:\n  0: a\n  1: b\n  2: no\n"),
    ],
)
def test_older_ultralytics_exports_name_their_classes_too(name, text):
    file = io.BytesIO(scenes.toy_yolo(names=None))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(name, text)
    assert edgeq.load(file.getvalue(), "numpy").labels == ("a", "b", "no")


def test_a_load_from_the_cache_finds_the_same_task():
    first, second = (edgeq.load(scenes.toy_yolo(names=None), "native") for _ in range(2))
    assert first.task.spec == second.task.spec
    assert (second.task.spec.layout, str(second.normalisation)) == ("yolov8", "mean 0, std 255")
