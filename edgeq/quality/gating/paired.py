"""Statistics for two models that answered the same samples.

Only samples on which the two differ say which is better, so a paired test sees a real fall with
far fewer samples than a comparison of two accuracies would need.
"""

import math
from typing import NamedTuple

import numpy as np

from edgeq.model.graph import Array
from edgeq.tasks.marks import Score

_ONE_SIDED_95 = 1.645
_RESAMPLES, _AT_ONCE = 200, 20


class Fall(NamedTuple):
    chance: float  # that an equally good model would fall this far
    bound: float  # the largest true fall that the samples allow, at about 95%


def binomial_tail(least: int, tries: int, chance: float) -> float:
    """In logarithms, so that a million samples neither overflow nor take long."""
    if least <= 0 or chance >= 1:
        return 1.0
    k = np.arange(1, tries + 1)
    log_ways = np.cumsum(np.log(tries + 1 - k) - np.log(k))
    terms = log_ways + k * math.log(chance) + (tries - k) * math.log1p(-chance)
    return min(1.0, float(np.exp(terms[least - 1 :]).sum()))


def sign_test(losses: Array) -> float:
    """The chance that an equally good model would lose this often. A gain is a negative loss."""
    return binomial_tail(int(np.sum(losses > 0)), int(np.count_nonzero(losses)), 0.5)


def largest_likely_loss(losses: Array) -> float:
    """An upper bound at about 95% on the mean of losses that lie between -1 and 1.

    One imaginary loss and one gain are added, so that a few samples that all agree do not pass
    for certainty.
    """
    padded = np.concatenate([losses, [-1.0, 1.0]])
    return float(padded.mean() + _ONE_SIDED_95 * padded.std() / math.sqrt(len(padded)))


def fall_of(old: Score, new: Score, count: int) -> Fall:
    """A score that is no mean, such as mAP, is tried on sets drawn again from the samples."""
    if old.by_sample is not None and new.by_sample is not None:
        losses = old.by_sample - new.by_sample
        return Fall(sign_test(losses), largest_likely_loss(losses))
    chance, once, falls = np.random.default_rng(0), np.ones((1, count)), []
    for _ in range(_RESAMPLES // _AT_ONCE):
        weights = chance.multinomial(count, once[0] / count, _AT_ONCE).astype(float)
        falls.append(old.weighted(weights) - new.weighted(weights))
    fall = float((old.weighted(once) - new.weighted(once))[0])
    spread = math.sqrt(np.var(falls) + 2 / (count + 2) ** 2)  # the same two imaginary samples
    return Fall(math.erfc(fall / spread / math.sqrt(2)) / 2, fall + _ONE_SIDED_95 * spread)
