"""Moves one model name toward the plan, mends and retests what it serves, and runs its trials.

`record.next_step` decides, from a snapshot; this carries the step out. It decides again whenever
anything changes, and work in progress is cancelled as soon as it is no longer the next step.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from edgeq.agent.board import Board
from edgeq.agent.faults import Refused, reason_for
from edgeq.agent.record import Action, Installed, ModelRecord, Situation, next_step, obstacle
from edgeq.agent.serving.service import Service
from edgeq.agent.updating.installer import Installer, persist
from edgeq.agent.updating.job import Job
from edgeq.agent.waiting import cancel, until
from edgeq.backoff import backoff
from edgeq.errors import EdgeqError
from edgeq.ota.messages import Attempt, ModelState, Reason
from edgeq.ota.release import Blob
from edgeq.ota.trust import Goal

log = logging.getLogger(__name__)

_LONGEST_REST = 1800.0  # seconds
_SOON = 600.0  # upkeep that is needed again sooner than this is done less and less often


class Controller:
    def __init__(self, service: Service, board: Board, installer: Installer) -> None:
        self._service, self._board, self._installer = service, board, installer
        self._name, self._wake = service.name, asyncio.Event()
        self._goal: Goal | None = None
        self._action, self._job = Action("nothing"), Job()
        self._trials: dict[str, tuple[Job, asyncio.Task[None] | None]] = {}  # by release
        self._upkeep_problem: Reason | None = None
        self._upkeep_rounds, self._rests_until = 0, 0.0

    def aim(self, goal: Goal | None, trials: Sequence[Goal] = ()) -> None:
        if goal != self._goal and self._service.damaged:
            self.reconsider()  # mend what is served first, or there is nothing to gate against
        self._goal = goal
        if goal:
            self._board.state_file.note(self._name, self._record.withdrawing(goal.withdrawn))
        self._aim_trials(trials)
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def reconsider(self) -> None:
        """The board or the release has changed, so upkeep that failed before may now work."""
        self._upkeep_problem, self._upkeep_rounds, self._rests_until = None, 0, 0.0

    @property
    def problems(self) -> list[Reason | None]:
        return [self._upkeep_problem, self._service.problem]

    @property
    def trials(self) -> list[Attempt]:
        return [job.attempt for job, _ in self._trials.values()]

    def state(self) -> ModelState:
        record, serving = self._record, self._service.serving()
        wanted = self._goal.release.sha256 if self._goal and self._goal.release else None
        if self._action.do == "install":
            return ModelState(serving, self._job.attempt)
        if wanted and (reason := self._action.reason or obstacle(record, self._goal)):
            return ModelState(serving, Attempt(wanted, "waiting", (reason,)))
        if refusal := record.refusal(wanted) or record.refusal(record.latest):
            return ModelState(serving, refusal)
        if record.release and (serving is None or serving.release != record.release):
            if problem := self._service.problem:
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
                action = next_step(self._situation())
                if work and (work.done() or action != self._action):
                    ended, work = work, None
                    await cancel(ended)
                    continue
                if work is None:
                    self._action, work = action, self._begin(action)
                self._board.state_changed()
                await until(self._wake, None)
        finally:
            trials, self._trials = self._trials, {}
            for task in (work, *(task for _, task in trials.values())):
                await cancel(task)

    @property
    def _record(self) -> ModelRecord:
        return self._board.state_file[self._name]

    def _situation(self) -> Situation:
        board, serving = self._board, self._record.serving
        prepared = self._service.prepared(serving)
        stale = self._service.damaged or (
            prepared is not None
            and (
                prepared.circumstances != board.circumstances(self._name)
                or any(map(board.can_run, prepared.untried))
            )
        )
        # A clock that jumps back must not put the next test off.
        age = abs(time.time() - serving.tested) if serving else 0
        return Situation(
            self._record,
            self._goal,
            stale=stale,
            untested=age > board.config.retest_hours * 3600,
            resting=time.monotonic() < self._rests_until,
            upkeep_failed=self._upkeep_problem is not None,
            installing=self._action.do == "install" and not self._job.held_up,
        )

    def _begin(self, action: Action) -> asyncio.Task[None] | None:
        name, state_file, record = self._name, self._board.state_file, self._record
        if action.manifest and action.do != "wait":
            self._job = Job(name, action.manifest.sha256, self._board.state_changed)
            work = asyncio.create_task(self._work(action, self._job))
            work.add_done_callback(lambda _: self.wake())
            return work
        if action.do == "swap" and record.previous:
            state_file.note(name, record.switched(record.previous, 0))
        elif action.do == "go back":
            log.warning("%s: %.12s was withdrawn, so the board goes back", name, record.release)
            state_file.note(name, record.gone_back())
        elif action.do == "retire" and self._goal and self._goal.removal:
            log.info("%s: retired", name)
            state_file.note(name, record.retired(for_good=not self._goal.removal.selector))
            for file in record.files - self._board.kept():
                self._board.store.remove(file)
        return None

    async def _work(self, action: Action, job: Job) -> None:
        with self._board.working(job):
            if action.do != "refresh":
                await self._service.verify_files()  # damage makes "refresh" the next step
            if action.do == "install" and action.manifest:
                await self._install(action.manifest, job)
            elif serving := self._record.serving:
                await self._keep_up(serving, action.do == "refresh", job)
        self._board.make_room()

    async def _install(self, manifest: Blob, job: Job) -> None:
        state_file = self._board.state_file

        async def attempt() -> None:
            installed, probation = await self._installer.install(self._service, manifest, job)
            for file in self._record.files:
                self._board.store.renew(file)
            state_file.commit(self._name, self._record.switched(installed, probation))
            self.reconsider()

        log.info("%s: installing %.12s", self._name, job.release)
        job.spread = self._goal.spread if self._goal else 0
        try:
            await persist(job, attempt)
        except Refused as refusal:
            log.warning("%s: refused %.12s: %s", self._name, job.release, refusal)
            refused = Attempt(job.release, "refused", refusal.reasons)
            state_file.note(self._name, self._record.refused(refused))

    async def _keep_up(self, serving: Installed, refresh: bool, job: Job) -> None:
        """Prepares the served release again, or else measures its accuracy again."""
        try:
            if refresh:
                fresh = await self._installer.refresh(self._service, serving.manifest, job)
            else:
                accuracy = await self._installer.retest(self._service, serving.manifest, job)
                fresh = replace(serving, accuracy=accuracy, tested=time.time())
        except (EdgeqError, OSError) as error:
            reason, how = reason_for(error), "prepared" if refresh else "tested"
            text = f"{self._name} cannot be {how} again: {reason.text}"
            self._upkeep_problem = Reason(reason.code, text)
            log.warning("%s", text)
        else:
            self._upkeep_problem = None
            if self._record.release == fresh.release:
                self._board.state_file.note(self._name, replace(self._record, serving=fresh))
            if not refresh:
                return
            self._service.repaired()
        # Even a refresh that works may leave it stale, as when its device is still busy.
        now = time.monotonic()
        self._upkeep_rounds = self._upkeep_rounds + 1 if now - self._rests_until < _SOON else 1
        self._rests_until = now + backoff(self._upkeep_rounds, most=_LONGEST_REST)

    def _aim_trials(self, goals: Sequence[Goal]) -> None:
        """For `edgeq test --on`: releases that are gated against this one, and never installed."""
        wanted = {goal.release.sha256: (goal, goal.release) for goal in goals if goal.release}
        for release in self._trials.keys() - wanted.keys():
            if task := self._trials.pop(release)[1]:
                task.cancel()
        for release, (goal, manifest) in wanted.items():
            new = Job(self._name, release, self._board.state_changed), None
            job, task = self._trials.setdefault(release, new)
            if task is None and goal.blocked:
                job.wait(Reason("blocked", goal.blocked))
            elif task is None:
                self._trials[release] = job, asyncio.create_task(self._try(manifest, job))

    async def _try(self, manifest: Blob, job: Job) -> None:
        reasons: tuple[Reason, ...] = ()
        with self._board.working(job):
            try:
                await persist(job, lambda: self._installer.install(self._service, manifest, job))
            except Refused as refusal:
                reasons = refusal.reasons
        verdict = job.verdict.brief() if job.verdict else None
        job.show(Attempt(job.release, "refused" if reasons else "passed", reasons, verdict=verdict))
        self._board.make_room()
