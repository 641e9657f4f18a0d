"""Checks a model against this board, chooses its backend, and describes it for apps."""

import time
from dataclasses import replace
from typing import Any

import msgspec

from edgeq.agent.prepared import SHARED_BACKENDS
from edgeq.agent.worker.stored import read_stored
from edgeq.device.trial import try_on_vendor
from edgeq.errors import ModelRejected
from edgeq.model.ending import Ending
from edgeq.model.graph import Graph
from edgeq.model.normalisation import Normalisation
from edgeq.ota.release import Release
from edgeq.preflight.capabilities import Capabilities
from edgeq.preflight.check import Preflight
from edgeq.preflight.report import Report, error
from edgeq.quality.timing import median_ms, timing_input
from edgeq.runtime.backends import open_backend
from edgeq.runtime.runner import Runner, TensorSpec
from edgeq.tasks.usage import Given, usage_of

_NEAR = 1.05  # a backend that `auto` would try earlier wins unless it is slower by more
_FAR = 3.0  # one that is this much slower on a single call is timed no further


def prepare(
    path: str, wanted: str, threads: int, capabilities: Any, release: Any, labels: str | None
) -> dict[str, Any]:
    """`wanted` is a backend, or "auto". The release's own labels and normalisation come first."""
    data, release = read_stored(path), msgspec.convert(release, Release)
    names = tuple(msgspec.json.decode(read_stored(labels))) if labels else None
    given = Given.by_release(Normalisation.of(release.mean, release.std), names, release.task)
    preflight = Preflight(data, given.normalisation)
    report = preflight.report(msgspec.convert(capabilities, Capabilities))
    if wanted in report.backends:
        report = replace(report, backends={wanted: report.backends[wanted]})
    if "tflite" in report.usable:
        report = report.refusing("tflite", try_on_vendor(data))
    backend, graph, passed_over = report.require(), preflight.sound_graph(), report.reasons
    stateful = any(tensor.is_variable or tensor.type == "resource" for tensor in graph.tensors)
    inputs, outputs = _served_tensors(graph, stateful)
    if backend not in SHARED_BACKENDS:
        backend, passed_over = _fastest(report, data, graph, threads)
    usage = usage_of(data, inputs, outputs, Ending.of(graph), given)
    normalisation = usage.normalisation
    interface = {
        "inputs": [spec.to_json() for spec in inputs],
        "outputs": [spec.to_json() for spec in outputs],
        "stateful": stateful,
        "mean": normalisation.mean if normalisation else None,
        "std": normalisation.std if normalisation else None,
        "labels": usage.labels,
        "task": usage.task.spec,
        "lasting_scales": release.scales,
        "passed_over": passed_over,
    }
    return {"backend": backend, "interface": interface}


def _served_tensors(graph: Graph, stateful: bool) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Shared memory has room for one size of each tensor. A client takes a batch row by row."""
    inputs = list(map(TensorSpec.of, graph.main.inputs))
    outputs = list(map(TensorSpec.of, graph.main.outputs))
    for spec in (*inputs, *outputs):
        if spec.is_text or (spec in inputs and spec.has_free_size):
            message = f"is {spec}, and the agent serves only numbers, in fixed sizes"
            fix = "Export the model with a fixed input shape."
            raise ModelRejected([error("free-size", f'tensor "{spec.name}"', message, fix)])
    if stateful or any(spec.shape[:1] != (1,) for spec in inputs):
        inputs = [replace(spec, signature=None) for spec in inputs]
    return inputs, outputs


def _fastest(report: Report, data: bytes, graph: Graph, threads: int) -> tuple[str, dict[str, str]]:
    """The quickest of the backends that are right for the model, and why each other one lost."""
    calls, times = {}, {}
    for name in report.usable:
        try:
            runner = open_backend(name, data, graph, threads)
            calls[name] = runner, timing_input(runner, None)
            times[name] = min(call_ns(*calls[name]) for _ in range(2)) / 1e6
        except ModelRejected as refusal:
            report = report.refusing(name, refusal.findings)
    report.require()
    close = [name for name in times if times[name] < _FAR * min(times.values())]
    if len(close) > 1:
        times |= zip(close, median_ms([calls[name] for name in close]), strict=True)
    best = next(name for name in times if times[name] <= _NEAR * min(times.values()))
    slower = {
        name: f"it takes {ms:.3g} ms, against {times[best]:.3g} ms on {best}"
        for name, ms in times.items()
        if name != best
    }
    return best, report.reasons | slower


def call_ns(runner: Runner, arrays: list[Any]) -> int:
    start = time.perf_counter_ns()
    runner.run(*arrays)
    elapsed = time.perf_counter_ns() - start
    return int(getattr(runner, "last_seconds", 0) * 1e9) or elapsed
