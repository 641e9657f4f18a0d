"""The gate on real models."""

from dataclasses import replace

import numpy as np
import pytest

import edgeq
from edgeq.errors import UsageError
from edgeq.model.builder import GraphBuilder
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from edgeq.quality.gating.gate import accuracy, gate
from edgeq.quality.gating.recording import record
from edgeq.quality.gating.shadow import Shadow
from edgeq.quality.gating.verdict import Limits
from edgeq.samples.samples import Samples
from tests.support import demo
from tests.support.gate import LABELLED, UNLABELLED, fashion, measure

# Which of two models is slower is no concern of these tests.
UNTIMED = Limits(max_slowdown=1e9)
ANNOUNCED = Limits(max_slowdown=1e9, new_interface=True)


def changed(model, name, change):
    """The model with one tensor replaced by `change(tensor)`."""
    graph = read_model(model.read_bytes() if hasattr(model, "read_bytes") else model)
    tensors = tuple(change(t) if t.name == name else t for t in graph.main.tensors)
    return write_model(replace(graph, subgraphs=(replace(graph.main, tensors=tensors),)))


def for_pixels_up_to_two():
    """The float model, rewritten to give the same answers on pixel / 127.5."""
    return changed(demo.FLOAT, "conv1/weights", lambda t: replace(t, data=t.data / 2))


def test_a_better_model_passes_with_the_accuracy_that_it_really_has():
    runner = fashion(demo.V2)
    right = [runner.run(x)[0].argmax() == y for x, y in zip(demo.INPUTS, demo.CLASSES, strict=True)]
    verdict = gate(runner, LABELLED, UNTIMED, baseline=fashion(demo.V1))
    assert (verdict.outcome, verdict.samples) == ("passed", 1000)
    assert verdict.accuracy == accuracy(runner, LABELLED) == np.mean(right) > 0.91
    assert measure(verdict, "accuracy").baseline < verdict.accuracy
    assert measure(verdict, "top-5 accuracy").value > 0.99
    assert verdict.latency_ms > 0


def test_a_refusal_lists_every_failure_with_both_values():
    limits = Limits(max_slowdown=1e9, max_latency_ms=1e-9)
    verdict = gate(fashion(demo.WORSE), LABELLED, limits, baseline=fashion(demo.V2))
    failed = [m for m in verdict.measures if m.outcome == "failed"]
    assert [m.name for m in failed] == [
        "accuracy",
        "recall of shirt",
        "false alarms of t-shirt",
        "latency",
    ]
    for m in failed[:2]:
        assert f"{m.name} fell from {m.baseline:.1%} to {m.value:.1%}" in m.text


def test_each_model_gets_its_own_normalisation():
    doubled = fashion(for_pixels_up_to_two(), std=127.5)
    result = measure(gate(doubled, LABELLED, UNTIMED, baseline=fashion(demo.FLOAT)), "accuracy")
    assert result.value == result.baseline > 0.91


def test_a_change_of_type_must_be_announced():
    new, old = fashion(demo.FLOAT), fashion(demo.V2)
    (reason,) = gate(new, LABELLED, UNTIMED, baseline=old).reasons
    assert "input 0 was int8 [1, 28, 28, 1] and is now float32" in reason
    assert "--new-interface" in reason
    assert gate(new, LABELLED, ANNOUNCED, baseline=old).outcome == "passed"


def test_reordered_classes_are_a_change_of_interface_and_are_compared_by_name():
    def flip(tensor):
        return replace(tensor, data=tensor.data[::-1])

    backwards = changed(changed(demo.FLOAT, "dense/weights", flip), "dense/bias", flip)
    new, old = fashion(backwards, labels=demo.NAMES[::-1]), fashion(demo.FLOAT)
    for samples in replace(LABELLED, names=demo.NAMES), replace(LABELLED, classes=9 - demo.CLASSES):
        verdict = gate(new, samples, UNTIMED, baseline=old)
        assert "'ankle boot' was number 9 and is now 0" in "".join(verdict.reasons)
        assert verdict.accuracy == measure(verdict, "accuracy").baseline > 0.91


def test_a_baseline_that_cannot_take_the_samples_is_not_silently_skipped():
    blind = edgeq.load(demo.FLOAT)  # it has no normalisation for pixels
    assert gate(fashion(demo.FLOAT), LABELLED, UNTIMED, baseline=blind).outcome == "inconclusive"
    assert gate(fashion(demo.FLOAT), LABELLED, ANNOUNCED, baseline=blind).outcome == "passed"


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (replace(LABELLED, classes=demo.CLASSES + 1), "from 1 to 10"),
        (replace(LABELLED, names=("hat", *demo.NAMES[1:])), "'hat'"),
        (Samples((np.zeros((3, 5), np.float32),)), "does not fit input"),
        (Samples((demo.IMAGES, demo.IMAGES)), "takes 1 input"),
        (Samples((demo.IMAGES,), objects=np.zeros((1, 6))), "have boxes"),
        (Samples((demo.IMAGES,), expected=(np.zeros((1000, 3)),)), "does not fit output"),
        (Samples((demo.IMAGES,), expected=(np.full((1000, 10), 5, np.int8),)), "real values"),
    ],
)
def test_samples_that_do_not_fit_say_why(samples, words):
    with pytest.raises(UsageError, match=words):
        gate(fashion(demo.V2), samples)


