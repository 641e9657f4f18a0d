"""A model's outputs on the operator's machine, for boards to compare theirs with.

Samples without labels cannot show that a model is good. They can show that it computes on the
board what it computed where it was approved. edgeq's own kernels must repeat every bit. The
stock runtimes and accelerators round in their own ways, and in a deep model those differences
grow: on single samples, healthy runtimes can be far apart. So most of their outputs must be
close, and nearly all their classes or detections the same.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from edgeq.model.graph import Array
from edgeq.preflight.capabilities import OWN_KERNELS
from edgeq.quality.gating.agreement import differences
from edgeq.quality.gating.marking import calls, real
from edgeq.quality.gating.verdict import Measure
from edgeq.runtime.runner import Runner
from edgeq.samples import stored
from edgeq.samples.samples import Samples
from edgeq.tasks.task import Call
from edgeq.tasks.usage import bind

MOST_BYTES = 32 << 20  # the samples after these go unrecorded
TOLERANCE = 0.5
_NOISE_STEPS = 2  # runtimes round differently by about this much


def record(runner: Runner, samples: Samples) -> bytes:
    rows: list[list[Array]] = []
    for call in islice(calls(runner, samples), samples.lossless):
        rows.append(real(runner, call.outputs))
        if len(rows) * sum(output.nbytes for output in rows[0]) >= MOST_BYTES:
            break
    runner.reset()
    columns = zip(*rows, strict=True)
    return stored.pack({f"y{i}": np.stack(c) for i, c in enumerate(columns)}, [runner.backend])


class Replay:
    """Takes a runner's calls in the samples' order, and compares them with a recording."""

    def __init__(self, runner: Runner, recording: bytes) -> None:
        arrays, backends = stored.unpack(io.BytesIO(recording))
        self._recorded: Iterator[Sequence[Array]] = zip(*arrays.values(), strict=False)
        self._exact = {runner.backend, *backends} <= set(OWN_KERNELS)
        self._runner, self._steps = runner, [spec.scale or 0.0 for spec in runner.outputs]
        unquantized = [replace(spec, scale=None, zero_point=0) for spec in runner.outputs]
        self._task = bind(runner.task.spec, runner.inputs, unquantized)
        self._old: list[Any] = []
        self._new: list[Any] = []
        self._compared = self._near = 0

    def compare(self, call: Call) -> None:
        if (recorded := next(self._recorded, None)) is None:
            return
        self._compared += 1
        outputs = real(self._runner, call.outputs)
        if [array.shape for array in outputs] != [array.shape for array in recorded]:
            return
        self._near += all(map(_equal if self._exact else _close, outputs, recorded, self._steps))
        for answers, arrays in ((self._old, recorded), (self._new, outputs)):
            answers.append(self._task.sketch(self._task.decode(call._replace(outputs=arrays))))

    def measures(self) -> list[Measure]:
        count = self._compared
        if self._exact:
            return [self._measure("outputs", "equal", self._near, count, count)]
        outputs = self._measure("outputs", "are close to", self._near, count, count // 2 + 1)
        if self._task.name == "values" or not self._old:
            return [outputs]
        changed, total = differences(*self._task.compare(self._old, self._new).events.margins.T)
        # Of a few answers, all may be near ties.
        answers = self._measure("answers", "are", total - changed, total, total - total // 10 - 2)
        # A detector's rows may come in any order, and are mostly empty.
        return [answers] if self._task.labelled_with == "objects" else [outputs, answers]

    def _measure(self, what: str, relation: str, count: int, total: int, least: int) -> Measure:
        name, share = f"recorded {what}", count / total if total else 1.0
        text = (
            f"{count} of the {self._runner.backend} backend's {total} {what} {relation} those "
            "recorded at deploy"
        )
        if count >= least and self._compared:
            return Measure(name, "passed", text, share, unit="share")
        return Measure(name, "failed", f"{text}, where {least} must", share, unit="share")


def _close(ours: Array, recorded: Array, step: float) -> bool:
    """Whether the RMS error is within TOLERANCE of the recorded values' own spread."""
    if recorded.dtype.kind != "f":  # class numbers, as in a mask
        return bool(np.mean(ours != recorded) <= TOLERANCE**2)
    error = np.sqrt(np.mean(np.square(ours - recorded, dtype=np.float64)))
    # A few values have no spread to speak of, so their size stands in for it.
    spread = recorded.std() if recorded.size > 4 else np.abs(recorded).max()
    return bool(error <= TOLERANCE * spread + _NOISE_STEPS * step + 1e-6)


def _equal(ours: Array, recorded: Array, step: float) -> bool:
    # Float operators, such as a detector's last, use the machine's own exp().
    return np.array_equal(ours, recorded) if step else np.allclose(ours, recorded, 1e-5, 1e-6)
