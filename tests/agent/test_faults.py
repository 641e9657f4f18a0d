"""A real agent while its workers, disk, clock and network fail."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from edgeq.agent.record import MOST_DEATHS
from edgeq.fleet.security.signing import Signing
from edgeq.fleet.storage.ledger import Ledger
from edgeq.ota.link import Link
from edgeq.ota.messages import Bundle, encode
from tests.support.agent import LocalAgent
from tests.support.fleet import LocalFleet
from tests.support.mishaps import LyingNetwork, SmallDisk, needs_mounts
from tests.support.numbered import gate_flags, sample

ON_PROBATION = ("--probation", "10m")


def problems(agent):
    return {problem["code"] for problem in agent.fleet.devices()[agent.id]["problems"]}


@pytest.mark.parametrize("code", ["crashed", "hung", "memory"])
def test_a_release_that_fails_on_probation_is_left_for_good(fleet, agent, code):
    agent.deploy(2, *ON_PROBATION, wait=False)
    agent.await_phase("probation")
    agent.until(lambda: len(agent.workers()) == 1)
    fleet.stop_server()  # the board must manage alone
    if code == "memory":
        agent.reload(worker_mb=1)
    else:
        with agent.called() as numbers:
            agent.reload(hang_seconds=1 if code == "hung" else 10)
            os.kill(*agent.workers(), signal.SIGKILL if code == "crashed" else signal.SIGSTOP)
            agent.await_phase("reverted")
        assert numbers[-1] == 1
    assert agent.await_phase("reverted")["reasons"][0][0] == code

    agent.kill()
    agent.configure(backend="numpy")
    agent.start()
    fleet.start_server()
    rollout = agent.until(lambda: (r := fleet.status()["rollouts"][0])["state"] == "halted" and r)
    assert rollout["causes"][0]["code"] == code
    assert agent.number() == 1


def test_the_agents_own_death_counts_against_a_release_only_when_it_recurs(agent):
    agent.deploy(2, *ON_PROBATION, wait=False)
    agent.await_phase("probation")
    agent.stop()
    for _ in range(MOST_DEATHS):
        agent.start()
        assert agent.until(agent.number) == 2
        agent.kill()
    agent.start()
    assert agent.until(agent.number) == 1
    assert "went down" in agent.await_phase("reverted")["reasons"][0][1]


@pytest.mark.broker
def test_a_proven_release_outlives_its_worker_its_agent_and_the_broker(broker, agent):
    with agent.called() as numbers:
        for _ in range(2):
            (worker,) = agent.until(agent.workers)
            os.kill(worker, signal.SIGKILL)
            agent.until(lambda old=worker: old not in agent.workers() and agent.number())
        agent.until(lambda: "crashed" in problems(agent))
        broker.kill()
        agent.kill()
        agent.start()
    assert numbers == [1]


def test_an_examiner_that_keeps_dying_is_the_releases_fault(agent):
    agent.deploy(2, wait=False)

    def refused():
        for pid in agent.examiners():
            with suppress(ProcessLookupError):  # the last round's signal has just taken it
                os.kill(pid, signal.SIGKILL)
        return agent.attempt().get("phase") == "refused"

    agent.until(refused)
    assert "the examiner died" in agent.attempt()["reasons"][0][1]
    assert agent.number() == 1


def test_one_crash_while_a_proven_release_loads_does_not_bring_back_the_one_before(agent):
    agent.deploy(2)
    agent.kill()
    agent.start()
    os.kill(agent.catch_worker(), signal.SIGKILL)
    assert agent.until(agent.number) == 2


@needs_mounts
def test_a_full_disk_shows_in_status_and_heals(fleet):
    with SmallDisk(fleet.home / "pi", 17) as disk:
        agent = LocalAgent(fleet, disk=disk, backend="numpy", report_seconds=0.2).start()
        fleet.await_online(1)
        agent.deploy(1, *gate_flags(fleet.home))

        def waits(release, words):
            update = agent.reported()["update"] or {}
            return update.get("release") == release and words in " ".join(update["reasons"])

        with agent.called() as numbers:
            agent.deploy(2, bulk=2_500_000, wait=False)
            agent.until(lambda: waits(2, "the release needs"))
            disk.fill()
            agent.deploy(3, wait=False)
            agent.until(lambda: "disk-full" in problems(agent) and waits(3, "disk is full"))
            disk.empty()
            agent.until(lambda: agent.number() == 3)
        assert numbers == [1, 3]
        agent.kill()


@needs_mounts
def test_a_disk_that_has_turned_read_only_stops_installs_but_not_inference(fleet):
    with SmallDisk(fleet.home / "pi", 32) as disk:
        settings = {"socket": str(fleet.home / "pi.sock"), "report_seconds": 0.2}
        agent = LocalAgent(fleet, disk=disk, backend="numpy", **settings).start()
        fleet.await_online(1)
        agent.deploy(1, *gate_flags(fleet.home))
        agent.kill()
        for litter in (".half-written.tmp", "spool.db", "store/partial/old"):
            (agent.folder / litter).write_bytes(b"litter" * 1000)
        disk.remount("ro")
        agent.configure(backend="numpy", store_mb=0.001, retest_hours=0.0001, **settings)
        agent.start()
        assert agent.until(agent.number, 15) == 1
        with agent.called() as numbers:
            agent.until(lambda: "read-only" in problems(agent), 15)
            agent.deploy(2, wait=False)
            assert "read-only" in agent.await_phase("waiting")["reasons"][0][1]
            disk.remount("rw")
            agent.until(lambda: agent.number() == 2)
        assert numbers == [1, 2] and "Traceback" not in agent.log()
        agent.kill()


def test_a_wrong_clock_stops_installs_but_not_inference_and_heals(fleet, agent, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        "real = time.time\n"
        f"time.time = lambda: real() + 4e8 * os.path.exists({str(tmp_path / 'ahead')!r})\n"
    )
    (tmp_path / "ahead").touch()
    agent.kill()
    agent.environment["PYTHONPATH"] = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    agent.start()
    agent.deploy(2, wait=False)
    assert "Set the clock" in agent.await_phase("waiting")["reasons"][0][1]
    agent.until(lambda: "expired" in problems(agent))
    assert agent.number() == 1
    (tmp_path / "ahead").unlink()
    agent.until(lambda: agent.number() == 2 and not problems(agent))

    agent.until(lambda: fleet.status()["rollouts"][0]["state"] == "completed")
    (tmp_path / "ahead").touch()  # nor does it hold up going back
    fleet.run("rollback", "fashion", "--wait")
    assert agent.number() == 1


@pytest.mark.broker
def test_no_report_is_lost_or_counted_twice_in_an_outage_with_a_restart(fleet, broker, agent):
    def call(count):
        with agent.connect() as runner:
            for _ in range(count):
                runner.run(sample(0))

    call(10)
    agent.until(lambda: agent.reported()["calls"] == 10)
    broker.kill()
    call(200)
    agent.stop()
    agent.start()
    agent.until(agent.state)
    call(3000)
    broker.start()
    agent.until(lambda: agent.reported()["calls"] >= 3210)
    reports = fleet.devices()[agent.id]["reports"]
    agent.until(lambda: fleet.devices()[agent.id]["reports"] > reports + 2)
    assert agent.reported()["calls"] == 3210


def test_a_release_arrives_through_a_network_that_lies(fleet, broker):
    with LyingNetwork(broker.port, rate=0.15) as network:
        agent = LocalAgent(fleet, url=network.url, backend="numpy", report_seconds=0.2).start()
        fleet.await_online(1)
        agent.deploy(1, bulk=4_000_000)
        assert agent.number() == 1 and sum(network.counts.values()) > 0


def test_an_altered_file_and_another_fleets_plan_install_nothing(fleet, broker, agent):
    fleet.stop_server()
    with fleet.open() as opened:
        folder, topics = opened.files.path("0" * 64).parent, opened.topics
    known = set(folder.iterdir())
    agent.deploy(2, wait=False)
    for file in set(folder.iterdir()) - known:
        if not (data := file.read_bytes()).startswith(b"{"):  # the model and its deltas
            file.chmod(0o600)
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    fleet.start_server()
    assert "another hash" in agent.await_phase("waiting")["reasons"][0][1]

    with LocalFleet(fleet.home / "other") as other, other.open() as opened:
        now = time.time()
        bundle = Signing(opened).publish(Ledger(opened.db).plan(now), now).bundle
    link = Link(broker.address, "stranger")
    link.start()
    agent.until(lambda: link.publish(topics.plan, encode(Bundle(bundle))))
    link.stop()
    agent.until(lambda: "untrusted" in problems(agent))
    assert agent.number() == 1


def test_a_second_agent_on_one_folder_is_turned_away(fleet, agent):
    command = [sys.executable, "-m", "edgeq", "agent", "--config", agent.config, "--id", "twin"]
    done = subprocess.run([*command, "--state-dir", agent.folder], capture_output=True, check=False)
    assert done.returncode == 2 and b"another agent is using" in done.stderr
    assert agent.number() == 1
