"""The options that say how a model is used, in place of what it says of itself."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from edgeq.cli._model_options import FILE, normalisation_options
from edgeq.model.labels import read_labels
from edgeq.model.normalisation import Normalisation, Numbers
from edgeq.tasks.spec import NAMES
from edgeq.tasks.usage import Given

_OPTIONS = [
    normalisation_options,
    click.option(
        "--labels", type=FILE, help="Class names: one a line, 'index name', YAML or JSON."
    ),
    click.option(
        "--task",
        type=click.Choice(NAMES, case_sensitive=False),
        help="What the outputs mean. [default: as the model shows]",
    ),
    click.option(
        "--sample-rate", type=int, metavar="HZ", help="Of the sound that the model was trained on."
    ),
]


def usage_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and hand the command one `given` in their place."""

    @wraps(command)
    def with_given(
        *args: Any,
        mean: Numbers | None,
        std: Numbers | None,
        labels: Path | None,
        task: str | None,
        sample_rate: int | None,
        **options: Any,
    ) -> Any:
        names = read_labels(labels) if labels else None
        given = Given(Normalisation.of(mean, std), names, task, sample_rate)
        return command(*args, given=given, **options)

    decorated: Callable[..., Any] = with_given
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
