"""A layer-by-layer comparison as a page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from edgeq.chart_scale import Scale
from edgeq.quality.page import document
from edgeq.quality.quantizing.diff import ComparedLayer, Comparison

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 170, 52, 10, 24
_STYLE = """
svg { width: 100%; overflow: visible }
svg text { fill: currentColor; font-size: 11px } line { stroke: var(--rule) }
rect { fill: var(--bar) } rect.clips { fill: var(--bad) } rect:hover { opacity: .7 }
tr.clips { color: var(--bad) } tr:target { background: var(--rule) }
"""


@dataclass(frozen=True)
class _Plot:
    title: str
    hint: str
    unit: str
    value: Callable[[ComparedLayer], float | None]


_PLOTS = (
    _Plot("Noise added", "the layers that hurt", "%", lambda x: x.added_noise * 100),
    _Plot("Values clipped", "red where that outweighs rounding", "%", lambda x: x.clipped * 100),
    _Plot("Signal to noise", "higher is better; no bar is no error", " dB", lambda x: x.snr_db),
    _Plot(
        "Error in steps", "root mean square; rounding alone gives 0.3", "", lambda x: x.error_steps
    ),
)

HEADINGS = (
    "layer",
    "error, steps",
    "largest",
    "SNR, dB",
    "adds noise",
    "clipped",
    "holds",
    "needs",
)


def cells(layer: ComparedLayer) -> list[str]:
    """A layer's row under `HEADINGS`, for the page and the terminal."""

    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    def share(value: float) -> str:
        return "<0.01%" if 0 < value < 1e-4 else number(value or None, ".2%")

    def span(ends: tuple[float, float] | None) -> str:
        return f"{ends[0]:.3g} to {ends[1]:.3g}" if ends else "-"

    return [
        layer.place,
        number(layer.error_steps, ".2f"),
        number(layer.largest_error_steps, ".0f"),
        number(layer.snr_db, ".1f"),
        share(layer.added_noise),
        share(layer.clipped),
        span(layer.range),
        span(layer.needed),
    ]


def conclusions(comparison: Comparison) -> list[str]:
    first = next((layer for layer in comparison.layers if layer.clips), None)
    lines = ["No layer clips."]
    if first:
        *_, clipped, holds, needs = cells(first)
        lines = [
            f"First layer that clips: {first.place}. It holds {holds} and needs {needs}, which "
            f"clips {clipped} of its values. Calibrate again, on samples like these."
        ]
    if wide := next((layer for layer in comparison.layers if layer.too_wide), None):
        *_, holds, needs = cells(wide)
        lines.append(
            f"First layer with far too wide a range: {wide.place}. It holds {holds} and needs "
            f"{needs}. Check the normalisation that it was calibrated with."
        )
    if comparison.worst:
        lines.append(f"Most noise is added by: {', '.join(comparison.worst)}.")
    if comparison.unmatched:
        count, example = len(comparison.unmatched), comparison.unmatched[0]
        lines.append(f"{count} layer(s), such as {example}, have no counterpart to compare with.")
    return lines


def page(comparison: Comparison, title: str) -> str:
    said = "".join(f"<p>{escape(line)}</p>" for line in conclusions(comparison))
    plots = "".join(
        f"<h2>{plot.title}<small>{plot.hint}</small></h2>{_bars(plot, comparison.layers)}"
        for plot in _PLOTS
    )
    head = "".join(f"<th>{heading}</th>" for heading in HEADINGS)
    rows = "".join(
        f'<tr id="layer{n}"{_marked(layer)}>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in cells(layer))
        + "</tr>\n"
        for n, layer in enumerate(comparison.layers)
    )
    return document(title, _STYLE, f"{said}\n{plots}\n<table><tr>{head}</tr>\n{rows}</table>")


def _bars(plot: _Plot, layers: Sequence[ComparedLayer]) -> str:
    values = [plot.value(layer) or 0.0 for layer in layers]
    values = [value if math.isfinite(value) else 0.0 for value in values]
    scale = Scale.linear(min(0, *values), max(0, *values), lambda v: f"{v:g}{plot.unit}")
    slot = (_WIDTH - _LEFT) / len(layers)

    def y(value: float) -> float:
        return _TOP + (1 - scale(value) / 100) * (_HEIGHT - _TOP - _BOTTOM)

    shapes = [
        f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/><text '
        f'x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{label}</text>'
        for tick, label in scale.ticks
    ]
    for n, (layer, value) in enumerate(zip(layers, values, strict=True)):
        x, height = _LEFT + n * slot, max(abs(y(value) - y(0)), bool(value))
        top = y(0) - height * (value > 0)
        shapes.append(
            f'<a href="#layer{n}"><rect{_marked(layer)} x="{x + slot * 0.12:.1f}" '
            f'y="{top:.1f}" width="{slot * 0.76:.1f}" height="{height:.1f}">'
            f"<title>{escape(layer.place)}: {value:.3g}{plot.unit}</title></rect></a>"
        )
        if n % math.ceil(32 / slot) == 0:
            label = "in" if layer.number is None else f"#{layer.number}"
            middle = f'x="{x + slot / 2:.1f}" y="{_HEIGHT - 6}" text-anchor="middle"'
            shapes.append(f"<text {middle}>{label}</text>")
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{plot.title}"'
    return f"<svg {frame}>{''.join(shapes)}</svg>\n"


def _marked(layer: ComparedLayer) -> str:
    return ' class="clips"' if layer.clips else ""
