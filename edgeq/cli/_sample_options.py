"""Options of the commands that run a model on samples."""

from pathlib import Path
from typing import Any

import click

from edgeq.device.backends import LOCAL
from edgeq.model.labels import Labels
from edgeq.ota.names import printable
from edgeq.samples.reading import read_samples
from edgeq.samples.samples import Samples
from edgeq.tasks.task import Task


class _Output(click.Path):
    """Fails before the work, rather than after it, if the file could not be written."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not Path(value).parent.is_dir():
            self.fail(f"There is no folder {Path(value).parent}.")
        if Path(value).exists() and not Path(value).is_file():
            self.fail(f"{value} is not a regular file.")
        return super().convert(value, param, ctx)


OUTPUT = _Output(dir_okay=False, path_type=Path)

data_option = click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    help="Samples: a folder, or an .npz, CSV, COCO JSON or data.yaml file. See docs/samples.md.",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(("auto", *LOCAL), case_sensitive=False),
    default="auto",
    help="auto, the default, takes the first that is right for the model.",
)
threads_option = click.option(
    "--threads", type=click.IntRange(1), default=1, help="For each call. [default: 1]"
)
most_option = click.option(
    "--samples",
    "most",
    type=click.IntRange(1),
    default=1000,
    show_default=True,
    help="Use at most this many, drawn from all over the set.",
)


def read_and_tell(data: Path, task: Task[Any], labels: Labels | None) -> Samples:
    """The samples, with their notes on standard error."""
    samples = read_samples(data, task, labels)
    for note in samples.notes:
        click.secho(printable(f"note: {note}"), dim=True, err=True)
    return samples
