import json
import re

import msgspec
import numpy as np
import pytest

import edgeq
from edgeq.quality.drift.monitor import Monitor
from edgeq.quality.drift.reference import reference
from edgeq.quality.gating.verdict import Drift
from edgeq.samples.samples import Samples
from edgeq.tasks.spec import TaskSpec
from edgeq.tasks.usage import bind
from tests.support import demo, scenes
from tests.support.gate import Scripted, fashion

KNOWN, LIVE = demo.IMAGES[:500], demo.IMAGES[500:]


@pytest.fixture(scope="module")
def runner():
    return fashion(demo.V2)


@pytest.fixture
def monitor(runner):
    return Monitor(json.loads(json.dumps(reference(runner, Samples((KNOWN,))))))


def calls(runner, images):
    inputs = (images[:, None].astype(np.int16) - 128).astype(np.int8)
    return [([x], runner.run(x)) for x in inputs]


def drift_after(monitor, some_calls):
    for call in some_calls:
        monitor.observe(*call)
    return msgspec.convert(monitor.reading(), Drift | None)


@pytest.mark.parametrize("change", [lambda x: x * 0.7, lambda x: 255 - x], ids=["dark", "inverted"])
def test_changed_images_raise_an_alarm_within_500_calls_and_it_clears(runner, monitor, change):
    usual = calls(runner, LIVE)
    assert not drift_after(monitor, usual).alarm
    assert "inputs have a" in "".join(drift_after(monitor, calls(runner, change(LIVE))).reasons)
    assert not drift_after(monitor, usual).alarm


def test_unchanged_images_raise_none_in_100_000_calls(runner, monitor):
    usual = calls(runner, LIVE)
    for draw in np.random.default_rng(0).integers(len(usual), size=(200, 500)):
        assert not drift_after(monitor, (usual[n] for n in draw)).alarm


def test_clipped_inputs_are_counted_and_black_is_not_clipped(runner, monitor):
    bright = np.minimum(LIVE * 2.0, 255)
    drift = drift_after(monitor, calls(runner, bright))
    assert drift.clipped == pytest.approx(np.mean(bright == 255), abs=0.04)
    assert drift.clipped_in_samples == pytest.approx(np.mean(KNOWN == 255), abs=1e-4)
    assert "clipped" in "".join(drift.reasons)


def test_a_model_stuck_on_one_class_is_drift_of_predictions(runner, monitor):
    usual = calls(runner, LIVE)
    drift = drift_after(monitor, [(inputs, usual[0][1]) for inputs, _ in usual])
    assert drift.inputs < 0.25 < drift.predictions
    assert "classes" in "".join(drift.reasons)


def test_a_few_calls_give_no_reading(runner, monitor):
    assert drift_after(monitor, calls(runner, LIVE[:20])) is None


def test_the_callers_buffers_may_be_reused(runner, monitor):
    x, y = np.empty((1, 28, 28, 1), np.int8), np.empty((1, 10), np.int8)
    for (x[:],), (y[:],) in calls(runner, LIVE):
        monitor.observe([x], [y])
    assert monitor.reading()["reasons"] == []


def test_a_detector_is_watched_by_its_scores():
    scores = np.random.default_rng(0).uniform(0.5, 1, (200, 2))
    detector = Scripted(np.zeros((200, 2, 4)), np.ones((200, 2)), scores, [2] * 200)
    numbers = np.arange(200, dtype=np.float32)
    monitor = Monitor(reference(detector, Samples((numbers,))))
    for number in numbers:
        boxes, classes, score, count = detector.run(number)
        monitor.observe([number], [boxes, classes, score / 2, count])
    (reason,) = monitor.reading()["reasons"]
    assert reason.startswith("the top score averages 0.4")


def test_a_yolo_that_sees_nothing_any_more_has_drifted():
    runner = edgeq.load(scenes.toy_yolo(), "numpy")
    pictures = [scenes.scene(seed)[0] for seed in range(300)]
    monitor = Monitor(json.loads(json.dumps(reference(runner, Samples((pictures,))))))
    inputs = [runner.task.encode([picture], None)[0] for picture in pictures]
    assert not drift_after(monitor, [(x, runner.run(*x)) for x in inputs]).alarm
    blind = edgeq.load(scenes.toy_yolo(bias=-9), "numpy")
    assert "top score" in "".join(
        drift_after(monitor, [(x, blind.run(*x)) for x in inputs * 2]).reasons
    )


@pytest.mark.parametrize("layout", ["scores", "scores-first", "probability"])
def test_a_segmenter_is_watched_by_how_much_it_marks(layout):
    def segmenter(share):
        masks = (np.random.default_rng(0).random((400, 40, 40)) < share) * 1
        scores = np.eye(2)[masks]
        runner = Scripted(
            {"scores": scores, "probability": masks}.get(layout, np.moveaxis(scores, 3, 1))
        )
        runner.task = bind(TaskSpec("mask", layout, 2), runner.inputs, runner.outputs)
        return runner

    numbers, fewer = np.arange(400, dtype=np.float32), segmenter(0.1)
    monitor = Monitor(reference(segmenter(0.5), Samples((numbers,))))
    (reason,) = drift_after(monitor, [([n], fewer.run(n)) for n in numbers]).reasons
    assert re.match(r"(9|10)\.\d% of pixels are marked, against (49|50)\.", reason)
