"""How often the gate and the drift alarm are wrong, and what telemetry adds to a call.

    python benchmarks/gate.py --data test.npz --std 255 --baseline v2.tflite \
        --similar v1.tflite --bad miscalibrated.tflite one_class.tflite

The models are classifiers of images. Each answers the samples once; the gate's rules are then
applied to draws from those answers, with replacement.
"""

import argparse
import itertools
import time
from collections import Counter
from pathlib import Path

import numpy as np
from edgeq.quality.metrics import mark_classes

import edgeq
from edgeq.model.graph import Array
from edgeq.quality.drift import Monitor
from edgeq.quality.gate import gate, samples_for
from edgeq.quality.latency import Recorder
from edgeq.quality.marking import mark
from edgeq.quality.reference import reference
from edgeq.quality.rules import judge_accuracy, judge_classes
from edgeq.quality.verdict import Limits, Verdict
from edgeq.runtime.runner import Runner
from edgeq.samples.reading import read_samples
from edgeq.samples.samples import Samples

DRAWS = 1000
CALLS = 100_000
chance = np.random.default_rng(0)


def ranks(runner: Runner, samples: Samples) -> Array:
    found = mark(runner, samples).ranks
    assert found is not None
    return found


def refusals(new: Array, old: Array, classes: Array, size: int, swap: bool = False) -> str:
    outcomes: Counter[str] = Counter()
    for _ in range(DRAWS):
        draw = chance.integers(len(classes), size=size)
        pair = np.stack([new[draw], old[draw]])
        ours, theirs = (
            mark_classes(row, classes[draw])
            for row in (chance.permuted(pair, axis=0) if swap else pair)
        )
        overall = judge_accuracy(ours, theirs, Limits())
        outcomes[Verdict((overall, *judge_classes(ours, theirs, str, Limits()))).outcome] += 1
    return f"{outcomes['failed'] / DRAWS:.1%} + {outcomes['inconclusive'] / DRAWS:.1%}"


def calls(runner: Runner, images: Array) -> list[tuple[list[Array], list[Array]]]:
    live = Samples((images,))
    inputs = [live.encoded(n, runner.inputs, runner.normalisation) for n in range(len(images))]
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
    parser.add_argument("--data", type=Path, required=True, help="an .npz of labelled images")
    parser.add_argument("--mean", type=float, default=0)
    parser.add_argument("--std", type=float, required=True)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--similar", type=Path, nargs="*", default=[], help="about as good")
    parser.add_argument("--bad", type=Path, nargs="*", default=[])
    given = parser.parse_args()
    paths = [given.baseline, *given.similar, *given.bad]
    runners = {path: edgeq.load(path, mean=given.mean, std=given.std) for path in paths}
    baseline = runners[given.baseline]
    samples = samples_for(baseline, read_samples(given.data, baseline.inputs))
    assert samples.classes is not None
    answers = {path: ranks(runner, samples) for path, runner in runners.items()}

    print(f"failed + inconclusive, of {DRAWS} draws, against {given.baseline.stem}")
    for path in (*given.similar[:1], *given.bad):
        swap = path in given.similar
        print(f"  {path.stem}{', answers swapped at random' * swap}")
        for size in 100, 200, 500, 1000:
            rates = refusals(answers[path], answers[given.baseline], samples.classes, size, swap)
            print(f"    {size:4} samples: {rates}")
    for old, new in itertools.permutations([given.baseline, *given.similar], 2):
        verdict = gate(runners[new], samples, baseline=runners[old])
        print(f"{old.stem} to {new.stem}, all {len(samples)} samples: {verdict.outcome}")
    images = np.asarray(samples.inputs[0])
    drift(baseline, images)
    overhead(baseline, images)


if __name__ == "__main__":
    main()
