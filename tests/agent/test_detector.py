"""A YOLO from `deploy` to boxes on MQTT, and what a board holds a release to by itself."""

import json
import queue

import msgspec
import paho.mqtt.client as mqtt
import pytest
from msgspec.structs import replace

from edgeq.fleet.releasing.assembly import start_rollout
from edgeq.fleet.releasing.lineage import lineage_of
from edgeq.fleet.security.keys import KeyRing
from edgeq.fleet.security.signing import Signing
from edgeq.ota.release import write_release
from tests.support import scenes
from tests.support.agent import LocalAgent
from tests.support.numbered import gate_flags, sample


def test_a_yolo_needs_only_its_data_to_be_gated_served_and_published(fleet, broker):
    pixels, boxes = scenes.scene(0)
    (frame := fleet.home / "frame.rgb").write_bytes(pixels.tobytes())
    command = ["sh", "-c", 'while sleep 0.05; do cat "$0"; done', str(frame)]
    source = {"name": "door", "model": "fruit", "command": command}
    source |= {"width": scenes.WIDTH, "height": scenes.HEIGHT, "format": "rgb"}
    agent = LocalAgent(fleet, report_seconds=0.2, backend="native")
    with agent.config.open("a") as config:
        config.write(
            "\n[[source]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in source.items())
        )
    agent.start()
    fleet.await_online(1)
    (model := fleet.home / "yolo.tflite").write_bytes(scenes.toy_yolo())
    said = fleet.deploy(
        model, "--data", scenes.write_coco(fleet.home / "set", 60, ".jpg"), name="fruit"
    )
    assert "Task: detections (yolov8, 3 classes, letterbox)" in said
    assert "100.0% mAP" in fleet.run("status")

    results, client = queue.Queue(), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, message: results.put(json.loads(message.payload))
    client.connect("127.0.0.1", broker.port)
    client.subscribe("edgeq/+/results/pi/door")
    client.loop_start()
    try:
        result = results.get(timeout=60)
    finally:
        client.disconnect()
        client.loop_stop()
    wanted = {(scenes.NAMES[k], left, top) for k, left, top, _, _ in boxes}
    corners = {
        (d["label"], round(d["box"][1] * 128), round(d["box"][0] * 96))
        for d in result["detections"]
    }
    assert (result["task"], corners) == ("detections", wanted)

    model.write_bytes(scenes.toy_yolo(bias=[0, -9, 0]))
    assert "recall of lime" in fleet.deploy(model, "--boards-only", name="fruit", exit_code=1)


def test_a_board_with_no_baseline_must_reach_the_signed_score(fleet):
    agent = LocalAgent(fleet, backend="numpy")
    agent.deploy(1, *gate_flags(fleet.home), wait=False)
    agent.deploy(2, wrong=True, wait=False)
    agent.start()
    (reason,) = agent.await_phase("refused")["reasons"]
    assert "accuracy is 0.0% here, and the release was signed at 100.0%" in reason[1]


def test_a_board_that_missed_a_removal_takes_nothing_untested(fleet, agent):
    agent.stop()
    fleet.run("remove", "fashion")
    agent.deploy(2, "--task", "classes", wrong=True, wait=False)
    agent.start()
    assert "no samples" in agent.await_phase("refused")["reasons"][0][1]
    assert agent.number() == 1


@pytest.mark.parametrize("labels", [True, False])
def test_a_release_of_format_1_states_no_task_and_still_gives_classes(fleet, labels):
    agent = LocalAgent(fleet, backend="numpy")
    agent.deploy(1, *gate_flags(fleet.home)[: 2 + 2 * labels], wait=False)
    with fleet.open() as opened:
        release = replace(
            lineage_of(opened, "fashion", (), {}).source.release, task=None, score=None
        )
        first_fields = "format fleet name number variants samples labels limits probation"
        release = replace(release, created=0)  # which an agent of 0.1 passes over
        assert msgspec.json.decode(write_release(release)).keys() <= set(first_fields.split())
        assert release.format == 1
        start_rollout(opened, Signing(opened, KeyRing.of_operator(opened.id, None)), release)
    agent.start().until(agent.number)
    with agent.connect() as runner:
        assert runner.predict(sample(2)).best.index == 2
    agent.deploy(3)
    assert agent.number() == 3
