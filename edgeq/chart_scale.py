"""An axis of a chart: its ticks, and where a value falls along it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10


@dataclass(frozen=True)
class Scale:
    """Places a value from 0 to 100 along its length."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high = self.low, self.high
        if self.logarithmic:
            low, high, value = log10(low), log10(high), log10(max(value, self.low))
        return round(100 * (value - low) / (high - low), 2)

    @classmethod
    def linear(cls, low: float, high: float, label: Callable[[float], str]) -> "Scale":
        """With a few round ticks that span the values."""
        high = high if high > low else low + 1
        power = 10.0 ** floor(log10((high - low) / 4))
        step = next(k * power for k in (1, 2, 5, 10) if (high - low) / (k * power) <= 4.001)
        marks = [n * step for n in range(floor(low / step), ceil(high / step - 1e-9) + 1)]
        return cls(marks[0], marks[-1], [(mark, label(mark)) for mark in marks])
