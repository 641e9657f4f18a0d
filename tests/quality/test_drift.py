import json

import msgspec
import numpy as np
import pytest

from edgeq.quality.drift import Monitor
from edgeq.quality.reference import reference
from edgeq.quality.verdict import Drift
from edgeq.samples.samples import Samples
from tests.support import demo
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
    assert reason.startswith("outputs have a mean of 0.3")
