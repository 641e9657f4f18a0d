"""Times models in turns, so that heat and other programs slow them all alike."""

import time
from collections.abc import Sequence
from statistics import median

import numpy as np

from edgeq.model.graph import Array
from edgeq.runtime.runner import Runner
from edgeq.samples.samples import Samples

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 201
_SECONDS = 1.0


def timing_input(runner: Runner, samples: Samples | None) -> list[Array]:
    """A real sample if there is one, since a detector's time depends on what it sees."""
    if samples is not None:
        return samples.encoded(0, runner.task, runner.normalisation)[0]
    return [np.full(spec.shape, "" if spec.is_text else 0, spec.dtype) for spec in runner.inputs]


def median_ms(calls: Sequence[tuple[Runner, Sequence[Array]]]) -> list[float]:
    """Each runner's median time on its input."""
    if len(calls) > 1 and hasattr(calls[0][0], "measure"):
        # A microcontroller has no load to even out, and each change of turn may be an upload.
        return [median_ms([call])[0] for call in calls]
    for runner, arrays in calls:
        runner.run(*arrays)
    times: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    end = time.monotonic() + _SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
        for (runner, arrays), seconds in turns:
            start = time.perf_counter()
            runner.run(*arrays)
            elapsed = time.perf_counter() - start
            # A runner at the end of a wire or socket knows its time without the journey.
            seconds.append(getattr(runner, "last_seconds", None) or elapsed)
    return [median(seconds) * 1e3 for seconds in times]
