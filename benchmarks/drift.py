"""How often the drift alarm is wrong, and what telemetry adds to a call.

python benchmarks/drift.py classifier.tflite test.npz --std 255
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import edgeq
from edgeq.model.graph import Array
from edgeq.quality.drift.monitor import Monitor
from edgeq.quality.drift.reference import reference
from edgeq.quality.speed.latency import Recorder
from edgeq.runtime.runner import Runner
from edgeq.samples.reading import read_samples
from edgeq.samples.samples import Samples

CALLS = 100_000
chance = np.random.default_rng(0)


def calls(runner: Runner, images: Array) -> list[tuple[list[Array], list[Array]]]:
    live = Samples((images,))
    inputs = [live.encoded(n, runner.task, runner.normalisation)[0] for n in range(len(images))]
    return [(arrays, runner.run(*arrays)) for arrays in inputs]


def drift(runner: Runner, images: Array) -> None:
    known, live = np.array_split(images, 2)
    monitor, usual = Monitor(reference(runner, Samples((known,)))), calls(runner, live)

    def feed(pool: list[tuple[list[Array], list[Array]]], count: int) -> bool:
        for n in chance.integers(len(pool), size=count):
            monitor.observe(*pool[n])
        return bool((monitor.reading() or {}).get("reasons"))

    alarms = sum(feed(usual, 100) for _ in range(CALLS // 100))
    print(f"unchanged images: {alarms} alarms in {CALLS:,} calls, read every 100")
    for name, changed in ("x 0.5", live // 2), ("x 0.75", live * 0.75), ("inverted", 255 - live):
        feed(usual, 1000)
        pool = calls(runner, changed.astype(np.uint8))
        after = next((n for n in range(10, 2000, 10) if feed(pool, 10)), None)
        print(f"{name}: alarm after {after} calls")


def overhead(runner: Runner, images: Array) -> None:
    """What a worker does for each call: two clock readings, the histogram and the monitor."""
    monitor, recorder = Monitor(reference(runner, Samples((images,)))), Recorder()
    pool, clock, best = calls(runner, images[:16]), time.perf_counter_ns, float("inf")
    for _ in range(5):
        start = clock()
        for inputs, outputs in itertools.islice(itertools.cycle(pool), CALLS):
            began = clock()
            recorder.add(clock() - began)
            monitor.observe(inputs, outputs)
        best = min(best, (clock() - start) / CALLS / 1e3)
    start = clock()
    monitor.reading()
    print(
        f"telemetry: {best:.2f} µs a call; a drift reading takes {(clock() - start) / 1e6:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="an .npz of images")
    parser.add_argument("--std", type=float)
    given = parser.parse_args()
    runner = edgeq.load(given.model, std=given.std)
    images = read_samples(given.data, runner.task).inputs[0]
    drift(runner, images)
    overhead(runner, images)


if __name__ == "__main__":
    main()
