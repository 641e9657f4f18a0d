"""`edgeq run`."""

import json
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from edgeq.api import load_as
from edgeq.cli._inputs import Sample, files_in, samples_in
from edgeq.cli._model_options import FILE, json_option
from edgeq.cli._pictures import Pictures
from edgeq.cli._progress import progress_bar
from edgeq.cli._sample_options import backend_option, threads_option
from edgeq.cli._usage_options import usage_options
from edgeq.errors import UsageError
from edgeq.inputs.encode import pixel_normalisation
from edgeq.runtime.runner import Runner
from edgeq.tasks.prediction import Prediction
from edgeq.tasks.usage import Given

Answers = Iterator[tuple[Sample, Prediction, str | None]]  # with where each was drawn


@click.command()
@click.argument("model", type=FILE)
@click.argument("inputs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@usage_options
@click.option(
    "--top", type=click.IntRange(1), default=5, show_default=True, help="Classes to show."
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    help="The least score of a detection or a pose. [default: 0.25 for YOLO, 0.4 for SSD]",
)
@click.option(
    "--draw",
    "picture",
    type=click.Path(path_type=Path),
    help="Save the answer as a picture: a .png or .jpg, or a folder for several.",
)
@backend_option
@threads_option
@json_option
def command(
    model: Path,
    inputs: tuple[Path, ...],
    given: Given,
    top: int,
    threshold: float | None,
    picture: Path | None,
    backend: str,
    threads: int,
    as_json: bool,
) -> None:
    """Run MODEL on INPUTS: images, recordings, .npy or .npz arrays, or folders.

    The task, normalisation and labels come from the model unless they are given.
    """
    files = files_in(inputs)
    runner = load_as(model, given, backend, threads)
    threshold = runner.task.acts_at if threshold is None else threshold
    pictures = Pictures(picture, files) if picture else None
    unread: list[Path] = []
    answers = (
        (sample, answer, pictures.save(sample, runner.task, answer) if pictures else None)
        for sample, answer in _predictions(runner, files, top, threshold, unread)
    )
    if as_json:
        _echo_json(runner, answers, files)
    else:
        _echo_text(runner, answers)
    if unread:
        raise SystemExit(UsageError.exit_code)


def _predictions(
    runner: Runner, files: list[Path], top: int, threshold: float, unread: list[Path]
) -> Iterator[tuple[Sample, Prediction]]:
    for file in files:
        try:
            for sample in samples_in(file, runner.task):
                yield sample, runner.predict(*sample.values, top=top, threshold=threshold)
        except UsageError as error:
            if not str(error).startswith(str(file)):  # the next file would fare no better
                raise UsageError(f"{file}: {error}") from None
            click.echo(f"error: {error}", err=True)
            unread.append(file)


def _echo_json(runner: Runner, answers: Answers, files: list[Path]) -> None:
    results, positions = [], {file: position for position, file in enumerate(files)}
    with progress_bar("Running") as progress:
        for sample, prediction, saved in answers:
            start = {} if sample.seconds is None else {"seconds": sample.seconds}
            results.append(
                {"input": str(sample), **start, "picture": saved, **prediction.to_json()}
            )
            progress(positions[sample.file], len(files))
    whole = {"backend": runner.backend, "passed_over": runner.passed_over, "results": results}
    click.echo(json.dumps(whole))


def _echo_text(runner: Runner, answers: Answers) -> None:
    for number, (sample, prediction, saved) in enumerate(answers):
        if not number:
            click.secho(_preamble(runner, sample), dim=True, err=True)
            if runner.task.spec.classes and not runner.task.class_names(runner.labels):
                click.secho("no labels: name the classes with --labels FILE", dim=True, err=True)
        click.secho(click.format_filename(str(sample)), bold=True)
        click.echo("\n".join(f"  {line}" for line in runner.task.lines(prediction)))
        if saved:
            click.echo(f"  drawn in {click.format_filename(saved)}")


def _preamble(runner: Runner, sample: Sample) -> str:
    text = f"backend {runner.backend}; {runner.task}"
    first, spec = sample.values[0], runner.inputs[0]
    if runner.normalisation:
        text += f"; {runner.normalisation}"
    elif spec.holds_pixels and (isinstance(first, Path) or first.dtype == np.uint8):
        text += f"; {pixel_normalisation(spec)}, from the input's range"
    skipped = (
        f"\n  not {name}: {why}" for name, why in runner.passed_over.items() if name != "edgetpu"
    )
    return text + "".join(skipped)
