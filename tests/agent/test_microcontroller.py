"""A microcontroller in a real fleet: broker, server, gateway, and the stub with TFLite Micro."""

import re
import threading
from hashlib import sha256

import numpy as np
import pytest

import edgeq
from edgeq.agent.config import load_config
from edgeq.agent.gateway import device_config
from edgeq.device.mcu import open_runner
from edgeq.errors import UsageError
from tests.support import demo
from tests.support.broker import eventually
from tests.support.fleet import LocalFleet

pytestmark = pytest.mark.broker


@pytest.fixture
def gate_flags(tmp_path):
    np.savez(tmp_path / "few.npz", x=demo.IMAGES[:200], y=demo.CLASSES[:200])
    return ["--data", tmp_path / "few.npz", "--labels", demo.LABELS, *demo.PIXEL_FLAGS]


def await_words(fleet, words):
    eventually(
        lambda: words in str(fleet.devices()), what=lambda: fleet.run("status") + fleet.logs()
    )


def attach(fleet, cable, while_unplugged=lambda: None):
    config = fleet.home / "gateway.toml"
    table = f'[[microcontroller]]\nid = "mcu"\nserial = "{cable.port}"\nlabels = {{kind = "mcu"}}'
    config.write_text(f"report_seconds = 0.5\n{fleet.config.read_text()}\n{table}")
    cable.unplug()
    fleet.start_agent("pi", config)
    await_words(fleet, "Plug the device in")
    while_unplugged()
    cable.plug()
    eventually(
        lambda: fleet.devices().get("mcu", {}).get("labels", {}).get("arch"), what=fleet.logs
    )
    fleet.await_online(2)


def digest(model):
    return sha256(model.read_bytes()).hexdigest()


def test_it_takes_a_rollout_through_noise_and_a_cut_upload(fleet, connect_mcu, gate_flags):
    cable = connect_mcu()
    attach(fleet, cable)
    cable.noise = 2e-5

    def cut(data):
        cable.unplug()
        cable.device.reset()
        threading.Timer(0.5, cable.plug).start()

    was_cut = cable.once("to_device", b"write 10240", cut)
    fleet.deploy(demo.V1, *gate_flags, "--on", "kind=mcu")
    assert was_cut.is_set()
    assert cable.damaged
    device = fleet.devices()["mcu"]
    model = device["models"]["fashion"]
    assert (device["gateway"], model["backend"], model["sha256"]) == (
        "pi",
        "serial",
        digest(demo.V1),
    )
    assert 0.85 < model["accuracy"] < 0.95
    assert model["latency_ms"]["p50"] > 0
    assert not fleet.devices()["pi"]["models"]

    # A cable that stays out in mid-gate holds the test up, and does not decide it.
    cable.noise = 0
    cable.once("to_device", b"run " + digest(demo.WORSE).encode(), lambda _: cable.unplug())
    fleet.deploy(demo.WORSE, "--boards-only", "--on", "kind=mcu", wait=False)
    await_words(fleet, "Plug the device in")
    cable.plug()
    await_words(fleet, "recall of shirt")
    with edgeq.connect("fashion", socket=fleet.home / "pi/mcu-mcu.sock") as runner:
        assert runner.predict(demo.IMAGES[0]).best.index == demo.CLASSES[0]

    assert b"commit " + digest(demo.WORSE).encode() not in cable.sent

    fleet.deploy(demo.V2, "--on", "kind=mcu", "--no-gate")
    cable.sent.clear()
    fleet.run("rollback", "fashion", "--wait")
    assert b"write" not in cable.sent

    fleet.processes["pi"].terminate()
    assert fleet.processes["pi"].wait(60) == 0
    with open_runner(cable.port, None) as runner:
        assert runner.firmware.hashes() == (digest(demo.V1), [digest(demo.V2)])


def test_a_model_too_large_for_its_arena_is_refused_before_any_upload(
    fleet, connect_mcu, gate_flags
):
    cable = connect_mcu("--arena", 4000)
    attach(fleet, cable)
    assert "arena has 4,000" in fleet.deploy(demo.V1, *gate_flags, exit_code=None)
    eventually(lambda: "arena has 4,000" in fleet.run("status"), what=lambda: fleet.run("status"))
    assert fleet.releases() == {"pi": 1, "mcu": None}
    assert b"upload" not in cable.sent


def test_one_that_is_unplugged_neither_holds_a_rollout_up_nor_misses_it(fleet, connect_mcu):
    def deploy():
        eventually(lambda: "pi" in fleet.devices())
        fleet.deploy(demo.V1)
        assert fleet.releases() == {"pi": 1, "mcu": None}

    attach(fleet, connect_mcu(), deploy)
    eventually(lambda: fleet.releases()["mcu"] == 1, what=fleet.logs)


def test_it_can_have_a_login_of_its_own(tmp_path):
    fleet = LocalFleet(tmp_path)
    enrolled = fleet.config.read_text()
    own = re.sub(r"url = .*", 'url = "mqtt://127.0.0.1:9"', enrolled)
    (tmp_path / "pump.toml").write_text(f'id = "pump"\n{own}')
    table = '[[microcontroller]]\nserial = "/dev/ttyACM0"\nconfig = "pump.toml"'
    (tmp_path / "pi.toml").write_text(f'id = "pi"\n{enrolled}\n{table}')
    gateway = load_config(tmp_path / "pi.toml")
    device = device_config(gateway, gateway.microcontroller[0])
    assert (device.id, device.broker.port, device.backend) == ("pump", 9, "serial")
    (tmp_path / "pump.toml").write_text(own)
    with pytest.raises(UsageError, match="`id`"):
        device_config(gateway, gateway.microcontroller[0])