def test_one_hot_answers_are_classes():
    runner, one_hot = (
        fashion(demo.V2),
        Samples((demo.IMAGES,), expected=(np.eye(10)[demo.CLASSES],)),
    )
    assert accuracy(runner, one_hot) == accuracy(runner, LABELLED)


def test_progress_counts_both_models_to_the_end():
    steps = []
    gate(
        fashion(demo.V2), UNLABELLED, baseline=fashion(demo.V1), progress=lambda *s: steps.append(s)
    )
    assert steps == [(done, 400) for done in range(1, 401)]


def test_own_kernels_must_repeat_a_recording_exactly_and_others_closely():
    recording = record(fashion(demo.V2, "numpy"), UNLABELLED)
    nudged = changed(demo.V2, "dense/bias", lambda t: replace(t, data=t.data + np.arange(10) * 20))

    def outcome(model, backend):
        return gate(fashion(model, backend), UNLABELLED, recording=recording).outcome

    assert outcome(demo.V2, "auto") == outcome(demo.V2, "tflite") == "passed"
    assert outcome(nudged, "numpy") == "failed"
    assert outcome(nudged, "tflite") == "passed"
    wrapped = changed(demo.V2, "conv2/weights", lambda t: replace(t, data=t.data | np.int8(1 << 6)))
    assert outcome(wrapped, "tflite") == "failed"


def test_without_labels_a_model_must_behave_as_the_old_one():
    broken = changed(demo.V2, "dense/weights", lambda t: replace(t, data=-t.data))
    old = fashion(demo.V2)
    assert gate(fashion(demo.FLOAT), UNLABELLED, ANNOUNCED, baseline=old).outcome == "passed"
    for least, outcome in (None, "inconclusive"), (0.9, "failed"):
        verdict = gate(fashion(broken), UNLABELLED, Limits(min_agreement=least), baseline=old)
        assert measure(verdict, "agreement").outcome == outcome


def test_a_limit_that_cannot_be_applied_does_not_pass():
    for limits in Limits(min_accuracy=0.5), Limits(max_error=1.0):
        assert gate(fashion(demo.V2), UNLABELLED, limits).outcome == "inconclusive"


def test_a_stateful_model_starts_afresh_and_is_left_reset():
    b = GraphBuilder()
    x, handle = b.input((1, 1), "float32"), b.tensor((), "resource")
    b.add("VAR_HANDLE", [], [handle], shared_name="sum")
    init = GraphBuilder()
    init.add("VAR_HANDLE", [], [first := init.tensor((), "resource")], shared_name="sum")
    init.add("ASSIGN_VARIABLE", [first, init.constant([[0]], "float32")], [])
    b.add("CALL_ONCE", [], [], init_subgraph_index=1)
    total = b.op("ADD", [b.op("READ_VARIABLE", [handle], (1, 1), "float32"), x])
    b.add("ASSIGN_VARIABLE", [handle, total], [])
    graph = b.graph(total)
    runner = edgeq.load(write_model(replace(graph, subgraphs=(graph.main, init.subgraph()))))
    one = np.ones((1, 1), np.float32)
    runner.run(one)

    sums = Samples((np.ones((8, 1), np.float32),), expected=(np.arange(1.0, 9.0),))
    assert measure(gate(runner, sums), "error").value == 0
    assert runner.run(one)[0] == 1


def shadowed(candidate, calls=200):
    live = fashion(demo.V2)
    shadow = Shadow(candidate, live, Limits(shadow_share=1))
    for x in demo.INPUTS[:calls]:
        shadow.compare([x], live.run(x))
    return shadow.measures()[0]


def test_a_shadow_gets_live_inputs_in_its_own_terms():
    result = shadowed(fashion(for_pixels_up_to_two(), std=127.5))
    assert result.outcome == "passed"
    assert result.value == shadowed(fashion(demo.FLOAT)).value > 0.98


def test_a_shadow_that_disagrees_fails_and_one_with_few_calls_cannot_tell():
    broken = changed(demo.V2, "dense/weights", lambda t: replace(t, data=-t.data))
    assert shadowed(fashion(broken)).outcome == "failed"
    assert shadowed(fashion(demo.V2), calls=20).outcome == "inconclusive"
