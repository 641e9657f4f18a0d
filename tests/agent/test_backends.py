"""A backend that edgeq has never heard of, and a variant that this edgeq has no backend for."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from edgeq.agent.faults import Refused
from edgeq.agent.supervision import supervised
from edgeq.agent.updating.examination import usable_variants
from edgeq.ota.release import Blob, Release, Variant, read_release, write_release
from tests.support.agent import LocalAgent
from tests.support.numbered import gate_flags, write_numbered

TOY = {"EDGEQ_BACKENDS": "tests.support.toy_backend", "PYTHONPATH": str(Path(__file__).parents[2])}


def test_a_backend_from_one_file_is_checked_and_chosen_on_the_command_line(tmp_path):
    command = [sys.executable, "-m", "edgeq", "check", "--json", write_numbered(tmp_path, 1)]
    assert json.loads(subprocess.check_output(command, env=os.environ | TOY))["backend"] == "toy"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_board_serves_on_it_with_the_quickest_tuning_and_shares_its_cores_out(fleet):
    def tuning(name):
        return agent.models().get(name, {}).get("serving", {}).get("notes", [""])[-1]

    agent = LocalAgent(fleet, backend="toy", environment=TOY, report_seconds=0.2).start()
    os.sched_setaffinity(agent.process.pid, sorted(os.sched_getaffinity(0))[:2])
    fleet.await_online(1)
    agent.deploy(1, *gate_flags(fleet.home, 8))
    assert (agent.number(), agent.connect().backend) == (1, "toy")
    assert tuning("fashion") == "gear = high, threads = 2"
    fleet.deploy(write_numbered(fleet.home, 2), name="other")
    agent.until(lambda: tuning("fashion") == tuning("other") == "gear = high, threads = 1")


def test_a_variant_of_an_unknown_kind_is_passed_over():
    new, old = (Variant(kind, Blob("0" * 64, 1)) for kind in ("hailo", "cpu"))
    release = Release(format=1, fleet="f", name="m", number=1, variants=(new, old))
    assert usable_variants(Mock(), read_release(write_release(release))) == [old]
    with pytest.raises(Refused, match="for hailo"):
        usable_variants(Mock(), replace(release, variants=(new,)))


def test_a_part_that_fails_is_reported_and_started_again(monkeypatch):
    async def work():
        if not board.report.called:
            raise OSError("no such folder")

    board = Mock()
    monkeypatch.setattr("edgeq.agent.supervision.backoff", lambda *_, most: 0)
    asyncio.run(supervised(board, "telemetry", work))
    assert board.report.call_args.args[1].text == "telemetry failed: no such folder"
