"""Which backends of which devices take a sound model."""

import json
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest

import edgeq
from edgeq.device.known_answers import RECIPES, add_question
from edgeq.device.profiles import load_profile
from edgeq.errors import UsageError
from edgeq.model.builder import GraphBuilder
from edgeq.model.reader import read_model
from edgeq.model.writer import write_model
from edgeq.preflight.capabilities import FORMAT, BackendProfile, Capabilities, microcontroller
from edgeq.preflight.features import FEATURES, check_feature
from edgeq.preflight.profiles import PROFILES
from tests.preflight.fuzz import examine
from tests.support.models import BIAS, WEIGHTS, healthy, one_conv, with_operator, with_tensor
from tests.support.mutate import mutant

CONV = one_conv()
CLASSIFIER = healthy()["int8 classifier"]


def known_answer_model(feature):
    b = GraphBuilder()
    return write_model(b.graph(add_question(b, RECIPES[feature]).output))


def codes(data, device):
    return [finding.code for finding in edgeq.check(data, device).findings]


@pytest.mark.parametrize("feature", RECIPES)
def test_the_check_sees_each_feature_in_the_model_that_probes_it(feature):
    assert list(check_feature(read_model(known_answer_model(feature)), feature, "it"))


@pytest.mark.parametrize(
    "feature",
    ["accumulator-overflow", "no-bias", "stray-axis", "weight-minus-128", "weight-zero-point"],
)
def test_what_the_vendor_gets_wrong_goes_to_the_own_kernels(feature):
    report = edgeq.check(known_answer_model(feature), "pi4")
    assert (report.usable, report.findings) == (("native", "numpy"), ())
    assert [finding.code for finding in report.backends["tflite"]] == [feature]


def test_what_no_backend_gets_right_is_refused_with_the_vendors_reason_first():
    found = codes(known_answer_model("hybrid-per-channel-dense"), "pi4")
    assert found == ["hybrid-per-channel-dense", "unsupported-type", "weights-only"]


def test_traps_that_cannot_spring_are_let_through():
    weights = CONV.tensors[WEIGHTS].data.copy()
    weights[:, 0, 0, 0] = -128  # it takes two in a channel to wrap 16 bits
    assert "tflite" in edgeq.check(with_tensor(CONV, WEIGHTS, data=weights), "pi4").usable
    assert "tflite" in edgeq.check(with_tensor(CONV, BIAS, data=np.full(8, 2**30)), "pi4").usable


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("FlexErf", "flex-operator"),
        ("edgetpu-custom-op", "edgetpu-operator"),
        ("ethos-u", "ethos-u-operator"),
        ("PosenetDecoderOp", "custom-operator"),
    ],
)
def test_foreign_operators_are_named_once(name, code):
    assert codes(with_operator(CONV, 0, code=name, custom=True, options={}), "pi4") == [code]


def test_a_coral_takes_compiled_models_on_its_tpu_and_others_on_its_cpu():
    compiled = with_operator(CONV, 0, code="edgetpu-custom-op", custom=True, options={})
    assert edgeq.check(compiled, "coral-usb").usable == ("edgetpu",)
    assert edgeq.check(CLASSIFIER, "coral-dev").backend == "native"


def test_operator_versions():
    report = edgeq.check(with_operator(CONV, 0, version=8), "pi4")
    assert report.usable == ("native", "numpy")
    assert "version 8 of CONV_2D, and tflite-runtime 2.14.0 has 1 to 7" in report.reasons["tflite"]
    assert set(codes(with_operator(CONV, 0, version=99), "pi4")) == {"operator-version"}


def test_memory_beyond_the_boards():
    data = write_model(one_conv("uint8", side=8000))
    assert codes(data, "pi-zero2") == ["memory"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, None),
        ({"operators": ["CONV_2D"]}, "unsupported-operator"),
        ({"types": ["u8"]}, "unsupported-type"),
        ({"per_channel": False}, "per-channel"),
        ({"arena": 500}, "arena-size"),
        ({"flash": 1000}, "flash-size"),
    ],
)
def test_a_microcontroller_refuses_on_each_limit(changes, code):
    limits = {
        "operators": None,
        "types": ["i8"],
        "per_channel": True,
        "arena": 4096,
        "flash": 2**16,
    }
    assert set(codes(CLASSIFIER, microcontroller("m4", **limits | changes))) == {code} - {None}


def test_a_profile_can_ask_for_a_narrow_range():
    backend = BackendProfile("serial", types=("!quant.uniform<u8<1:255>:f32, 0.1:128>",))
    device = Capabilities(format=FORMAT, machine="dsp", backends=(backend,))
    graph = one_conv("uint8")
    assert codes(write_model(graph), device) == []
    assert codes(with_tensor(graph, WEIGHTS, data=np.zeros((8, 3, 3, 3))), device) == [
        "unsupported-type"
    ]


@pytest.mark.parametrize("name", PROFILES)
def test_profiles_are_small_and_survive_a_file(name, tmp_path):
    saved = msgspec.json.encode(PROFILES[name])
    assert len(saved) < 1500
    (tmp_path / "board.json").write_bytes(b"\xef\xbb\xbf" + saved)
    assert load_profile(tmp_path / "board.json") == PROFILES[name] == load_profile(name.upper())


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"format": 2}, "Upgrade edgeq"),
        ({"backends": []}, "no backend"),
        ({"backends": [{"name": "gpu"}]}, "no backend 'gpu'"),
        ({"backends": [{"name": "serial", "arena": "big"}]}, "arena"),
        ({"backends": [{"name": "serial", "arenna": 5}]}, "'arenna' is not one of"),
        ({"backends": [{"name": "serial", "types": ["int8"]}]}, "'int8' is not a type"),
    ],
)
def test_a_bad_profile_is_explained(profile, words, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"format": 1, "machine": "m"} | profile))
    with pytest.raises(UsageError, match=words):
        load_profile(tmp_path / "p.json")


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(UsageError, match="pi-zero2, pi3"):
        edgeq.check(CLASSIFIER, "pi6")


def test_mutated_models_get_a_report_and_nothing_else():
    outcomes = {examine(mutant(seed)) for seed in range(1500)}
    assert {"ok on native", "malformed", "invalid-operator", "invalid-scale"} <= outcomes


def test_every_code_is_in_the_docs():
    package = Path(edgeq.__file__).parent
    source = "".join(path.read_text() for path in package.glob("preflight/*.py"))
    used = set(re.findall(r'(?:error\(|"warning",\s+|code, message = \(?)\s*"([a-z-]+)"', source))
    page = (package.parent / "docs" / "checks.md").read_text()
    assert len(used) > 15
    assert [code for code in (*used, *FEATURES) if f"`{code}`" not in page] == []
