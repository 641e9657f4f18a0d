"""`edgeq bench`."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

import click

from edgeq.api import MAX_THREADS, check, read_file
from edgeq.cli._model_options import FILE, json_option
from edgeq.cli._progress import progress_bar
from edgeq.device.backends import LOCAL, accelerators
from edgeq.errors import UsageError
from edgeq.files import size_text
from edgeq.quality.speed.bench import REFERENCE, Timing, bench
from edgeq.quality.speed.timing import in_turns
from edgeq.runtime.native import runner as native
from edgeq.runtime.native.profile import LayerTime, profile
from edgeq.tables import print_unwrapped

_BACKENDS = (*LOCAL, REFERENCE)
_BAR = 24  # characters for the slowest layer


@dataclass
class Benchmark:
    model: str
    backends: list[Timing] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    compile_seconds: float | None = None  # unless the cache had it
    layers: list[LayerTime] = field(default_factory=list)

    def speedups(self) -> dict[str, float]:
        """Over the tflite backend, if it ran."""
        medians = {timing.backend: timing.p50_ms for timing in self.backends}
        peer = medians.pop("tflite", None)
        return {name: peer / own for name, own in medians.items()} if peer else {}


@click.command()
@click.argument("models", nargs=-1, type=FILE, metavar="MODEL...")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    type=click.Choice(_BACKENDS, case_sensitive=False),
    help="Only this one; repeat for more. `reference` is the vendor's unoptimised kernels.",
)
@click.option("--threads", type=click.IntRange(1, MAX_THREADS), default=1, show_default=True)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=1.0,
    show_default=True,
    help="For each model on each backend.",
)
@click.option("--layers", is_flag=True, help="Show where the native backend's time goes.")
@click.option("--serial", metavar="PORT", help="Time the microcontroller at this port instead.")
@json_option
def command(
    models: tuple[Path, ...],
    backends: tuple[str, ...],
    threads: int,
    seconds: float,
    layers: bool,
    serial: str | None,
    as_json: bool,
) -> None:
    """Time each MODEL on every backend that can run it, from arrays in to arrays out.

    Inputs are seeded noise. Memory is that of a whole process with the model loaded. With
    --serial and no MODEL, this times the model that the firmware already has.
    """
    if not models and not serial:
        raise UsageError("there is no model to time. Give the path of a .tflite file.")
    if serial and (layers or backends):
        raise UsageError("--serial times a microcontroller, so drop --layers and --backend.")
    results = []
    for model in models or [None]:
        with progress_bar(model.name if model else "timing") as progress:
            if model and not serial:
                result = _choose(model, backends, layers)
                names = [name for name in backends or tuple(LOCAL) if name not in result.skipped]
                _compile(result, model, threads, "native" in names, layers, seconds)
                result.backends = bench(
                    model, list(dict.fromkeys(names)), threads, seconds, progress
                )
            else:
                result = _on_microcontroller(str(serial), model, seconds, progress)
        results.append(result)
        if not as_json:
            _echo(result)
    means = _mean_speedups(results)
    if as_json:
        rows = [asdict(result) | {"speedups": result.speedups()} for result in results]
        click.echo(json.dumps({"threads": threads, "models": rows, "speedups": means}, indent=2))
    elif len(results) > 1:
        for name, mean in means.items():
            click.echo(f"{name}: {mean:.2f}x the speed of tflite, as a geometric mean")


def _choose(model: Path, backends: Sequence[str], layers: bool) -> Benchmark:
    report = check(model)
    report.require()
    reasons = report.reasons
    if "tflite" in reasons:
        reasons[REFERENCE] = reasons["tflite"]
    wanted = backends or tuple(LOCAL)
    if set(wanted) <= reasons.keys() or (layers and "native" in reasons):
        name = "native" if layers and "native" in reasons else wanted[0]
        raise UsageError(f"{name} cannot run {model.name}: {reasons[name]}. Try {report.backend}.")
    return Benchmark(
        model.name, skipped={name: reasons[name] for name in wanted if name in reasons}
    )


def _compile(
    result: Benchmark, model: Path, threads: int, timed: bool, layers: bool, seconds: float
) -> None:
    """Ahead of the timing, whose load time is then that of every later start."""
    data, start = read_file(model), time.perf_counter()
    if timed and not native.load_cached(data, threads):
        native.load(data, threads)
        result.compile_seconds = time.perf_counter() - start
    if layers:
        runner = native.load(data)
        result.layers = profile(runner, [spec.noise() for spec in runner.inputs], seconds)


def _on_microcontroller(
    port: str, model: Path | None, seconds: float, progress: Callable[[int, int], None]
) -> Benchmark:
    from edgeq.device.mcu import open_runner

    start = time.perf_counter()
    with open_runner(port, read_file(model) if model else None, progress=progress) as runner:
        loaded = time.perf_counter()
        (times,) = in_turns([lambda: runner.measure(1)], seconds, 5)
    timing = Timing.of(runner.backend, times, loaded - start, None)
    return Benchmark(model.name if model else port, [timing])


def _mean_speedups(results: Sequence[Benchmark]) -> dict[str, float]:
    each = [result.speedups() for result in results]
    ratios = {name: [some[name] for some in each if name in some] for name in _BACKENDS}
    return {name: geometric_mean(values) for name, values in ratios.items() if values}


def _duration(ms: float) -> str:
    return f"{ms * 1e3:.1f} µs" if ms < 1 else f"{ms:.2f} ms" if ms < 100 else f"{ms:,.0f} ms"


def _echo(result: Benchmark) -> None:
    compiled = f", compiled in {result.compile_seconds:.1f} s" if result.compile_seconds else ""
    click.echo(click.style(result.model, bold=True) + compiled)
    rows = [["backend", "p50", "p90", "p99", "load", "memory", "speed"]]
    speedups = result.speedups()
    for t in result.backends:
        times = map(_duration, (t.p50_ms, t.p90_ms, t.p99_ms, t.load_ms))
        speed = f"{speedups.get(t.backend, 1):.2f}x" if speedups else ""
        rows.append([t.backend, *times, size_text(t.memory_bytes) if t.memory_bytes else "", speed])
    print_unwrapped(rows, right=(1, 2, 3, 4, 5, 6))
    for name, reason in result.skipped.items():
        if name not in accelerators():  # which would be said of nearly every model
            click.echo(f"  not {name}: {reason}")
    if result.layers:
        click.echo()
        _echo_layers(result.layers)
    click.echo()


def _echo_layers(layers: Sequence[LayerTime]) -> None:
    times = [layer.ms for layer in layers]
    total, most = sum(times) or 1, max(times) or 1
    rows = [["one thread", "share", "", "kernel", "operator"]]
    for layer in layers:
        bar = "#" * round(_BAR * layer.ms / most)
        rows.append(
            [_duration(layer.ms), f"{layer.ms / total:.1%}", bar, layer.kernel, layer.place]
        )
    print_unwrapped(rows, right=(0, 1))
