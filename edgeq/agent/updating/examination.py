"""The agent's side of examining a release: which variants, against what, and on which device."""

import sys
from asyncio import to_thread
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from edgeq.agent.board import Board
from edgeq.agent.child import Child, Handle
from edgeq.agent.faults import Fault, Refused, Throttled
from edgeq.agent.prepared import FORMAT, Placement, Prepared
from edgeq.agent.serving.pool import Pool, Slot
from edgeq.agent.updating.job import Job
from edgeq.agent.worker.protocol import DAMAGED
from edgeq.ota.messages import Reason
from edgeq.ota.release import Blob, Release, Variant
from edgeq.preflight.capabilities import Capabilities
from edgeq.quality.latency import Histogram
from edgeq.quality.verdict import Limits, Measure, Verdict


class Terms(NamedTuple):
    """What a release is held to."""

    limits: Limits = Limits()
    baseline: Slot | None = None
    baseline_score: float | None = None  # on its own samples, if the release has others
    signed_score: float | None = None
    lenient: bool = False  # it is already served, so only a clear failure counts against it


class Examination:
    """One examiner process. Its methods raise Refused for a verdict, and Fault for an accident."""

    def __init__(self, board: Board, pool: Pool, child: Child, job: Job) -> None:
        self._board, self._pool, self._child, self._job = board, pool, child, job

    async def probe(self) -> Capabilities:
        reply = await self._ask("probe", serial=self._board.config.serial)
        return msgspec.convert(reply["capabilities"], Capabilities)

    async def admit(self, release: Release, terms: Terms) -> Prepared:
        """Check and gate each variant that may serve here. The first that can run decides."""
        variants = usable_variants(self._board, release)
        placements: list[Placement] = []
        set_aside: dict[str, Refused | Fault] = {}  # by kind
        for variant in variants:
            try:
                self._job.enter("checking")
                placement = await self._prepare(release, variant)
                placement, verdict = await self._judge(placement, release, variant, terms)
            except (Refused, Fault) as error:
                if isinstance(error, Fault) and not _tpus_own(error, variant, terms.baseline):
                    raise
                set_aside[variant.kind] = error
                continue
            if not placements:
                self._job.verdict = verdict
                _require_passed(verdict)
                fallback = replace(unhurried(terms.limits), shadow_share=0)
                terms = terms._replace(limits=fallback)
            if verdict.outcome == "passed":
                placements.append(placement)
            else:
                set_aside[variant.kind] = Refused(_reasons(verdict))
        tpu_failed = isinstance(set_aside.get("edgetpu"), Fault)
        if not placements:
            raise set_aside["edgetpu" if tpu_failed else variants[-1].kind]
        for kind, why in set_aside.items():
            loser = "edgetpu" if kind == "edgetpu" else "the CPU variant"
            placements[0].interface["passed_over"][loser] = str(why)
        skipped = any(v.kind == "edgetpu" and v not in variants for v in release.variants)
        tpu_untried = tpu_failed or (skipped and self._board.may_use("edgetpu"))
        return Prepared(FORMAT, self._board.circumstances, tuple(placements), tpu_untried)

    async def retest(self, slot: Slot, samples: Blob) -> float | None:
        handles: list[Handle] = []
        candidate = await self._reach(slot, handles)
        reply = await self._ask("retest", handles, candidate=candidate, samples=self._path(samples))
        return msgspec.convert(reply["accuracy"], float | None)

    async def _prepare(self, release: Release, variant: Variant) -> Placement:
        config = self._board.config
        reply = await self._ask(
            "prepare",
            path=self._path(variant.model),
            wanted=config.backend,
            threads=config.threads,
            capabilities=self._board.capabilities,
            release=release,
            labels=self._path(release.labels),
        )
        return Placement(
            self._job.release, variant.model.sha256, reply["backend"], reply["interface"]
        )

    async def _judge(
        self,
        placement: Placement,
        release: Release,
        variant: Variant,
        terms: Terms,
    ) -> tuple[Placement, Verdict]:
        limits, baseline = terms.limits, terms.baseline
        async with self._loaded(placement) as candidate:
            handles: list[Handle] = []
            self._job.enter("testing")
            reply = await self._ask(
                "judge",
                handles,
                candidate=await self._reach(candidate, handles),
                baseline=await self._reach(baseline, handles) if baseline else None,
                samples=self._path(release.samples),
                recording=self._path(variant.recording),
                limits=limits,
                baseline_score=terms.baseline_score,
                signed_score=terms.signed_score,
                lenient=terms.lenient,
            )
            verdict = msgspec.convert(reply["verdict"], Verdict)
            if verdict.outcome == "passed" and baseline and limits.shadow_share:
                verdict = verdict.adding(*await self._shadow(candidate, baseline, limits))
        latency = msgspec.convert(reply["latency"], Histogram | None)
        found = {"accuracy": verdict.accuracy, "latency": latency, "reference": reply["reference"]}
        if score := verdict.of_kind("score"):
            found["metric"] = score.name
        return replace(placement, **found), verdict

    async def _shadow(
        self, candidate: Slot | Placement, live: Slot, limits: Limits
    ) -> list[Measure]:
        if live.placement.interface["stateful"]:
            text = "a model with state cannot shadow on a share of calls. Deploy without --shadow"
            return [Measure("shadow agreement", "inconclusive", text, kind="agreement")]
        handles: list[Handle] = []
        spec, seconds = await self._reach(candidate, handles), self._board.config.shadow_seconds
        handles.append(await _connection(live, tap=limits.shadow_share))
        reply = await self._ask("shadow", handles, candidate=spec, limits=limits, seconds=seconds)
        return msgspec.convert(reply["measures"], list[Measure])

    @asynccontextmanager
    async def _loaded(self, placement: Placement) -> AsyncIterator[Slot | Placement]:
        """A candidate for a shared device goes into that device's worker, beside the live one."""
        if not placement.shared:
            yield placement
            return
        try:
            slot = await self._pool.open(self._job.name, placement)
        except Fault as fault:
            if fault.blameless or fault.code in ("crashed", "hung"):
                raise
            raise Refused([Reason(fault.code, str(fault))]) from None
        try:
            yield slot
        except Fault as fault:
            await slot.worker.check()
            raise slot.fault or fault from None  # the worker's end explains the examiner's
        finally:
            await slot.close()

    async def _reach(self, model: Slot | Placement, handles: list[Handle]) -> Any:
        """How the examiner gets at a model: from its file if it can, else through its worker."""
        store = self._board.store
        if isinstance(model, Slot):
            if model.placement.shared or not await to_thread(store.intact, model.placement.sha256):
                handles.append(await _connection(model))
                return "connection"
            model = model.placement
        return model.spec(store, self._board.config) | {"reference": None}

    async def _ask(self, do: str, handles: Sequence[Handle] = (), **request: Any) -> dict[str, Any]:
        patience = 30 * self._board.config.hang_seconds  # compiling is the longest silence
        reply = await self._child.ask(msgspec.to_builtins({"do": do, **request}), patience, handles)
        while "progress" in reply:
            self._job.enter("testing", reply["progress"])
            reply = await self._child.ask({}, patience)
        if "refusals" in reply:
            raise Refused(Reason(*pair) for pair in reply["refusals"])
        return reply

    def _path(self, blob: Blob | None) -> str | None:
        return str(self._board.store.path(blob.sha256)) if blob else None


