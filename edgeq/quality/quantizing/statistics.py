"""What a float model's activations looked like, in a form that can be saved and added up.

A histogram has 4096 equal bins from -2**exponent to 2**exponent, for the least exponent that
holds every value. Raising the exponent joins neighbouring bins and splits none, so statistics
merged from several sites have the very counts that one pass over all their samples would give.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from edgeq.errors import UsageError
from edgeq.files import write_atomically
from edgeq.formats import require_known_json
from edgeq.model.graph import Array

VERSION = 1
BINS = 4096
_LEAST_EXPONENT = -64
_LARGEST_FILE = 256 << 20

Count = Annotated[int, Meta(ge=0, lt=1 << 53)]


class Activation(Struct, frozen=True):
    """One tensor's values over all the samples."""

    name: str
    minimum: float
    maximum: float
    sum_of_minima: float  # of each sample's own
    sum_of_maxima: float
    zeros: Count  # apart from the bins, since every range holds zero exactly
    exponent: Annotated[int, Meta(ge=_LEAST_EXPONENT, le=128)]
    counts: Annotated[list[Count], Meta(min_length=BINS, max_length=BINS)]

    @property
    def edges(self) -> Array:
        return np.linspace(-1, 1, BINS + 1) * 2.0**self.exponent


class Statistics(Struct, frozen=True):
    version: int
    model_sha256: str
    samples: Annotated[int, Meta(ge=1)]
    activations: dict[int, Activation]  # by tensor index


class Observer:
    """Gathers one tensor's statistics."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._minimum, self._maximum = math.inf, -math.inf
        self._sum_of_minima = self._sum_of_maxima = 0.0
        self._zeros = 0
        self._exponent = _LEAST_EXPONENT
        self._counts = np.zeros(BINS, np.int64)

    def observe(self, values: Array) -> None:
        """Count one sample's values."""
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            raise UsageError(
                f'"{self._name}" is infinite or NaN on a sample, so it has no range. '
                "Check the samples, --mean and --std."
            )
        self._widen(low, high, math.frexp(max(-low, high, 2.0 ** (_LEAST_EXPONENT - 1)))[1])
        self._sum_of_minima += low
        self._sum_of_maxima += high
        # In float32 a tiny negative value could become zero here, and land in the wrong bin.
        scaled = np.multiply(values.ravel(), BINS / 2 / 2.0**self._exponent, dtype=np.float64)
        bins = np.floor(scaled, out=scaled).astype(np.intp)
        bins += BINS // 2
        self._counts += np.bincount(bins, minlength=BINS)
        zeros = int(np.count_nonzero(values == 0))
        self._counts[BINS // 2] -= zeros
        self._zeros += zeros

    def absorb(self, other: Activation) -> None:
        self._widen(other.minimum, other.maximum, other.exponent)
        self._sum_of_minima += other.sum_of_minima
        self._sum_of_maxima += other.sum_of_maxima
        self._zeros += other.zeros
        self._counts += _coarser(np.array(other.counts), self._exponent - other.exponent)

    def result(self) -> Activation:
        return Activation(
            self._name,
            self._minimum,
            self._maximum,
            self._sum_of_minima,
            self._sum_of_maxima,
            self._zeros,
            self._exponent,
            self._counts.tolist(),
        )

    def _widen(self, low: float, high: float, exponent: int) -> None:
        self._minimum, self._maximum = min(self._minimum, low), max(self._maximum, high)
        if exponent > self._exponent:
            self._counts = _coarser(self._counts, exponent - self._exponent)
            self._exponent = exponent


def merge(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' samples together. The parts are of one model."""
    activations = {}
    for index, first in parts[0].activations.items():
        observer = Observer(first.name)
        for part in parts:
            observer.absorb(part.activations[index])
        activations[index] = observer.result()
    samples = sum(part.samples for part in parts)
    return Statistics(VERSION, parts[0].model_sha256, samples, activations)


def save_statistics(statistics: Statistics, path: Path) -> None:
    write_atomically(path, msgspec.json.encode(statistics), mode=0o644)


def read_statistics(path: Path) -> Statistics:
    if path.stat().st_size > _LARGEST_FILE:
        raise UsageError(f"{path} is over {_LARGEST_FILE >> 20} MB: it is no file of statistics.")
    data = path.read_bytes()
    try:
        require_known_json(data, VERSION, path)
        return msgspec.json.decode(data, type=Statistics)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} holds no calibration statistics ({error}). "
            "Make them with `edgeq quantize --save-stats`."
        ) from error


def _coarser(counts: Array, doublings: int) -> Array:
    joined = np.zeros(BINS, np.int64)
    offsets = np.arange(BINS) - BINS // 2
    np.add.at(joined, (offsets >> min(doublings, 63)) + BINS // 2, counts)
    return joined
