"""Where to draw: values to coordinates, for the SVG in the templates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import floor, log10
from typing import NamedTuple

from edgeq.chart_scale import Scale
from edgeq.fleet.status import formatting
from edgeq.fleet.status.values import DeviceStatus, ReleaseStatus
from edgeq.fleet.storage.history import Period
from edgeq.quality.speed.latency import Histogram

MOST_SERIES = 8


def latency_axis(values: Iterable[float | None]) -> Scale:
    known = [max(value, 1e-4) for value in values if value is not None] or [1.0]
    first, last = floor(log10(min(known))), floor(log10(max(known))) + 1
    steps = (1, 2, 5) if last - first < 3 else (1,)
    marks = [step * 10.0**power for power in range(first, last) for step in steps] + [10.0**last]
    low = max((mark for mark in marks if mark < min(known)), default=marks[0])
    high = min((mark for mark in marks if mark > max(known)), default=marks[-1])
    ticks = [(mark, formatting.milliseconds(mark)) for mark in marks if low <= mark <= high]
    return Scale(low, high, ticks, logarithmic=True)


def accuracy_axis(values: Iterable[float | None]) -> Scale:
    lowest = min((value for value in values if value is not None), default=0.0)
    return Scale.linear(max(min(lowest - 0.002, 0.95), 0), 1, "{:.0%}".format)


def board_health(devices: Iterable[DeviceStatus]) -> list[tuple[str, Counter[str]]]:
    """For the commonest types of board, how many are well, troubled and offline."""
    counts = defaultdict[str, Counter[str]](Counter)
    for each in devices:
        state = "offline" if not each.online else "troubled" if each.problems else "well"
        counts[each.board][state] += 1
    return sorted(counts.items(), key=lambda item: -item[1].total())[:MOST_SERIES]


class ReleaseChart(NamedTuple):
    """One model's releases, side by side on each type of board."""

    name: str
    rows: list[ReleaseStatus]
    latency: Scale
    accuracy: Scale


def comparisons(releases: Iterable[ReleaseStatus]) -> list[ReleaseChart]:
    by_name = defaultdict(list)
    for row in sorted(releases, key=lambda row: -row.devices)[:100]:
        by_name[row.name].append(row)
    charts = []
    for name, rows in sorted(by_name.items()):
        rows.sort(key=lambda row: (row.board, row.release or 0))
        times = [
            t for row in rows if row.latency_ms for t in (row.latency_ms.p50, row.latency_ms.p99)
        ]
        shares = [share for row in rows for share in (row.lowest_accuracy, row.live_accuracy)]
        charts.append(ReleaseChart(name, rows, latency_axis(times), accuracy_axis(shares)))
    return charts


class Timeline(NamedTuple):
    axis: Scale
    times: Scale
    series: dict[str, list[tuple[float, float]]]  # by legend, points from 0 to 100


def timelines(periods: Sequence[Period], numbers: Mapping[str, int]) -> dict[str, Timeline]:
    """Median latency and live accuracy over time, for the latest releases and board types."""
    if not periods:
        return {}
    start, end = periods[0].start, max(periods[-1].start, periods[0].start + 300)
    form = slice(11, 16) if end - start <= 24 * 3600 else slice(5, 10)
    marks = sorted({start + (end - start) * quarter / 4 for quarter in range(5)})
    times = Scale(start, end, [(mark, formatting.moment(mark)[form]) for mark in marks])
    charts = {}
    for title, make_axis, values in (
        ("Median latency", latency_axis, [p.tally.latency.percentile_ms(50) for p in periods]),
        ("Accuracy on labels from apps", accuracy_axis, [p.tally.accuracy for p in periods]),
    ):
        axis, series = make_axis(values), defaultdict(list)
        for period, value in zip(periods, values, strict=True):
            if value is not None:
                legend = f"{formatting.number(numbers.get(period.release))} on {period.board}"
                series[legend].append((times(period.start), axis(value)))
        if latest := sorted(series, key=lambda legend: series[legend][-1][0])[-MOST_SERIES:]:
            charts[title] = Timeline(axis, times, {name: series[name] for name in sorted(latest)})
    return charts


def distribution(histogram: Histogram) -> tuple[Scale, list[tuple[float, float]]]:
    """A latency axis, and each bucket's place on it and height from 0 to 100."""
    buckets = histogram.buckets()
    axis = latency_axis(middle for middle, _ in buckets)
    tallest = max((count for _, count in buckets), default=1)
    return axis, [
        (axis(middle), max(round(100 * count / tallest, 1), 1)) for middle, count in buckets
    ]
