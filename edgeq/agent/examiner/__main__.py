"""The examiner's main loop. It takes requests on standard input, as a worker does.

Each request names a method of `Examiner`. During long work the reply is `progress`, and the
examiner waits to be told to go on, which is how the agent knows that it has not hung.
"""

import os
import select
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from edgeq.agent import host
from edgeq.agent.connection import Connection, acquaint
from edgeq.agent.examiner.preparing import call_ns, prepare
from edgeq.agent.worker.protocol import NEXT, receive_line, send_line
from edgeq.agent.worker.slot import failure
from edgeq.agent.worker.stored import open_stored, read_stored
from edgeq.device import health
from edgeq.errors import ModelRejected, UsageError
from edgeq.quality import gate
from edgeq.quality.latency import Histogram, Recorder
from edgeq.quality.reference import reference
from edgeq.quality.shadow import Shadow
from edgeq.quality.timing import timing_input
from edgeq.quality.verdict import Limits
from edgeq.runtime.runner import Runner
from edgeq.samples.packing import unpack_samples
from edgeq.samples.samples import Samples

_PROGRESS_EVERY = 0.5  # seconds


class Examiner:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._connections: Iterator[socket.socket] = iter(())
        self._reported = 0.0

    def serve(self) -> None:
        while True:
            request, descriptors = receive_line(self._control)
            self._connections = (socket.socket(fileno=each) for each in descriptors)
            try:
                reply = getattr(self, request.pop("do"))(**request)
            except ModelRejected as refusal:
                reply = {"refusals": [(f.code, str(f)) for f in refusal.findings]}
            except Exception as problem:
                reply = failure(problem)
                if isinstance(problem, OSError) and not isinstance(problem, ConnectionError):
                    reply["code"] = "unavailable"  # the board's disk, and not the release
            send_line(self._control, msgspec.to_builtins(reply))

    def probe(self, serial: str | None) -> dict[str, Any]:
        from edgeq.device import mcu, probe

        return {"capabilities": mcu.capabilities(serial) if serial else probe.probe()}

    prepare = staticmethod(prepare)

    def judge(
        self,
        candidate: Any,
        baseline: Any,
        samples: str | None,
        recording: str | None,
        limits: Any,
        baseline_score: float | None,
        signed_score: float | None,
        lenient: bool,
    ) -> dict[str, Any]:
        new, old = self._open(candidate), self._open(baseline) if baseline else None
        try:
            given = _read_samples(samples) if samples else None
            verdict = gate.gate(
                new,
                given,
                msgspec.convert(limits, Limits),
                baseline=old,
                baseline_score=baseline_score,
                signed_score=signed_score,
                recording=read_stored(recording) if recording else None,
                throttled=health.throttled,
                progress=self._progress,
            )
        except UsageError as problem:
            return {"refusals": [("samples", str(problem))]}
        if lenient and not verdict.retry:
            sure = tuple(m for m in verdict.measures if m.outcome != "inconclusive")
            verdict = msgspec.structs.replace(verdict, measures=sure)
        if verdict.outcome != "passed":
            return {"verdict": verdict, "latency": None, "reference": None}
        given = gate.samples_for(new, given) if given else None
        drift = reference(new, given, lambda *_: self._progress(1, 1)) if given else None
        return {"verdict": verdict, "latency": _latency(new, given), "reference": drift}

    def shadow(self, candidate: Any, limits: Any, seconds: float) -> dict[str, Any]:
        """Run the candidate on live calls, which come one at a time through a tap."""
        new, tap = self._open(candidate), next(self._connections)
        live, limits = Connection(tap), msgspec.convert(limits, Limits)
        shadow, end = Shadow(new, live, limits), time.monotonic() + seconds
        asked = False
        while not shadow.done and time.monotonic() < end:
            if not asked:
                tap.send(NEXT)
            asked = not select.select([tap], [], [], _PROGRESS_EVERY)[0]
            if not asked:
                if not tap.recv(1):
                    return {
                        "error": "the live worker stopped while shadowed",
                        "code": "unavailable",
                    }
                shadow.compare(*live.last_call)
            self._progress(shadow.compared, limits.shadow_calls)
        return {"measures": shadow.measures()}

    def retest(self, candidate: Any, samples: str) -> dict[str, Any]:
        runner = self._open(candidate)
        return {"accuracy": gate.accuracy(runner, _read_samples(samples), self._progress)}

    def _open(self, spec: Any) -> Runner:
        if spec == "connection":
            return Connection(next(self._connections))
        runner = host.load(spec)
        acquaint(runner, spec["greeting"])
        return runner

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._reported > _PROGRESS_EVERY:
            send_line(self._control, {"progress": min(done / max(total, 1), 1)})
            receive_line(self._control)
            self._reported = time.monotonic()


def _latency(runner: Runner, samples: Samples | None) -> Histogram:
    recorder, arrays, end = Recorder(), timing_input(runner, samples), time.monotonic() + 0.25
    for count in range(200):
        if count >= 5 and time.monotonic() > end:
            break
        recorder.add(call_ns(runner, arrays))
    return recorder.take()


def _read_samples(path: str) -> Samples:
    return unpack_samples(open_stored(path))


if __name__ == "__main__":
    os.nice(10)  # live calls come first
    try:
        Examiner(socket.socket(fileno=0)).serve()
    except (ConnectionError, KeyboardInterrupt):
        os._exit(0)
