"""An agent with the fake Edge TPU: who owns it, and what happens when it goes wrong.

EDGEQ_TEST_OLD_PYTHON names a Python 3.7 that has tflite-runtime, for the TPU's worker.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import edgeq
from edgeq.agent import local
from tests.support import demo
from tests.support.broker import eventually
from tests.support.coral import compiled

pytestmark = pytest.mark.broker

WORKER_PYTHON = os.environ.get("EDGEQ_TEST_OLD_PYTHON", sys.executable)


@pytest.fixture
def deploy(fleet, coral, tmp_path):
    settings = f'{fleet.config.read_text()}\n[edgetpu]\npython = "{WORKER_PYTHON}"'
    (tmp_path / "agent.toml").write_text(f"report_seconds = 0.3\nhang_seconds = 2\n{settings}")
    fleet.start_agent("pi", tmp_path / "agent.toml")
    fleet.await_online(1)

    def both_variants(model, options=b"good"):
        (tmp_path / "tpu.tflite").write_bytes(compiled(model.read_bytes(), options))
        fleet.deploy(model, tmp_path / "tpu.tflite", *demo.GATE_FLAGS)

    return both_variants


def await_status(fleet, backend, words=""):
    def shown():
        model = fleet.devices()["pi"]["models"]["fashion"]
        return (model["backend"] == "edgetpu") == (backend == "edgetpu") and words in str(model)

    eventually(shown, what=lambda: f"{fleet.devices()}\n{fleet.logs()}")


def test_one_worker_holds_both_releases(fleet, coral, deploy):
    deploy(demo.V1)
    deploy(demo.V2)
    await_status(fleet, "edgetpu")
    worker = coral.openers[-1]
    assert coral.openers.count(worker) == 1
    assert len(coral.openers) <= 2  # the first release's gate may have had a worker of its own
    assert Path(f"/proc/{worker}/exe").resolve() == Path(WORKER_PYTHON).resolve()


@pytest.mark.parametrize(
    ("how", "words"),
    [("unplug", "no Edge TPU"), ("crash", "Aborted"), ("hang", "2 s"), ("fail", "USB transfer")],
)
def test_the_cpu_stands_in_for_it_until_it_is_back(fleet, coral, deploy, how, words):
    """Each on a new agent, since the pause before the next try grows with every accident."""
    deploy(demo.V1)
    await_status(fleet, "edgetpu")
    with edgeq.connect("fashion", socket=fleet.socket("pi"), timeout=60) as runner:
        expected = runner.run(demo.INPUTS[0])[0].astype(int)
        coral.unplug() if how == "unplug" else coral.behave(how)
        np.testing.assert_allclose(runner.run(demo.INPUTS[0])[0], expected, atol=5)
        assert runner.backend != "edgetpu"
        await_status(fleet, "cpu", words)
        coral.plug()
        await_status(fleet, "edgetpu")
        eventually(lambda: runner.run(demo.INPUTS[0]) and runner.backend == "edgetpu")


@pytest.mark.parametrize(
    ("how", "words"), [("refuse", "cannot open"), ("mismatch", "Segmentation")]
)
def test_a_release_reaches_a_board_whose_tpu_is_unusable(fleet, coral, deploy, how, words):
    coral.behave(how)
    deploy(demo.V1)
    await_status(fleet, "cpu", words)
    coral.behave("pass")
    await_status(fleet, "edgetpu")


def test_a_release_for_the_tpu_alone_waits_for_one_that_is_unplugged(
    fleet, coral, deploy, tmp_path
):
    deploy(demo.V1)
    await_status(fleet, "edgetpu")
    (tmp_path / "v2.tflite").write_bytes(compiled(demo.V2.read_bytes(), b"good"))
    fleet.stop_server()
    fleet.deploy(tmp_path / "v2.tflite", wait=False)
    coral.unplug()
    eventually(
        lambda: (
            local.ask(fleet.socket("pi"), {"do": "status"}, 30)["state"]["labels"]["tpu"] == "no"
        )
    )
    fleet.start_server()

    def shown():
        return fleet.devices()["pi"]["models"]["fashion"]

    update = eventually(lambda: (u := shown()["update"]) and u["reasons"] and u, what=fleet.logs)
    assert update["phase"] == "waiting" and "Edge TPU" in update["reasons"][0]
    coral.plug()
    eventually(lambda: (shown()["release"], shown()["backend"]) == (2, "edgetpu"), what=fleet.logs)


def test_a_variant_that_the_tpu_refuses_is_reported_as_such(fleet, deploy):
    deploy(demo.V1, b"bad")
    await_status(fleet, "cpu", "the Edge TPU refuses the model")
