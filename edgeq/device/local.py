"""The check, applied to this device, and the choice of a backend from it."""

from msgspec.structs import replace

from edgeq.device.backends import LOCAL, backend_named
from edgeq.device.probe import memory, probe
from edgeq.errors import DeviceUnavailable, EdgeqError, ModelRejected, UsageError
from edgeq.model.graph import Graph
from edgeq.model.normalisation import Normalisation
from edgeq.preflight.check import Preflight
from edgeq.preflight.report import Report, errors, unavailable
from edgeq.runtime.runner import Runner


def check_here(data: bytes, normalisation: Normalisation | None) -> Report:
    preflight = Preflight(data, normalisation)
    if errors(preflight.findings):
        return Report(preflight.findings)
    return after_smoke_tests(preflight.report(probe()), data)


def after_smoke_tests(report: Report, data: bytes) -> Report:
    for name in report.usable:
        report = report.refusing(name, backend_named(name).smoke_test(data))
    return report


def require_vendor(data: bytes, delegated: bool) -> None:
    """Raise ModelRejected unless the vendor's interpreter is right for the model.

    A delegate may implement any custom operator, and is not there to be tried in a child.
    """
    preflight, backend = Preflight(data), LOCAL["tflite"].profile()
    if delegated:
        custom = tuple(op.code for op in preflight.sound_graph().operators if op.custom)
        backend = replace(backend, custom=custom)
    refusals = preflight.refusals(backend, memory())
    if refusals := refusals or (() if delegated else LOCAL["tflite"].smoke_test(data)):
        raise ModelRejected(refusals)


def load_here(
    data: bytes, backend: str, threads: int, normalisation: Normalisation | None
) -> tuple[Runner, Graph]:
    wanted = LOCAL if backend == "auto" else {backend: backend_named(backend, LOCAL)}
    preflight = Preflight(data, normalisation)
    graph = preflight.sound_graph()
    tried = Report()
    for name, each in wanted.items():
        refusals = preflight.refusals(each.profile(tested=False), memory()) or each.smoke_test(data)
        if not refusals:
            try:
                runner = each.open(data, threads)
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
