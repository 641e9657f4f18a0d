"""Moves one model name toward the plan.

`record.next_step` decides; this carries the step out. It decides again whenever anything changes,
and work in progress is cancelled as soon as it is no longer the next step.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from edgeq.agent.board import Board
from edgeq.agent.faults import Refused
from edgeq.agent.record import Record, Step, next_step
from edgeq.agent.serving.service import Service
from edgeq.agent.updating.installer import Installer, persist
from edgeq.agent.updating.job import Job
from edgeq.agent.updating.upkeep import Upkeep
from edgeq.agent.waiting import cancel, until
from edgeq.ota.messages import Attempt, ModelState, Reason
from edgeq.ota.release import Blob

if TYPE_CHECKING:
    from edgeq.ota.trust import Goal

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self, service: Service, board: Board, installer: Installer, changed: Callable[[], None]
    ) -> None:
        self.service, self._board, self._installer = service, board, installer
        self._name, self._changed = service.name, changed
        self._goal: Goal | None = None
        self._retired = False
        self._step, self._job = Step("nothing"), Job()
        self._wake = asyncio.Event()
        self.upkeep = Upkeep(service, board, installer)

    def aim(self, goal: "Goal | None", retired: bool) -> None:
        if goal != self._goal and self.service.damaged:
            self.upkeep.reset()  # mend what is served first, or there is nothing to gate against
        self._goal, self._retired = goal, retired
        self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    def state(self) -> ModelState:
        record, serving = self._record, self.service.serving()
        wanted = self._goal.release.sha256 if self._goal and self._goal.release else None
        if self._step.do == "install":
            return ModelState(serving, self._job.attempt)
        if self._step.do == "wait" and wanted:
            reason = Reason("blocked", self._step.reason)
            return ModelState(serving, Attempt(wanted, "waiting", (reason,)))
        if refusal := record.refusal(wanted) or record.refusal(record.latest):
            return ModelState(serving, refusal)
        if record.release and (serving is None or serving.release != record.release):
            if problem := self.service.problem:
                return ModelState(serving, Attempt(record.release, "waiting", (problem,)))
            return ModelState(serving, Attempt(record.release, "checking"))
        if record.release and record.probation is not None:
            return ModelState(serving, Attempt(record.release, "probation"))
        return ModelState(serving)

    async def run(self) -> None:
        await self._board.probed.wait()
        work: asyncio.Task[None] | None = None
        try:
            while True:
                self._wake.clear()
                step = self._decide()
                if work and (work.done() or step != self._step):
                    await cancel(work)
                    work = None
                    continue
                if work is None:
                    self._step, work = step, self._begin(step)
                self._changed()
                await until(self._wake, None)
        finally:
            await cancel(work)

    @property
    def _record(self) -> Record:
        return self._board.ledger[self._name]

    def _decide(self) -> Step:
        serving = self._record.serving
        # Mending that has failed once does not interrupt an install that can do without it.
        installing = self._step.do == "install" and self._job.attempt.phase != "waiting"
        put_off = installing and self.upkeep.problem
        return next_step(
            self._record,
            self._goal,
            retired=self._retired,
            stale=bool(serving and not put_off and self.upkeep.stale(serving)),
            retest=bool(serving and self.upkeep.untested(serving)),
        )

    def _begin(self, step: Step) -> asyncio.Task[None] | None:
        name, ledger, record = self._name, self._board.ledger, self._record
        if step.manifest and step.do != "wait":
            self._job = Job(name, step.manifest.sha256, self._changed)
            work = asyncio.create_task(self._work(step, self._job))
            work.add_done_callback(lambda _: self._wake.set())
            return work
        if step.do == "swap" and record.previous:
            ledger.note(name, record.switched(record.previous, 0))
        elif step.do == "go back":
            log.warning("%s: %.12s was withdrawn, so the board goes back", name, record.release)
            ledger.note(name, record.gone_back())
        elif step.do == "retire":
            log.info("%s: retired", name)
            ledger.note(name, Record())
            for file in record.files - self._board.kept():
                self._board.store.remove(file)
        return None

    async def _work(self, step: Step, job: Job) -> None:
        with self._board.working(job):
            if step.do != "refresh":
                await self.service.verify_files()  # damage makes "refresh" the next step
            if step.do == "install" and step.manifest:
                await self._install(step.manifest, job)
            elif serving := self._record.serving:
                upkeep = self.upkeep.refresh if step.do == "refresh" else self.upkeep.retest
                await upkeep(serving, job)
        self._board.make_room()

    async def _install(self, manifest: Blob, job: Job) -> None:
        ledger = self._board.ledger

        async def attempt() -> None:
            installed, probation = await self._installer.install(self.service, manifest, job)
            for file in self._record.files:
                self._board.store.renew(file)
            ledger.commit(self._name, self._record.switched(installed, probation))
            self.upkeep.reset()

        log.info("%s: installing %.12s", self._name, job.release)
        job.spread = self._goal.spread if self._goal else 0
        try:
            await persist(job, attempt)
        except Refused as refusal:
            log.warning("%s: refused %.12s: %s", self._name, job.release, refusal)
            refused = Attempt(job.release, "refused", refusal.reasons)
            ledger.note(self._name, self._record.refused(refused))
