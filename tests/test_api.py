import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import edgeq
from edgeq.device.known_answers import RECIPES, add_question
from edgeq.errors import UsageError
from edgeq.model.builder import GraphBuilder
from edgeq.model.spec import TensorSpec
from edgeq.model.writer import write_model
from tests.support import demo
from tests.support.metadata import with_metadata
from tests.support.models import (
    BIAS,
    INPUT,
    classifier,
    float_conv,
    healthy,
    one_conv,
    with_tensor,
)

BACKENDS = ["native", "numpy", "tflite"]


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_named_backend_predicts(backend):
    runner = edgeq.load(demo.V1, backend, mean=0, std=255, labels=demo.LABELS)
    right = [
        runner.predict(x).label == demo.NAMES[y]
        for x, y in zip(demo.IMAGES[:200], demo.CLASSES, strict=False)
    ]
    assert runner.backend == backend
    assert np.mean(right) > 0.85


def test_auto_says_why_the_others_lost():
    assert edgeq.load(demo.V1).backend == edgeq.check(demo.V1).backend == "native"
    runner = edgeq.load(demo.FLOAT)
    assert (runner.backend, list(runner.passed_over)) == ("tflite", ["edgetpu", "native"])
    assert "float32" in runner.passed_over["native"]


def test_a_named_backend_never_falls_back():
    for model, backend in ((demo.FLOAT, "native"), (demo.V1, "edgetpu")):
        with pytest.raises(edgeq.ModelRejected):
            edgeq.load(model, backend)


@pytest.mark.parametrize("feature", RECIPES)
def test_the_vendors_runtime_is_right_or_not_used(feature):
    b = GraphBuilder()
    question = add_question(b, RECIPES[feature])
    try:
        runner = edgeq.load(write_model(b.graph(question.output)), "tflite")
    except edgeq.ModelRejected as refusal:
        assert feature not in ("int8", "uint8", "float32", "hybrid")
        assert refusal.findings[0].code == feature
    else:
        assert question.is_answered_by(runner.run(question.sample)[0])


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_a_defective_model_is_refused_with_its_findings(backend):
    with pytest.raises(edgeq.ModelRejected) as raised:
        edgeq.load(with_tensor(one_conv(), BIAS, scales=1.0), backend)
    assert [finding.code for finding in raised.value.findings] == ["bias-scale"]


def test_a_compiled_model_is_still_held_to_its_normalisation():
    edgeq.load(demo.V1, "native")
    with pytest.raises(edgeq.ModelRejected, match="calibrated on 0 to 1"):
        edgeq.load(demo.V1, mean=127.5, std=127.5)


def test_what_only_the_vendors_runtime_can_fault_is_found_by_a_trial():
    data = with_tensor(float_conv(), INPUT, shape=(1, 8, 8, 2))
    assert edgeq.check(data).findings[0].code == "runtime-refused"
    with pytest.raises(edgeq.ModelRejected, match="TFLite runtime"):
        edgeq.load(data)


def test_a_model_that_fails_only_on_some_inputs_passes_its_trial():
    b = GraphBuilder()
    index = b.input((1,), "int32")
    only_zero = b.graph(b.op("GATHER", [b.constant([5], "float32"), index]))
    b = GraphBuilder()
    never_zero = b.graph(b.op("FLOOR_DIV", [b.constant([6]), b.input((1,), "int32")]))
    assert edgeq.load(write_model(only_zero), "tflite").run(np.int32([0]))[0] == 5
    assert edgeq.load(write_model(never_zero), "tflite").run(np.int32([2]))[0] == 3


def test_auto_goes_on_when_the_compiler_fails(monkeypatch):
    def fail(*_, **__):
        raise edgeq.EdgeqError("the compiler failed: exit status -9.")

    monkeypatch.setattr("edgeq.runtime.native.runner.load", fail)
    runner = edgeq.load(write_model(one_conv(side=11)))
    assert runner.backend == "tflite"
    assert runner.passed_over["native"] == "the compiler failed: exit status -9"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (
            [np.zeros((1, 28, 28, 1), np.float32)],
            r"must be int8 \[1, 28, 28, 1\], not float32 .* zero point -128",
        ),
        (
            [np.zeros((28, 28, 1), np.int8)],
            r"must be int8 \[1, 28, 28, 1\], not int8 \[28, 28, 1\]",
        ),
        ([], "takes 1 input"),
    ],
)
def test_a_wrong_input_is_told_the_right_one(backend, arrays, words):
    with pytest.raises(edgeq.EdgeqError, match=words):
        edgeq.load(demo.V1, backend).run(*arrays)


