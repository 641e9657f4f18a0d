"""Puts samples' right answers into one model's terms, or says why they are not for that model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from edgeq.errors import UsageError
from edgeq.model.graph import Array
from edgeq.model.labels import Labels
from edgeq.runtime.runner import Runner
from edgeq.samples.samples import Samples
from edgeq.tasks.usage import TASKS, bind
from edgeq.tasks.values import Values

_LABELS = {"classes": "one class each", "objects": "boxes", "masks": "masks"}


def class_names(runner: Runner) -> Labels:
    """By the indices that its outputs use. Labels that do not fit count as none."""
    try:
        return runner.task.class_names(runner.labels)
    except UsageError:
        return ()


def name_of(runner: Runner, labelled: bool = False) -> Callable[[int], str]:
    """What measures call each class."""
    names = dict(enumerate(runner.task.event_names(class_names(runner), labelled)))
    return lambda index: names.get(index) or f"class {index}"


def learn_from(samples: Samples, runner: Runner) -> None:
    """Let the samples settle what the model left open: its task, and its classes' names."""
    size, kind = sum(prod(spec.shape) for spec in runner.outputs), samples.labelled_with
    if _one_hot(samples, size) is not None:
        kind = "classes"
    elif isinstance(runner.task, Values) and runner.task.scores(
        samples.names, samples.used_classes
    ):
        kind = None
    for spec in runner.task.alternatives:
        if TASKS[spec.name].labelled_with == kind:
            runner.task = bind(spec, runner.inputs, runner.outputs)
    if samples.ordered_names and samples.names and not class_names(runner):
        fits = runner.task.spec.classes in (0, len(samples.names))
        runner.labels = samples.names if fits else None


def fitted(samples: Samples, runner: Runner) -> Samples:
    """Runs nothing. Raises UsageError if the samples do not fit."""
    task, size = runner.task, sum(prod(spec.shape) for spec in runner.outputs)
    samples.encoded(0, task, runner.normalisation)
    if samples.sample_rate not in (None, task.spec.sample_rate):
        raise UsageError(
            f"The samples were cut at {samples.sample_rate:,} Hz, for another model. Give the "
            "recordings again with --data."
        )
    if task.name == "classes" and (classes := _one_hot(samples, size)) is not None:
        samples = replace(samples, classes=classes, expected=())
    if task.name == "mask" and (maps := _maps(samples.expected)) is not None:
        values = np.arange(max(int(maps.max()), 255) + 1)
        values[~np.isin(values, maps) | ((values == 255) & (task.spec.classes < 256))] = -1
        samples = replace(samples, masks=maps, mask_classes=values)
    if samples.labelled_with not in (None, task.labelled_with) or (
        samples.labelled_with and isinstance(task, Values) and not task.has_score
    ):
        raise UsageError(
            f"The samples have {_LABELS[samples.labelled_with or '']}, and the model's task is "
            f"{task.spec}. Give samples for that, or name its task with --task."
        )
    if samples.names:
        used = samples.used_classes.tolist()
        numbers = task.class_numbers([samples.names[k] for k in used], runner.labels)
        samples = samples.renumbered(dict(zip(used, numbers.tolist(), strict=True)))
    if samples.classes is not None and size == 1 and not {*samples.used_classes} <= {0, 1}:
        samples = replace(samples, classes=None, expected=(samples.classes,))
    if samples.expected:
        _require_like_outputs(samples.expected, runner)
    return samples


def require_known_classes(samples: Samples, runner: Runner) -> None:
    used, task = samples.used_classes, runner.task
    count = task.spec.classes or (2 if isinstance(task, Values) else np.inf)
    if len(used) and not 0 <= used[0] <= used[-1] < count:
        raise UsageError(
            f"The samples' classes go from {used[0]} to {used[-1]}, and the model's from 0 to "
            f"{count - 1}. Number them as the model does, or name them."
        )


def _one_hot(samples: Samples, count: int) -> Array | None:
    if len(samples.expected) != 1 or count < 2 or samples.expected[0][0].size != count:
        return None
    rows = samples.expected[0].reshape(-1, count)
    return rows.argmax(axis=1) if np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all() else None


def _maps(expected: Sequence[Array]) -> Array | None:
    """Masks that were given as an array of class numbers."""
    if (
        len(expected) != 1
        or expected[0].dtype.kind not in "iu"
        or expected[0][0].squeeze().ndim != 2
    ):
        return None
    maps = expected[0].reshape(len(expected[0]), *expected[0][0].squeeze().shape)
    return maps if 0 <= maps.min() <= maps.max() < 1 << 16 else None


def _require_like_outputs(expected: Sequence[Array], runner: Runner) -> None:
    if len(expected) != len(runner.outputs):
        raise UsageError(
            f"The model has {len(runner.outputs)} output(s), and the samples have right answers "
            f'for {len(expected)}. Name them "y0", "y1" and so on, in the model\'s order.'
        )
    for rows, spec in zip(expected, runner.outputs, strict=True):
        if rows.dtype.kind in "iu" and rows[0].size == prod(spec.shape[:-1]) != prod(spec.shape):
            continue
        if rows[0].size != prod(spec.shape):
            raise UsageError(
                f"A right answer has the shape {list(rows.shape[1:])}, which does not fit output "
                f'"{spec.name}", {spec}.'
            )
        if spec.scale and rows.dtype == spec.dtype:
            raise UsageError(
                f'The right answers for output "{spec.name}" are {rows.dtype}, so they may be '
                "quantized. Save real values, as float32."
            )
