"""Takes a release from its signed id to files that are ready to serve: fetch, check, gate."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from edgeq.agent.board import Board
from edgeq.agent.faults import MOST_ACCIDENTS, Fault, Refused, reason_for
from edgeq.agent.record import Installed
from edgeq.agent.serving.pool import Pool
from edgeq.agent.serving.service import Service
from edgeq.agent.updating.examination import Terms, examination, without_latency_limits
from edgeq.agent.updating.fetcher import Fetcher
from edgeq.agent.updating.job import Job
from edgeq.agent.worker.protocol import DAMAGED
from edgeq.backoff import backoff
from edgeq.device.backends.base import CPU
from edgeq.errors import EdgeqError
from edgeq.ota.download import Downloader
from edgeq.ota.messages import Reason
from edgeq.ota.release import Blob, Release, describe
from edgeq.quality.gating.verdict import Limits

log = logging.getLogger(__name__)
_SAME_MODEL = 0.9  # agreement with itself on another backend
_T = TypeVar("_T")


class Installer:
    def __init__(self, board: Board, pool: Pool, downloader: Downloader) -> None:
        self._board, self._pool = board, pool
        self._fetcher = Fetcher(board, downloader)
        self._bench = asyncio.Lock()  # two examiners would spoil each other's timings

    async def install(self, service: Service, manifest: Blob, job: Job) -> tuple[Installed, float]:
        """The release and its probation, or Refused. One served here before is only measured."""
        release, blobs = await self._fetcher.fetch(manifest, job)
        known = manifest.sha256 in self._board.state_file[service.name].served
        async with self._bench:
            self._require_room(service.name)
            self._require_own_accelerator(service, release)
            terms = await self._terms(service, release) if release.gate and not known else Terms()
            installed = await self._admit(manifest, release, blobs, terms, job)
        return installed, release.probation

    async def refresh(self, service: Service, manifest: Blob, job: Job) -> Installed:
        """Prepare the serving release again. Another backend must answer as well as the last."""
        release, blobs = await self._fetcher.fetch(manifest, job)
        slot = service.slot
        baseline = slot if slot and slot.placement.release == manifest.sha256 else None
        limits = without_latency_limits(Limits(new_interface=True, min_agreement=_SAME_MODEL))
        async with self._bench:
            terms = Terms(limits, baseline, lenient=True)
            return await self._admit(manifest, release, blobs, terms, job)

    async def retest(self, service: Service, manifest: Blob, job: Job) -> float | None:
        release, _ = await self._fetcher.fetch(manifest, job)
        if not (release.samples and service.slot):
            return None
        async with self._bench, examination(self._board, self._pool, job) as examiner:
            return await examiner.retest(service.slot, release.samples)

    async def _terms(self, service: Service, release: Release) -> Terms:
        baseline, serving = await service.baseline(), self._board.state_file[service.name].serving
        other_samples = serving and release.samples and release.samples.sha256 not in serving.files
        usual = baseline.placement.accuracy if baseline and other_samples else None
        return Terms(release.limits, baseline, usual, release.score)

    def _require_room(self, name: str) -> None:
        others = [n for n, r in self._board.state_file.records.items() if r.serving and n != name]
        if self._board.config.serial and others:
            text = f"a microcontroller holds one model, and this one has {others[0]}. Remove that."
            raise Refused([Reason("one-model", text)])

    def _require_own_accelerator(self, service: Service, release: Release) -> None:
        """The check's refusal would be final, and one that has served here may be back soon."""
        if served := service.prepared(self._board.state_file[service.name].serving):
            backend = served.placements[0].runs_on
            needed = all(variant.kind == backend.kind for variant in release.variants)
            if needed and backend.kind != CPU and not self._board.has(backend):
                text = f"the release runs only on {backend.title}, and this board's is away"
                raise Fault(backend.absent, text)

    async def _admit(
        self,
        manifest: Blob,
        release: Release,
        blobs: list[Blob],
        terms: Terms,
        job: Job,
    ) -> Installed:
        job.enter("checking")
        async with examination(self._board, self._pool, job) as examiner:
            prepared = await examiner.admit(release, terms)
        data = msgspec.json.encode(prepared)
        job.files.add(digest := describe(data).sha256)
        await asyncio.to_thread(
            self._board.store.build, digest, lambda path: path.write_bytes(data)
        )
        files = (manifest.sha256, digest, *(blob.sha256 for blob in blobs))
        return Installed(
            manifest, digest, files, prepared.placements[0].accuracy, time.time(), release.number
        )


async def persist(job: Job, attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Try until the release is accepted or Refused. Anything else is reported and waited out."""
    failures = accidents = 0
    while True:
        try:
            return await attempt()
        except Refused:
            raise
        except Exception as error:
            reason, failures = reason_for(error), failures + 1
            accidents += isinstance(error, Fault) and not error.blameless
            if accidents >= MOST_ACCIDENTS:
                raise Refused([reason]) from None
            expected = isinstance(error, EdgeqError | OSError)
            log.warning("%s: %.12s waits: %s", job.name, job.release, error, exc_info=not expected)
            job.wait(reason)
        await asyncio.sleep(backoff(failures, first=0.5, most=_longest_pause(reason)))


def _longest_pause(reason: Reason) -> float:
    """Some tries are dear: a whole gate, which heats a throttled board, or a whole download."""
    return 600 if reason.code in ("throttled", DAMAGED) else 30
