"""The check, applied to this device, and the choice of a backend from it."""

from msgspec.structs import replace

from edgeq.device.probe import backend_to_load, memory, probe
from edgeq.device.trial import try_on_vendor
from edgeq.errors import DeviceUnavailable, EdgeqError, ModelRejected, UsageError
from edgeq.model.graph import Graph
from edgeq.model.normalisation import Normalisation
from edgeq.preflight.capabilities import BACKENDS
from edgeq.preflight.check import Preflight
from edgeq.preflight.report import Report, errors, unavailable
from edgeq.runtime.backends import open_backend
from edgeq.runtime.runner import Runner


def check_here(data: bytes, normalisation: Normalisation | None) -> Report:
    preflight = Preflight(data, normalisation)
    if errors(preflight.findings):
        return Report(preflight.findings)
    report = preflight.report(probe())
    if "tflite" in report.usable:
        return report.refusing("tflite", try_on_vendor(data))
    return report


def require_vendor(data: bytes, delegated: bool) -> None:
    """Raise ModelRejected unless the vendor's interpreter is right for the model.

    A delegate may implement any custom operator, and is not there to be tried in a child.
    """
    preflight, backend = Preflight(data), backend_to_load("tflite")
    if delegated:
        custom = tuple(op.code for op in preflight.sound_graph().operators if op.custom)
        backend = replace(backend, custom=custom)
    refusals = preflight.refusals(backend, memory())
    if refusals := refusals or (() if delegated else try_on_vendor(data)):
        raise ModelRejected(refusals)


def load_here(
    data: bytes, backend: str, threads: int, normalisation: Normalisation | None
) -> tuple[Runner, Graph]:
    if backend not in ("auto", *BACKENDS):
        raise UsageError(f"there is no backend {backend!r}. Name auto, {', '.join(BACKENDS)}.")
    preflight = Preflight(data, normalisation)
    graph = preflight.sound_graph()
    tried = Report()
    for name in BACKENDS if backend == "auto" else (backend,):
        refusals = preflight.refusals(backend_to_load(name), memory())
        if name == "tflite" and not refusals:
            refusals = try_on_vendor(data)
        if not refusals:
            try:
                runner = open_backend(name, data, graph, threads)
            except ModelRejected as refused:
                refusals = refused.findings
            except (DeviceUnavailable, UsageError):
                raise
            except EdgeqError as failure:  # the compiler ran out of memory, say
                refusals = (unavailable(name, str(failure).rstrip(".")),)
            else:
                runner.passed_over = tried.reasons
                return runner, graph
        tried = tried.refusing(name, refusals)
    raise ModelRejected(tried.findings)
