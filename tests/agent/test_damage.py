"""A real agent whose stored files rot."""

import os
import shutil
import signal

import pytest

from edgeq.ota.release import describe
from tests.support.numbered import numbered


def model_file(agent, number):
    return agent.folder / "store" / "files" / describe(numbered(number)).sha256


def rot(agent):
    for file in agent.served_files():
        file.write_bytes(b"rot")


def test_the_release_before_stands_in_until_damaged_files_are_fetched_again(fleet, agent):
    agent.deploy(2)
    agent.kill()
    fleet.stop_server()
    model_file(agent, 2).write_bytes(numbered(2)[:-1] + b"?")
    agent.start()
    assert agent.until(agent.number) == 1
    fleet.start_server()
    agent.until(lambda: agent.number() == 2)

    agent.kill()
    for file in (*agent.folder.glob("store/files/*"), *agent.folder.glob("*.json")):
        file.write_bytes(b"\xff" + file.read_bytes()[1:])
    agent.start()
    assert agent.until(agent.number) == 2


def test_a_board_whose_own_files_cannot_be_read_rebuilds_them_from_the_plan(agent):
    agent.kill()
    for file in (model_file(agent, 1), *agent.folder.glob("*.json")):
        file.unlink()
        file.symlink_to("/proc/self/mem")  # reading it fails as a bad sector does, with EIO
    agent.start()
    assert agent.until(agent.number, 20) == 1


def test_damage_that_a_refused_release_brings_to_light_is_mended(fleet, agent):
    agent.deploy(2)
    model_file(agent, 2).write_bytes(b"rot")
    agent.deploy(3, wrong=True, exit_code=1)
    fleet.stop_server()
    agent.kill()
    agent.start()
    assert agent.until(agent.number) == 2


@pytest.mark.parametrize("flags", [[], ["--no-gate"]])
def test_a_board_mends_the_release_that_it_would_go_back_to_before_it_leaves_it(
    fleet, agent, flags
):
    rot(agent)
    agent.deploy(2, "--probation", "10m", *flags, wait=False)
    agent.await_phase("probation")
    agent.until(lambda: len(agent.workers()) == 1)
    fleet.stop_server()
    os.kill(*agent.workers(), signal.SIGKILL)
    agent.await_phase("reverted")
    assert agent.number() == 1


def test_an_update_goes_ahead_when_the_server_no_longer_has_the_damaged_file(fleet, agent):
    with fleet.open() as opened:
        model = opened.release(agent.served()["manifest"]["sha256"]).variants[0].model
        for file in (model, *model.deltas):
            opened.files.path(file.sha256).unlink()
    model_file(agent, 1).write_bytes(b"rot")
    scaling = ["--mean", 0, "--std", 1]  # which would otherwise come from that file
    with agent.called() as numbers:
        assert "accuracy" in agent.deploy(2, *scaling, wrong=True, exit_code=1)
        agent.deploy(3, *scaling)
    assert numbers == [1, 3]
    agent.until(lambda: not agent.state().get("problems"))


def test_a_file_that_goes_missing_is_fetched_again_while_apps_are_answered(agent):
    with agent.called() as numbers:
        model_file(agent, 1).unlink()
        agent.until(lambda: agent.whole() and not agent.state().get("problems"), 20)
    assert numbers == [1]


def test_accuracy_is_measured_again_and_every_file_is_mended_on_the_way(agent):
    before = agent.served()
    rot(agent)
    agent.reload(retest_hours=0.0003)
    agent.until(lambda: agent.served()["tested"] > before["tested"] and agent.whole(), 20)
    assert agent.reported()["accuracy"] == 1


@pytest.mark.parametrize("folder", ["store", "store/partial"])
def test_a_deleted_store_costs_no_call_and_no_update(agent, folder):
    with agent.called() as numbers:
        shutil.rmtree(agent.folder / folder)
        agent.until(agent.whole)
        agent.deploy(2)
    assert numbers == [1, 2]
