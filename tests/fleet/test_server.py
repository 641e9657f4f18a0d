"""The commands and the server, through a real broker, with simulated boards."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeq.ota import messages as m
from edgeq.ota.link import Link
from tests.support import demo
from tests.support.boards import populate, swarm_of
from tests.support.broker import eventually
from tests.support.coral import compiled
from tests.support.fleet import LocalFleet

pytestmark = pytest.mark.broker

STAGED = ("--stages", "1%,10%,100%")
REFUSAL = "refused", ("accuracy", "accuracy fell from 92% to 85%")


def served(fleet):
    return Counter(fleet.releases().values())


def rollout(fleet):
    return fleet.status()["rollouts"][0]


@pytest.fixture
def on_v1(fleet, swarm):
    populate(fleet, swarm, 20)
    fleet.deploy(demo.V1, *demo.GATE_FLAGS)


def test_a_release_goes_out_in_stages_and_unchanged_files_are_not_sent_again(fleet, swarm, on_v1):
    before = swarm.counts["bytes"]
    report = json.loads(fleet.deploy(demo.V2, *STAGED, "--json"))
    assert [stage["serving"] for stage in report["rollout"]["stages"]] == [1, 1, 18]
    assert served(fleet) == {2: 20}
    assert (swarm.counts["bytes"] - before) / 20 < demo.V2.stat().st_size
    actions = [event["action"] for event in json.loads(fleet.run("rollout", "log", "--json"))]
    assert actions[-5:] == ["deployed", *["stage opened"] * 3, "completed"]


def test_a_release_that_fails_its_gate_reaches_only_the_first_stage(fleet, swarm, on_v1):
    swarm.judge.verdicts[2] = lambda device: REFUSAL
    said = fleet.deploy(demo.WORSE, "--boards-only", *STAGED, exit_code=1)
    (canary,) = swarm.judge.reached(2)
    assert f"{canary}: accuracy fell from 92% to 85%" in said
    assert served(fleet) == {1: 20}


def test_when_a_later_stage_halts_the_boards_that_had_switched_go_back(fleet, swarm, on_v1):
    swarm.judge.verdicts[2] = lambda device: REFUSAL if len(swarm.judge.reached(2)) > 10 else None
    fleet.deploy(demo.V2, *STAGED, exit_code=1)
    assert sum(stage["serving"] for stage in rollout(fleet)["stages"]) > 1
    eventually(lambda: served(fleet) == {1: 20})


def test_an_offline_canary_is_replaced_and_catches_up_when_it_returns(fleet, swarm, on_v1):
    swarm.judge.verdicts[2] = lambda device: (
        ("testing",) if len(swarm.judge.reached(2)) == 1 else None
    )
    fleet.deploy(demo.V2, *STAGED, wait=False)
    canary = swarm.boards[eventually(lambda: swarm.judge.reached(2)).pop()]
    swarm.call(canary.disconnect)
    eventually(lambda: rollout(fleet)["state"] == "completed")
    assert served(fleet) == {2: 19, 1: 1}
    canary.models["fashion"] = m.ModelState(canary.models["fashion"].serving)
    swarm.call(canary.connect)
    eventually(lambda: served(fleet) == {2: 20})


def test_pause_resume_and_abort(fleet, swarm, on_v1):
    fleet.deploy(demo.V2, "--stages", "10,50,100", "--soak", "1h", wait=False)
    eventually(lambda: served(fleet) == {2: 2, 1: 18})
    assert "is running" in fleet.run("rollout", "resume", "fashion", exit_code=2)
    for command, state in [("pause", "paused"), ("resume", "running"), ("abort", "aborted")]:
        fleet.run("rollout", command, "fashion")
        assert rollout(fleet)["state"] == state
    eventually(lambda: served(fleet) == {1: 20})
    assert len(swarm.judge.reached(2)) == 2


def test_boards_keep_a_superseded_release_while_the_next_is_tried(fleet, swarm, on_v1):
    fleet.deploy(demo.V2, "--stages", "50,100", "--soak", "1h", wait=False)
    eventually(lambda: served(fleet) == {2: 10, 1: 10})
    swarm.judge.verdicts[3] = lambda device: REFUSAL
    fleet.deploy(demo.WORSE, "--boards-only", *STAGED, exit_code=1)
    assert [each["state"] for each in fleet.status()["rollouts"]] == [
        "halted",
        "paused",
        "completed",
    ]
    assert served(fleet) == {2: 10, 1: 10}


def test_a_pinned_board_sits_out_rollouts_until_it_is_unpinned(fleet, swarm, on_v1):
    fleet.run("rollout", "pin", "fashion", "pi-3")
    fleet.deploy(demo.V2)
    assert (served(fleet), fleet.releases()["pi-3"]) == ({2: 19, 1: 1}, 1)
    assert "pinned" in fleet.run("status", "--on", "id=pi-3")
    assert "It has #2, #1" in fleet.run(
        "rollout", "pin", "fashion", "pi-3", "--release", 9, exit_code=2
    )
    fleet.run("rollout", "unpin", "fashion", "pi-3")
    eventually(lambda: served(fleet) == {2: 20})


def test_rollback_passes_over_halted_releases_and_remove_retires_the_model(fleet, swarm, on_v1):
    swarm.judge.verdicts[2] = lambda device: REFUSAL
    fleet.deploy(demo.WORSE, "--boards-only", exit_code=1)
    fleet.deploy(demo.V2)
    fleet.deploy(demo.V1, name="other")
    before = swarm.counts["Want"]
    assert "20 of 20" in fleet.run("rollback", "fashion", "--wait")
    assert (served(fleet), swarm.counts["Want"]) == ({1: 20}, before)
    withdraw_first = "rollback", "fashion", "--release", 1
    assert "no earlier completed release" in fleet.run(*withdraw_first, exit_code=2)
    fleet.run("remove", "fashion", "--wait")
    assert (served(fleet), set(fleet.releases("other").values())) == ({None: 20}, {1})
    assert "It has other" in fleet.run("rollback", "fashion", exit_code=2)


def test_a_rollback_that_a_board_refuses_says_so(fleet, swarm, on_v1):
    fleet.deploy(demo.V2)
    swarm.judge.verdicts[1] = lambda device: REFUSAL if device == "pi-7" else None
    assert "pi-7: accuracy fell" in fleet.run("rollback", "fashion", "--wait", exit_code=1)


def test_rollouts_to_different_labels_run_side_by_side(fleet, swarm):
    populate(fleet, swarm, 4, site="lab")
    populate(fleet, swarm, 2, site="depot")
    slowly = "--stages", "50,100", "--soak", "1h"
    fleet.deploy(demo.V1, *demo.GATE_FLAGS, "--on", "site=lab", *slowly, wait=False)
    fleet.deploy(demo.V2, "--on", "site=depot")
    eventually(lambda: served(fleet) == {1: 2, None: 2, 2: 2})
    assert [each["state"] for each in fleet.status()["rollouts"]] == ["completed", "running"]
    assert "no board has a label called sight. They have " in fleet.deploy(
        demo.V2, "--on", "sight!=lab", "--dry-run"
    )


def test_each_profile_is_checked_and_those_that_cannot_run_it_are_left_out(fleet, swarm, tmp_path):
    populate(fleet, swarm, 3)
    populate(fleet, swarm, 1, "coral-usb")
    tpu = tmp_path / "tpu.tflite"
    tpu.write_bytes(compiled(demo.V1.read_bytes()))
    both = json.loads(fleet.deploy(demo.V1, tpu, "--dry-run", "--json"))
    assert [(t["board"], t["variant"], t["backend"]) for t in both["targets"]] == [
        ("pi4", "cpu", "native"),
        ("coral-usb", "edgetpu", "edgetpu"),
    ]
    assert fleet.status()["rollouts"] == []
    assert "Edge TPU" in fleet.deploy(tpu, "--on", "board=pi4", exit_code=1)
    assert "cannot run it" in fleet.deploy(tpu)
    assert swarm.judge.reached(1) == {"pi-3"}
    assert "pi-0, pi-1, pi-2: fashion: " in fleet.run("status")
    assert fleet.devices()["pi-0"]["models"]["fashion"]["update"]["phase"] == "refused"


def test_a_server_killed_in_mid_rollout_carries_on_and_loses_no_report(tmp_path, broker):
    with LocalFleet(tmp_path, broker.url) as fleet, swarm_of(fleet) as swarm:
        swarm.reporting = False
        fleet.start_server(process=True)
        populate(fleet, swarm, 10)
        fleet.deploy(demo.V1, *demo.GATE_FLAGS, "--stages", "20,100", "--soak", "2s", wait=False)
        eventually(lambda: served(fleet)[1])
        assert "already running" in fleet.run("server", exit_code=2)
        for board in swarm.boards.values():
            swarm.call(board.report)
        fleet.kill("server")
        assert not any(device["online"] for device in fleet.devices().values())
        broker.restart()
        for board in swarm.boards.values():
            swarm.call(board.report)
        fleet.start_server(process=True)
        eventually(lambda: rollout(fleet)["state"] == "completed")
        eventually(lambda: all(b.reports == 2 and not b.spool for b in swarm.boards.values()))
        assert [device["reports"] for device in fleet.devices().values()] == [2] * 10


def test_a_board_that_missed_the_plan_is_sent_its_own_copy_and_junk_is_ignored(fleet, broker):
    heard = []
    with fleet.open() as opened:
        topics = opened.topics
    link = Link(
        broker.address, "pi", [topics.down("pi")], lambda _, data: heard.append(m.decode_down(data))
    )
    link.start()
    try:

        def asked():
            for topic in (topics.up("pi"), topics.want("pi"), topics.up("..")):
                link.publish(topic, b"\xc1 junk")
            link.publish(topics.want("pi"), m.encode(m.Want("0" * 64)))
            link.publish(topics.up("pi"), m.encode(m.State("b", 1, 0, "p")))
            return {m.Bundle, m.Missing} <= set(map(type, heard))

        eventually(asked)
    finally:
        link.stop()
    assert list(fleet.devices()) == ["pi"]


def test_waiting_with_nobody_to_wait_for_is_inconclusive(fleet, swarm, monkeypatch):
    monkeypatch.setattr("edgeq.fleet.rollouts.waiting.NOBODY_FOR", 0.1)
    monkeypatch.setattr("edgeq.fleet.rollouts.waiting.COMING_BACK", 1)
    assert "no target is online" in fleet.deploy(demo.V1, *demo.GATE_FLAGS, exit_code=3)
    assert "waiting for a target to come online" in fleet.run("status")
    populate(fleet, swarm, 1)
    eventually(lambda: served(fleet) == {1: 1})
    swarm.judge.verdicts[2] = lambda device: ("waiting", ("disk-full", "no room\x1b[2J"))
    fleet.deploy(demo.V2, wait=False)
    eventually(lambda: rollout(fleet)["causes"])
    assert "pi-0: no room [2J" in fleet.run("status")
    assert "the time is up" in fleet.deploy(
        demo.V2, "--stages", "50,100", "--soak", "1h", "--timeout", "0", exit_code=3
    )
    fleet.stop_server()
    assert "server is not running" in fleet.deploy(demo.V2, exit_code=3)


def test_a_new_servers_boards_are_given_time_to_find_it(fleet, swarm, monkeypatch):
    def join():
        eventually(lambda: [each["online"] for each in fleet.status()["rollouts"]] == [0])
        time.sleep(0.5)
        swarm.add("pi")

    monkeypatch.setattr("edgeq.fleet.rollouts.waiting.NOBODY_FOR", 0)
    monkeypatch.setattr("edgeq.fleet.rollouts.waiting.COMING_BACK", 600)
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(join)
        fleet.deploy(demo.V1)
        joining.result()
    assert fleet.releases() == {"pi": 1}
