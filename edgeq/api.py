"""`edgeq.load` and `edgeq.check`.

A model that was compiled before loads without being parsed or checked again: it passed then, and
its cache entry is named by its hash. Whatever that path does not need is imported where it is used.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from edgeq.device.backends import LOCAL, accelerators
from edgeq.errors import UsageError
from edgeq.model.ending import Ending
from edgeq.model.labels import labels_from
from edgeq.model.normalisation import Normalisation, Numbers
from edgeq.preflight.input_range import input_range
from edgeq.runtime.runner import Runner
from edgeq.tasks.usage import Given, usage_of

if TYPE_CHECKING:
    from edgeq.preflight.capabilities import Capabilities
    from edgeq.preflight.report import Report

Model = str | PathLike[str] | bytes

MAX_MODEL_BYTES = 2**31  # what a FlatBuffer can address
MAX_THREADS = 256


def check(
    model: Model,
    device: "str | PathLike[str] | Capabilities | None" = None,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
) -> "Report":
    """Judge a model for this device, or for a built-in profile, a profile's file or Capabilities.

    With `mean` and `std`, the input's range is compared with them.
    """
    from edgeq.device.profiles import load_profile
    from edgeq.preflight.check import Preflight

    data, normalisation = read_file(model), Normalisation.of(mean, std)
    if device is None:
        from edgeq.device.local import check_here

        return check_here(data, normalisation)
    profile = load_profile(device) if isinstance(device, str | PathLike) else device
    return Preflight(data, normalisation).report(profile)


def load(
    model: Model,
    backend: str = "auto",
    threads: int = 1,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    labels: str | PathLike[str] | Sequence[str] | Mapping[int, str] | None = None,
    task: str | None = None,
    sample_rate: int | None = None,
) -> Runner:
    """Open a model on a backend that is right for it, or raise ModelRejected.

    `auto` takes an accelerator, or else native, tflite or numpy. The keyword arguments are for
    `predict`, and replace what the model says of itself. `labels` is a file, or the names.
    """
    names = None if labels is None else labels_from(labels)
    given = Given(Normalisation.of(mean, std), names, task, sample_rate)
    return load_as(model, given, backend, threads)


def load_as(model: Model, given: Given, backend: str = "auto", threads: int = 1) -> Runner:
    if threads not in range(1, MAX_THREADS + 1):
        raise UsageError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
    data, threads = read_file(model), int(threads)
    if backend in ("auto", "native") and (cached := _cached(data, threads, given.normalisation)):
        runner, ending = cached
        if backend == "auto":
            why = "the model is not compiled for {}".format
            runner.passed_over = {name: why(LOCAL[name].title) for name in accelerators()}
    else:
        from edgeq.device.local import load_here

        runner, graph = load_here(data, backend, threads, given.normalisation)
        ending = Ending.of(graph)
    runner.use(usage_of(data, runner.inputs, runner.outputs, ending, given))
    return runner


def read_file(model: Model) -> bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    path = Path(model)
    try:
        if not path.is_file():
            raise UsageError(f"{path}: there is no such file. Give the path of a .tflite model.")
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise UsageError(f"{path} is over {MAX_MODEL_BYTES >> 30} GB. Use a smaller model.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None


def _cached(data: bytes, threads: int, given: Normalisation | None) -> tuple[Runner, Ending] | None:
    from edgeq.runtime.native.runner import load_cached

    if not (runner := load_cached(data, threads)):
        return None
    for first in runner.inputs[:1]:
        finding = given and input_range(first, given)
        # A float input is quantized inside the graph, where only the full check looks.
        if given and (first.dtype.kind == "f" or (finding and finding.severity == "error")):
            return None
    return runner, runner.machine.executable.ending