def test_the_vendors_runtime_takes_any_batch_and_any_free_size():
    runner = edgeq.load(healthy()["dynamic batch"], "tflite")
    x = np.random.RandomState(0).randint(-128, 128, (3, 12, 12, 3)).astype(np.int8)
    assert np.array_equal(runner.run(x)[0][1:2], runner.run(x[1:2])[0])
    runner = edgeq.load(write_model(float_conv(side=-1)))
    assert runner.run(np.zeros((1, 5, 7, 3), np.float32))[0].shape == (1, 5, 7, 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_reset_forgets_variables(backend):
    runner, x = edgeq.load(healthy()["running total"], backend), np.ones((1, 4), np.int8)
    totals = [runner.run(x)[0][0, 0] for _ in range(3)]
    runner.reset()
    assert [*totals, runner.run(x)[0][0, 0]] == [1, 2, 3, 1]


def test_a_model_does_not_change_with_its_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(demo.V1.read_bytes())
    runner = edgeq.load(path, "tflite")
    before = runner.run(demo.INPUTS[0])
    path.write_bytes(b"")
    assert np.array_equal(runner.run(demo.INPUTS[0]), before)


def test_metadata_is_used_unless_overridden_or_contradictory():
    data = with_metadata(classifier(), [0], [255], "abcde")
    runner = edgeq.load(data, "numpy")
    assert (str(runner.normalisation), runner.labels) == ("mean 0, std 255", tuple("abcde"))
    assert edgeq.load(data, "numpy", labels=list("vwxyz")).labels == tuple("vwxyz")
    assert edgeq.load(with_metadata(classifier(), [0], [1], "abcde"), "numpy").normalisation is None
    assert edgeq.load(with_metadata(classifier(), [0], [255], "abc"), "numpy").labels is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("missing.tflite",), "no such file"),
        ((demo.V1, "gpu"), "auto, edgetpu"),
        ((demo.V1, "auto", 0), "threads"),
    ],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(UsageError, match=words):
        edgeq.load(*arguments)


def test_arguments_as_other_libraries_hand_them_over():
    names = {9: "boot", 0: "top"}
    runner = edgeq.load(demo.V1, threads=np.int64(1), mean=np.array(0), std="255", labels=names)
    assert str(runner.normalisation) == "mean 0, std 255"
    assert runner.labels == ("top", *[""] * 8, "boot")


def test_a_report_is_true_only_if_the_model_can_run():
    assert edgeq.check(demo.V1, "pi4")
    assert not edgeq.check(b"<html>", "pi4")


def test_a_native_runner_refuses_to_be_copied():
    with pytest.raises(TypeError, match="load again"):
        copy.deepcopy(edgeq.load(demo.V1, "native"))


def test_specs_cross_processes():
    (spec,) = edgeq.load(healthy()["dynamic batch"], "numpy").inputs
    assert str(spec) == "int8 [any, 12, 12, 3]"
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert TensorSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


def test_a_load_from_the_cache_imports_little():
    edgeq.load(demo.V1, "native")
    modules = python(
        f"import edgeq, sys; edgeq.load({str(demo.V1)!r}); print(*sys.modules)"
    ).split()
    heavy = {"PIL", "ai_edge_litert", "flatbuffers", "llvmlite", "rich", "tflite", "tflite_runtime"}
    assert heavy.isdisjoint(modules)


def test_the_probe_needs_no_numpy_in_its_caller():
    code = "import sys, edgeq.device.probe as p; print(*p.probe().usable, 'numpy' in sys.modules)"
    assert python(code).split() == ["native", "tflite", "numpy", "False"]
