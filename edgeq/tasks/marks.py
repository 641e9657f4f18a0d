"""How a model did on a set of samples, in terms that are the same for every task.

An *event* is something that an app would act on: a class given, an object found, a region marked.
Its *margin* is how clearly the model gives it, as log odds over the score at which apps act. It is
above 0 if the model gives it, and near 0 if a little noise could have gone the other way.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edgeq.model.graph import Array

CERTAIN = 4.0  # 8-bit scores cannot show much greater odds
_LEAST = 1e-6


class Events(NamedTuple):
    samples: Array
    classes: Array
    margins: Array  # one for each event, or in `Changes` a row of the old and the new model's

    @classmethod
    def joined(cls, each: Iterable[tuple[ArrayLike, ArrayLike]], *row: int) -> "Events":
        """From each sample's classes and margins. `row` is the shape of one event's margins."""
        pairs = list(each)
        classes = [np.array(some, np.int64, ndmin=1) for some, _ in pairs]
        margins = [np.reshape(some, (-1, *row)) for _, some in pairs]
        samples = np.repeat(np.arange(len(pairs)), list(map(len, classes)))
        return cls(samples, np.concatenate(classes), np.concatenate(margins))


@dataclass(frozen=True, eq=False)
class Score:
    name: str
    # The score if each sample counted so many times: [tries, samples] to [tries].
    weighted: Callable[[Array], Array]
    by_sample: Array | None = None  # set if the score is just the mean of these

    @classmethod
    def mean(cls, name: str, by_sample: Array) -> "Score":
        return cls(name, lambda weights: weights @ by_sample / weights.sum(axis=1), by_sample)


@dataclass(frozen=True, eq=False)
class Marks:
    """Against labels."""

    count: int  # of samples
    scores: Sequence[Score]  # the main one first; each is a share, and more is better
    labelled: Events  # whether each labelled thing was found
    false_alarms: Events
    figures: dict[str, float] = field(default_factory=dict)  # shown, and not judged
    # For a score whose threshold is up to the app: the one used here, and the marks at another.
    cut: float | None = None
    at: "Callable[[float], Marks] | None" = None

    def value(self, score: Score) -> float:
        return float(score.weighted(np.ones((1, self.count)))[0])

    @property
    def main(self) -> float:
        return self.value(self.scores[0])

    @property
    def merit(self) -> Array:
        """For each sample, what was found less what was made up."""
        found = np.bincount(self.labelled.samples, self.labelled.margins > 0, self.count)
        return found - np.bincount(self.false_alarms.samples, minlength=self.count)

    def renumbered(self, numbers: Mapping[int, int]) -> "Marks":
        """With its false alarms in another model's class numbers."""
        classes = [numbers.get(index, index) for index in self.false_alarms.classes.tolist()]
        return replace(
            self, false_alarms=self.false_alarms._replace(classes=np.array(classes, int))
        )


@dataclass(frozen=True, eq=False)
class Changes:
    """Between two models, with no labels: every event that either gives."""

    events: Events
    # For events that both give, how alike they are from 0 to 1, where that is more than yes or no.
    likeness: Array | None = None

    @property
    def old_classes(self) -> Array:
        """The classes that the old model gives at all."""
        return np.asarray(np.unique(self.events.classes[self.events.margins[:, 0] > 0]))


def margin(scores: ArrayLike, acts_at: float = 0.5) -> Any:
    shares = np.clip(np.nan_to_num(scores), _LEAST, 1 - _LEAST)
    return np.clip(np.log(shares / (1 - shares) * (1 - acts_at) / acts_at), -CERTAIN, CERTAIN)


def signed(margins: ArrayLike, given: ArrayLike) -> Any:
    """The margins, moved to the side of 0 that the model's answer is on, as a tie needs."""
    return np.where(given, np.maximum(margins, _LEAST), np.minimum(margins, -_LEAST))


def area_under_curve(scores: Array, yes: Array) -> Score:
    """The chance that a yes outscores a no. Ties count half."""
    order = np.argsort(np.nan_to_num(scores), kind="stable")
    _, starts = np.unique(np.nan_to_num(scores)[order], return_index=True)

    def weighted(weights: Array) -> Array:
        yeses, noes = (np.add.reduceat((weights * s)[:, order], starts, 1) for s in (yes, ~yes))
        beaten = (yeses * (noes.cumsum(axis=1) - noes / 2)).sum(axis=1)
        shares: Array = beaten / np.maximum(yeses.sum(axis=1) * noes.sum(axis=1), _LEAST)
        return shares

    return Score("AUC", weighted)
