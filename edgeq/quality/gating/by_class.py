"""Judges each class apart, since a score over all of them can hide the loss of one.

Both rules serve with labels and without. They take pairs of margins, as `edgeq.tasks.marks`
defines them: the old model's and the new one's for the same event.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgeq.model.graph import Array
from edgeq.quality.gating.paired import binomial_tail, sign_test
from edgeq.quality.gating.rules import SIGNIFICANCE
from edgeq.tasks.marks import Events

CLEAR = 1.5  # a margin that moves this far has not moved by rounding
_GONE = 3.0  # nor is there any trace left of an event whose margin moves this far
_UNUSUAL = 0.05  # a loss that the rest of the samples make less likely than this is not passed
_FEWEST_FOR_SIGNS = 7


class ClassEvents(NamedTuple):
    number: int
    samples: Array
    old: Array  # margins
    new: Array

    @property
    def given_before(self) -> "ClassEvents":
        return ClassEvents(
            self.number, *(column[self.old > 0] for column in (self.samples, self.old, self.new))
        )

    @property
    def losses(self) -> Array:
        """For each sample, how many fewer the new model gives. Those of one picture go together."""
        _, samples = np.unique(self.samples, return_inverse=True)
        return np.bincount(samples, (self.old > 0) * 1.0 - (self.new > 0))


class Loss(NamedTuple):
    evidence: str
    certain: bool


class AllClasses:
    """All the events, and from them how often the two models differ by chance."""

    def __init__(self, events: Events) -> None:
        self._events, (old, new) = events, events.margins.T
        self._given = int(np.sum(old > 0))
        self._gaps = abs(old - new)
        self._lost, self._gained = (old > 0) & (new <= 0), (old <= 0) & (new > 0)
        counts = np.unique(events.classes[old > 0], return_counts=True)[1]
        # A class too small for a test cannot raise a false alarm in it.
        self._level = SIGNIFICANCE / max(np.sum(counts >= _FEWEST_FOR_SIGNS), 1)

    def __iter__(self) -> Iterator[ClassEvents]:
        samples, classes, margins = self._events
        order = np.argsort(classes, kind="stable")
        indices, starts = np.unique(classes[order], return_index=True)
        for index, rows in zip(indices.tolist(), np.split(order, starts[1:]), strict=False):
            yield ClassEvents(index, samples[rows], *margins[rows].T)

    def loss(self, own: ClassEvents) -> Loss | None:
        """Why the class's fall is more than chance, if it is."""
        losses = own.losses
        worse, better = int(np.sum(losses > 0)), int(np.sum(losses < 0))
        if (chance := sign_test(losses)) <= self._level:
            return Loss(
                f"worse on {worse} of {len(losses)} and better on {better} (p = {chance:.1g})", True
            )
        return self.unusual_loss(own)

    def unusual_loss(self, own: ClassEvents) -> Loss | None:
        """For a class of which half or more is lost, however few samples it has."""
        worse, better = int(np.sum(own.losses > 0)), int(np.sum(own.losses < 0))
        was, gaps = own.old > 0, (own.old - own.new)[(own.old > 0) & (own.new <= 0)]
        if not len(gaps) or 2 * np.sum(own.new > 0) > was.sum():
            return None
        tries, never = len(np.unique(own.samples[was])), not (own.new > 0).any()
        depth = float(np.median(gaps))
        chance = binomial_tail(worse - better, tries, self._rate(own, depth))
        text = f"lost on {worse} sample(s), where the models seldom differ so (p = {chance:.1g})"
        if depth >= CLEAR and worse > 2 and chance <= self._level / 10:
            return Loss(text, True)
        if never and depth >= (CLEAR if worse > 2 else _GONE) and chance <= _UNUSUAL:
            return Loss(text, False)
        return None

    def _rate(self, own: ClassEvents, depth: float) -> float:
        """How often a margin crosses by that much in other classes.

        Chance goes both ways alike, and damage does not, so the rarer way shows the chance.
        """
        deep = (self._gaps >= depth) & (self._events.classes != own.number)
        crossings = min(np.sum(self._lost & deep), np.sum(self._gained & deep))
        return float(crossings + 0.5) / max(
            self._given - int(np.sum(own.old > 0)) + 1, 1 / _UNUSUAL
        )
