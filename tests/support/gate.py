"""Runners and samples for tests of the gate."""

import numpy as np

import edgeq
from edgeq.runtime.runner import Runner, TensorSpec
from edgeq.samples.samples import Samples
from tests.support import demo

LABELLED = Samples((demo.IMAGES,), demo.CLASSES.astype(np.int64))
UNLABELLED = Samples((demo.IMAGES[:200],))


def fashion(model, backend="auto", std=255, labels=demo.NAMES):
    return edgeq.load(model, backend, mean=0, std=std, labels=labels)


class Scripted(Runner):
    """A model whose input is a sample's number, and whose outputs for it are given in advance."""

    backend, last_seconds = "scripted", None

    def __init__(self, *outputs, labels=None, seconds=1e-5):
        self._outputs = [np.asarray(rows, np.float32) for rows in outputs]
        self.labels, self.last_seconds = labels, seconds
        real = np.dtype("float32")
        super().__init__(
            [TensorSpec("number", (1, 1, 1), real)],
            [TensorSpec(f"y{n}", (1, *y.shape[1:]), real) for n, y in enumerate(self._outputs)],
        )

    def run(self, number):
        return [rows[int(number.item())][None] for rows in self._outputs]


def numbered(count, **answers):
    """Samples for a Scripted model."""
    return Samples((np.arange(count, dtype=np.float32),), **answers)


def measure(verdict, name):
    return next(measure for measure in verdict.measures if measure.name == name)
