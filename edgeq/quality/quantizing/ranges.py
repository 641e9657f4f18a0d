"""Four ways to choose the range that an activation's 256 steps will cover.

A wide range wastes steps on rare outliers, and a narrow one clips them. Every range holds zero,
because padding and ReLU need it to be exact.
"""

from typing import Literal, get_args

import numpy as np

from edgeq.model.graph import Array
from edgeq.quality.quantizing.statistics import BINS, Activation

Method = Literal["min-max", "average", "percentile", "mse"]
METHODS = get_args(Method)
DEFAULT_PERCENTILE = 99.99

_STEPS = 255
_CANDIDATES = 256  # for each end of the range, in the search for the least error


def choose_range(
    activation: Activation, samples: int, method: Method, percentile: float = DEFAULT_PERCENTILE
) -> tuple[float, float]:
    match method:
        case "min-max":
            low, high = activation.minimum, activation.maximum
        case "average":
            low, high = activation.sum_of_minima / samples, activation.sum_of_maxima / samples
        case "percentile":
            low, high = _without_tails(activation, 1 - percentile / 100)
        case "mse":
            low, high = _least_squared_error(activation)
    return min(max(low, activation.minimum), 0.0), max(min(high, activation.maximum), 0.0)


def _without_tails(activation: Activation, tail: float) -> tuple[float, float]:
    """Leave out up to `tail` of the nonzero values at each end."""
    counts, edges = np.array(activation.counts), activation.edges
    allowed = tail * counts.sum()
    below = min(int(np.searchsorted(counts.cumsum(), allowed, "right")), BINS // 2)
    above = min(int(np.searchsorted(counts[::-1].cumsum(), allowed, "right")), BINS // 2)
    return float(edges[below]), float(edges[BINS - above])


def _least_squared_error(activation: Activation) -> tuple[float, float]:
    """A clipped value costs its distance squared, and any other a twelfth of a step squared."""
    counts, edges = np.array(activation.counts, np.float64), activation.edges
    middles = ((edges[:-1] + edges[1:]) / 2).clip(activation.minimum, activation.maximum)
    shares = np.linspace(1, 0, _CANDIDATES, endpoint=False)
    lows, highs = min(activation.minimum, 0) * shares, max(activation.maximum, 0) * shares

    def clipping(excess: Array) -> tuple[Array, Array]:
        return (excess > 0) @ counts, np.maximum(excess, 0) ** 2 @ counts

    under, error_under = clipping(lows[:, None] - middles)
    over, error_over = clipping(middles - highs[:, None])
    inside = counts.sum() - under[:, None] - over
    step = (highs - lows[:, None]) / _STEPS
    error = error_under[:, None] + error_over + inside * step**2 / 12
    low, high = np.unravel_index(error.argmin(), error.shape)
    return float(lows[low]), float(highs[high])
