"""Times one model on several backends, each in a process of its own, in turns.

Separate processes give each backend its true load time and memory, and taking turns lets heat and
other programs slow them all alike. The vendor's interpreter is called bare, as its own users call
it, so that none of edgeq's time counts against it.
"""

import mmap
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeq.api import load
from edgeq.errors import EdgeqError
from edgeq.model.graph import Array
from edgeq.model.spec import TensorSpec
from edgeq.quality.speed.timing import elapsed, in_turns

REFERENCE = "reference"  # the vendor's reference kernels, which serve nothing but are the oracle
ROUNDS = 10
_FEWEST_CALLS = 2  # in a round


@dataclass(frozen=True)
class Timing:
    backend: str
    calls: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    load_ms: float
    memory_bytes: int | None  # resident, of the whole process

    @classmethod
    def of(
        cls, backend: str, seconds: Sequence[float], load: float, memory: int | None
    ) -> "Timing":
        p50, p90, p99 = (np.percentile(seconds, [50, 90, 99]) * 1e3).tolist()
        return cls(backend, len(seconds), p50, p90, p99, load * 1e3, memory)


def bench(
    model: Path,
    backends: Sequence[str],
    threads: int,
    seconds: float,
    progress: Callable[[int, int], None],
) -> list[Timing]:
    """The model must have passed the check for each backend. `seconds` is for each of them."""
    times: dict[str, list[float]] = {name: [] for name in backends}
    try:
        with ExitStack() as stack:
            context = multiprocessing.get_context("spawn")
            pools = {
                name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in backends
            }
            loads = {
                name: pools[name].submit(_load, model, name, threads).result() for name in pools
            }
            memory = {name: pools[name].submit(_resident_bytes).result() for name in pools}
            for done in range(ROUNDS):
                for name, pool in pools.items():
                    times[name] += pool.submit(_time_calls, seconds / ROUNDS).result()
                progress(done + 1, ROUNDS)
    except BrokenExecutor:
        raise EdgeqError(f"a backend crashed on {model}. Find which with --backend.") from None
    return [Timing.of(name, times[name], loads[name], memory[name]) for name in backends]


# What follows runs in a backend's process.

_timer: Callable[[], float]


def _load(model: Path, backend: str, threads: int) -> float:
    global _timer
    start = time.perf_counter()
    if backend in ("tflite", REFERENCE):
        run, specs = _bare_interpreter(model, backend == REFERENCE, threads)
    else:
        runner = load(model, backend, threads)
        run, specs = runner.run, runner.inputs
    loading = time.perf_counter() - start
    _timer = partial(elapsed, run, [spec.noise() for spec in specs])
    _timer()
    return loading


def _bare_interpreter(
    model: Path, reference: bool, threads: int
) -> tuple[Any, Sequence[TensorSpec]]:
    from edgeq.runtime.vendor import interpreter_module

    vendor = interpreter_module()
    kernels = vendor.OpResolverType.BUILTIN_REF if reference else vendor.OpResolverType.AUTO
    interpreter = vendor.Interpreter(
        str(model), num_threads=threads, experimental_op_resolver_type=kernels
    )
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    sources, results = ([details["index"] for details in side] for side in (inputs, outputs))

    def run(*arrays: Array) -> list[Array]:
        for index, array in zip(sources, arrays):  # noqa: B905 - a keyword would slow the peer
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return run, [TensorSpec.from_details(details) for details in inputs]


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _time_calls(seconds: float) -> list[float]:
    return in_turns([_timer], seconds, _FEWEST_CALLS)[0]
