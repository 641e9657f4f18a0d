from importlib.util import find_spec

import pytest

from edgeq.device import probe as probing
from edgeq.device import self_test
from edgeq.device.known_answers import RECIPES
from edgeq.device.vendor_run import try_on_vendor
from edgeq.preflight.features import FEATURES
from edgeq.preflight.profiles import PROFILES
from tests.support.models import healthy


@pytest.fixture
def broken_runtime(tmp_path, monkeypatch):
    """Installs a runtime, ahead of the real ones, that is the given source."""

    def install(source):
        (tmp_path / "tflite_runtime").mkdir()
        (tmp_path / "tflite_runtime" / "__init__.py").touch()
        (tmp_path / "tflite_runtime" / "interpreter.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("EDGEQ_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("EDGEQ_TFLITE", "runtime")

    return install


def test_every_known_answer_is_asked_and_is_a_feature():
    assert set(self_test.VENDOR_FEATURES) == set(RECIPES) <= set(FEATURES)


@pytest.mark.skipif(not find_spec("tflite_runtime"), reason="needs tflite-runtime")
def test_the_built_in_profiles_say_what_the_real_runtime_does(monkeypatch):
    monkeypatch.setenv("EDGEQ_TFLITE", "runtime")
    real, profile = self_test.tested_vendor(), PROFILES["pi4"].backend("tflite")
    assert (real.runtime, real.versions) == (profile.runtime, profile.versions)
    assert {*real.lacks, "weight-minus-128"} == set(profile.lacks)


def test_the_second_probe_starts_no_process(monkeypatch):
    first = probing.probe()
    monkeypatch.setattr(self_test, "run_module", None)
    assert probing.probe() == first


def test_a_runtime_that_crashes_on_import_is_reported_and_tried_again(broken_runtime, tmp_path):
    broken_runtime("import os; os.abort()")
    assert "crashed" in self_test.tested_vendor().problem
    assert not (tmp_path / "cache").exists()


@pytest.mark.skipif(not find_spec("tflite_runtime"), reason="needs both runtimes")
def test_wrong_answers_and_crashes_are_pinned_on_their_features(broken_runtime):
    broken_runtime(
        """
import os
from ai_edge_litert import interpreter

class Interpreter(interpreter.Interpreter):
    def get_tensor(self, index):
        result = super().get_tensor(index)
        if result.dtype == "int16":
            os.abort()
        return result // 2 if result.dtype == "uint8" else result
"""
    )
    lacks = set(self_test.tested_vendor().lacks)
    assert {"int16", "uint8"} <= lacks
    assert lacks.isdisjoint({"int8", "float32", "hybrid"})


def test_a_model_that_kills_the_runtime_costs_only_a_child(broken_runtime):
    broken_runtime("import os\ndef Interpreter(**_): os.abort()")
    (finding,) = try_on_vendor(healthy()["float"])
    assert finding.message == "the TFLite runtime crashed (Aborted) on it"


def test_a_tpu_is_seen_past_the_cache_and_never_opened(coral):
    assert probing.probe().usable[0] == "edgetpu"
    coral.unplug()
    assert "edgetpu" not in probing.probe().usable
    assert coral.openers == []
