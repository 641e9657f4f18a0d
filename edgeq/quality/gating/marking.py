"""Runs a model over the samples once, and keeps what the gate will need of its answers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeq.model.graph import Array
from edgeq.model.spec import dequantize
from edgeq.runtime.runner import Runner
from edgeq.samples.samples import Samples
from edgeq.tasks.marks import Marks
from edgeq.tasks.task import Call

Watcher = Callable[[Call], None]  # is shown each call


@dataclass(frozen=True, eq=False)
class Marked:
    runner: Runner
    samples: Samples  # in the runner's terms
    marks: Marks | None = None  # against classes, boxes or masks
    errors: Array | None = None  # against expected outputs: each sample's mean squared error
    sketches: Sequence[Any] = ()  # of its answers, if the samples have no labels


def calls(runner: Runner, samples: Samples) -> Iterator[Call]:
    """A stateful model starts afresh, and hears the samples in order."""
    runner.reset()
    for index in range(len(samples)):
        inputs, framing = samples.encoded(index, runner.task, runner.normalisation)
        yield Call(inputs, runner.run(*inputs), framing)


def real(runner: Runner, outputs: Sequence[Array]) -> list[Array]:
    return list(map(dequantize, outputs, runner.outputs))


def mark(runner: Runner, samples: Samples, watch: Watcher, top_k: int = 5) -> Marked:
    """`samples` are `fitted` to the runner, which is left reset."""
    task, errors = runner.task, list[float]()

    def answers() -> Iterator[Any]:
        for index, call in enumerate(calls(runner, samples)):
            watch(call)
            if samples.expected:
                wanted = [rows[index] for rows in samples.expected]
                errors.append(_squared_error(real(runner, call.outputs), wanted))
            yield task.decode(call)
        runner.reset()

    if not samples.labelled:
        return Marked(runner, samples, sketches=list(map(task.sketch, answers())))
    marks = None
    if samples.labelled_with:
        marks = task.mark(answers(), samples.truths(), top_k)
    else:
        deque(answers(), maxlen=0)  # only the errors are wanted
    return Marked(runner, samples, marks, np.array(errors) if errors else None)


def _squared_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The mean over all values. Whole numbers, such as a mask's classes, are right or off by 1."""
    total = 0.0
    for output, wanted in zip(outputs, expected, strict=True):
        got = (output if output.size == wanted.size else output.argmax(axis=-1)).ravel()
        gaps = (
            got.astype(float) - wanted.ravel() if got.dtype.kind == "f" else got != wanted.ravel()
        )
        total += float(np.sum(np.square(gaps, dtype=np.float64)))
    return total / sum(wanted.size for wanted in expected)