@asynccontextmanager
async def examination(board: Board, pool: Pool, job: Job) -> AsyncIterator[Examination]:
    command = [sys.executable, "-P", "-m", "edgeq.agent.examiner"]
    child = await Child.start("examiner", command, board.config)
    try:
        yield Examination(board, pool, child, job)
    finally:
        await child.kill()


def usable_variants(board: Board, release: Release) -> list[Variant]:
    """Those worth fetching. If none is, all of them, so that the check can say why."""
    tpu, cpu = board.has_tpu and board.may_use("edgetpu"), board.config.backend != "edgetpu"
    usable = [v for v in release.variants if (tpu if v.kind == "edgetpu" else cpu)]
    return usable or list(release.variants)


def _tpus_own(fault: Fault, variant: Variant, baseline: Slot | None) -> bool:
    """A mismatched libedgetpu crashes on every model, so only a TPU that serves is above blame."""
    tpu_serves = baseline is not None and baseline.placement.backend == "edgetpu"
    return variant.kind == "edgetpu" and fault.code != DAMAGED and not tpu_serves


def unhurried(limits: Limits) -> Limits:
    return replace(limits, max_latency_ms=None, max_slowdown=1e9)


async def _connection(slot: Slot, tap: float = 0) -> Handle:
    try:
        return await slot.connection(tap)
    except Fault as fault:
        raise Fault("unavailable", f"a worker stopped during the test: {fault}") from None


def _require_passed(verdict: Verdict) -> None:
    if verdict.retry:
        raise Throttled("; ".join(verdict.reasons))
    if verdict.outcome != "passed":
        raise Refused(_reasons(verdict))


def _reasons(verdict: Verdict) -> list[Reason]:
    return [Reason(m.name, m.text) for m in verdict.measures if m.outcome != "passed"]
