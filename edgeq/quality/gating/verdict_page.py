"""A verdict as a page: its measures, and the samples that changed most, old answer beside new."""

import base64
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

from edgeq.errors import UsageError
from edgeq.quality.gating.fitting import class_names
from edgeq.quality.gating.verdict import Measure, Verdict
from edgeq.quality.page import document
from edgeq.runtime.runner import Runner
from edgeq.samples.samples import Samples
from edgeq.tasks.canvas import canvas_of
from edgeq.tasks.prediction import Prediction

_SIDE = 480
_MOST_LINES = 8
_STYLE = """
.failed { color: var(--bad) } .inconclusive { color: #b7791f }
summary { margin-top: 1em; cursor: pointer }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1em; margin-top: .5em }
figure { margin: 0; min-width: 0 } img { max-width: 100% }
pre { font-size: 12px; margin: .3em 0; overflow-x: auto }
"""


def page(title: str, verdict: Verdict, samples: Samples, new: Runner, old: Runner | None) -> str:
    remarks = [m for m in verdict.measures if m.outcome != "passed" or m.kind == "note"]
    body = [
        f'<p class="{verdict.outcome}"><b>{verdict.outcome}</b> on {len(samples):,} samples</p>'
    ]
    body += [f'<p class="{m.outcome}">{escape(m.text)}</p>' for m in remarks]
    quiet = [m for m in verdict.measures if m.kind == "class" and m.outcome == "passed"]
    body.append(_table(m for m in verdict.measures if m.kind != "class" or m.outcome != "passed"))
    if quiet:
        body.append(f"<details><summary>Classes that pass</summary>{_table(quiet)}</details>")
    if old:
        sides = [_predictions(runner, samples, verdict.changed) for runner in (old, new)]
        for index in verdict.changed:
            figures = (
                _figure(side, runner, predictions[index], samples.inputs[0][index])
                for side, runner, predictions in zip(("old", "new"), (old, new), sides, strict=True)
            )
            body.append(
                f'{_heading(samples, index, new)}<div class="pair">{"".join(figures)}</div>'
            )
    return document(title, _STYLE, "\n".join(body))


def _table(measures: Iterable[Measure]) -> str:
    rows = (
        f'<tr class="{m.outcome}"><td>{escape(m.name)}</td><td>{m.show(m.baseline)}</td>'
        f"<td>{m.show(m.value)}</td><td>{m.outcome}</td></tr>\n"
        for m in measures
        if m.value is not None
    )
    return (
        f"<table><tr><th>measure</th><th>old</th><th>new</th><th></th></tr>{''.join(rows)}</table>"
    )


def _predictions(runner: Runner, samples: Samples, wanted: Sequence[int]) -> dict[int, Prediction]:
    """Rows of an array are all run again in order, since they may be a stream."""
    stream = not runner.inputs[0].image_shape
    runner.reset()
    found = {}
    for index in range(max(wanted, default=-1) + 1) if stream else wanted:
        sample = (rows[index] for rows in samples.inputs)
        prediction = runner.predict(*sample, top=3, threshold=runner.task.acts_at)
        if index in wanted:
            found[index] = prediction
    runner.reset()
    return found


def _heading(samples: Samples, index: int, runner: Runner) -> str:
    source, label = samples.inputs[0][index], ""
    if samples.classes is not None:
        number = int(samples.classes[index])
        label = (
            f"labelled {dict(enumerate(samples.names or class_names(runner))).get(number, number)}"
        )
    name = source.name if isinstance(source, Path) else f"sample {index}"
    return f"<h2>{escape(name)}<small>{escape(label)}</small></h2>"


def _figure(side: str, runner: Runner, prediction: Prediction, sample: object) -> str:
    picture, lines = "", runner.task.lines(prediction)
    if canvas := canvas_of(sample, _SIDE):
        with suppress(UsageError):  # plain values leave the picture as it is
            runner.task.draw(canvas, prediction)
        canvas.picture.save(file := io.BytesIO(), "JPEG", quality=85)
        source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        picture = f'<img alt="the {side} answer" src="{source}">'
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    text = escape("\n".join(lines))
    return f"<figure><figcaption>{side}</figcaption>{picture}<pre>{text}</pre></figure>"
