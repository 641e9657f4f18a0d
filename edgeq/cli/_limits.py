"""The gate's options, shared by `edgeq test` and `edgeq deploy`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from edgeq.quality.gating.verdict import Limits


def _number(text: str) -> float:
    """NaN, which is in no range, if the text is not a number."""
    try:
        return float(text)
    except ValueError:
        return float("nan")


class _Share(click.ParamType[float]):
    name = "share"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        percent = text.endswith("%")
        number = _number(text.removesuffix("%"))
        # A bare 1 could mean one point or everything.
        if not (0 <= number <= 100 if percent else 0 <= number < 1):
            self.fail(f"{text} is no share. Write a fraction under 1 or a percentage: 0.02 or 2%.")
        return number / 100 if percent else number


class _Positive(click.ParamType[float]):
    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number = _number(value)
        if not 0 < number < float("inf"):
            self.fail(f"{value} is not a number above 0.")
        return number


SHARE, POSITIVE = _Share(), _Positive()

_OPTIONS = [
    click.option(
        "--min-accuracy", type=SHARE, help="Least main score (top-1, mAP, mean IoU), such as 90%."
    ),
    click.option(
        "--max-drop",
        type=SHARE,
        help="Largest fall in accuracy. [default: any significant fall of over 1% fails]",
    ),
    click.option(
        "--max-class-drop",
        type=SHARE,
        help="Largest significant fall in one class's recall. [default: 10%]",
    ),
    click.option(
        "--max-false-alarms",
        type=POSITIVE,
        metavar="FACTOR",
        help="Largest ratio to the old model's false alarms. [default: a significant 1.25 fails]",
    ),
    click.option("--max-error", type=POSITIVE, help="Largest RMS error from expected outputs."),
    click.option(
        "--max-latency",
        "max_latency_ms",
        type=POSITIVE,
        metavar="MS",
        help="Longest median call, in milliseconds.",
    ),
    click.option(
        "--max-slowdown",
        type=POSITIVE,
        metavar="FACTOR",
        help="Largest ratio to the old model's latency. [default: 2, if also 0.1 ms slower]",
    ),
    click.option(
        "--min-agreement",
        type=SHARE,
        help="Least agreement with the old model on unlabelled inputs. [default: the same]",
    ),
    click.option(
        "--new-interface",
        is_flag=True,
        help="Allow tensors or classes to differ from the old ones.",
    ),
    click.option("--top-k", type=click.IntRange(1), help="Also report top-k. [default: 5]"),
]


def limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and hand the command one `limits` in their place.

    Options of the command's own that are named after a field of `Limits` go into it too.
    """

    @wraps(command)
    def with_limits(*args: Any, **options: Any) -> Any:
        given = {name: options.pop(name, None) for name in Limits.__struct_fields__}
        limits = Limits(**{name: value for name, value in given.items() if value is not None})
        return command(*args, limits=limits, **options)

    decorated: Callable[..., Any] = with_limits
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
