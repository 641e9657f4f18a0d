"""What a candidate is gated against while the serving release is in trouble."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest

from edgeq.agent.board import Board
from edgeq.agent.config import load_config
from edgeq.agent.faults import MOST_ACCIDENTS, Fault
from edgeq.agent.prepared import FORMAT, Placement, Prepared
from edgeq.agent.record import Installed, ModelRecord
from edgeq.agent.serving.service import Service
from edgeq.agent.updating.controller import Controller
from edgeq.agent.waiting import cancel
from edgeq.ota.download import Unserved
from edgeq.ota.release import Blob, describe
from edgeq.ota.trust import Goal

OLDER, SERVED, CANDIDATE = (letter * 64 for letter in "abc")


@pytest.fixture
def board(tmp_path):
    path = tmp_path / "agent.toml"
    path.write_text('fleet = "f"\nroot = ""\n[broker]\nurl = "mqtt://localhost"')
    return Board(load_config(path, id="pi", state_dir=tmp_path), lambda: None)


def prove(board, *releases):
    record = ModelRecord()
    for release in releases:
        data = msgspec.json.encode(
            Prepared(FORMAT, "", (Placement(release, release, "numpy", {}),))
        )
        digest = describe(data).sha256
        board.store.path(digest).write_bytes(data)
        installed = Installed(Blob(release, 1), digest, (digest,), tested=time.time())
        record = record.switched(installed, 0).proven()
    board.state_file.commit("m", record)


@asynccontextmanager
async def failing_to_load(board, times, code, stand_in_fails=0):
    """A service whose workers take a moment, and fail that many times on the served release."""
    counts = {SERVED: times, OLDER: stand_in_fails}
    faults = {release: [Fault(code, "it died")] * count for release, count in counts.items()}

    async def open(name, placement):
        await asyncio.sleep(0.03)
        if faults[placement.release]:
            raise faults[placement.release].pop()
        return AsyncMock(placement=placement, fault=None, opened=time.monotonic())

    service = Service("m", board, SimpleNamespace(open=open), lambda: None)
    task = asyncio.create_task(service.run())
    yield service
    await cancel(task)


async def first_baseline(service):
    while True:
        try:
            slot = await service.baseline()
            return slot and slot.placement.release
        except Fault:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("history", [[SERVED], [OLDER, SERVED]], ids=len)
@pytest.mark.parametrize("failures", [MOST_ACCIDENTS - 1, 99])
def test_an_accident_does_not_let_a_candidate_past_the_served_release(board, history, failures):
    async def baseline():
        async with failing_to_load(board, failures, "crashed") as service:
            return await first_baseline(service)

    prove(board, *history)
    stand_in = OLDER if OLDER in history else None
    assert asyncio.run(baseline()) == (SERVED if failures < MOST_ACCIDENTS else stand_in)


def test_an_accident_of_the_stand_in_does_not_leave_a_candidate_ungated(board):
    async def baseline():
        async with failing_to_load(board, 99, "crashed", MOST_ACCIDENTS - 1) as service:
            return await first_baseline(service)

    prove(board, OLDER, SERVED)
    assert asyncio.run(baseline()) == OLDER


def test_damaged_files_are_asked_for_again_before_a_new_release_is(board, monkeypatch):
    async def requests():
        installer = Mock(
            refresh=AsyncMock(side_effect=Unserved("away")),
            install=AsyncMock(side_effect=Unserved("away")),
        )
        async with failing_to_load(board, 99, "damaged") as service:
            await service.settled.wait()
            controller = Controller(service, board, installer)
            task = asyncio.create_task(controller.run())
            while not controller.problems[0]:
                await asyncio.sleep(0.01)
            controller.aim(Goal("m", Blob(CANDIDATE, 1)), [])
            while not installer.install.called:
                await asyncio.sleep(0.01)
            await cancel(task)
        return [name for name, *_ in installer.mock_calls]

    monkeypatch.setattr("edgeq.agent.updating.controller.backoff", lambda *_, most: most)
    prove(board, SERVED)
    board.probed.set()
    assert asyncio.run(requests()) == ["refresh", "refresh", "install"]
