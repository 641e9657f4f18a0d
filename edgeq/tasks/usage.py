"""Works out how a model is used: its task, its labels, and how its samples are normalised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgeq.errors import UsageError
from edgeq.inputs.sound import RATES, waveform_shape
from edgeq.model.ending import Ending
from edgeq.model.graph import Graph
from edgeq.model.labels import Labels
from edgeq.model.metadata import Metadata, read_metadata
from edgeq.model.normalisation import Normalisation
from edgeq.model.spec import TensorSpec
from edgeq.preflight.input_range import input_range
from edgeq.tasks.classes import Classes
from edgeq.tasks.detections import Detections
from edgeq.tasks.masks import Masks
from edgeq.tasks.poses import Poses
from edgeq.tasks.spec import NAMES, TaskSpec
from edgeq.tasks.task import Clues, Task
from edgeq.tasks.values import Values

# The first that is certain wins, and the last always is.
TASKS: dict[str, type[Task[Any]]] = {t.name: t for t in (Poses, Detections, Masks, Classes, Values)}

_RATE_BY_WINDOW = {15600: 16000, 16000: 16000, 44032: 44100}  # YAMNet's, one second, Web Audio's


@dataclass(frozen=True)
class Given:
    """What the user, or a release, says of a model. It replaces what the model says."""

    normalisation: Normalisation | None = None
    labels: Labels | None = None
    task: str | TaskSpec | None = None
    sample_rate: int | None = None
    unstated: bool = False  # by a release from before releases stated their task

    @classmethod
    def by_release(
        cls, normalisation: Normalisation | None, labels: Labels | None, task: TaskSpec | None
    ) -> "Given":
        return cls(normalisation, labels, task, unstated=task is None)


@dataclass(frozen=True)
class Usage:
    task: Task[Any]
    normalisation: Normalisation | None
    labels: Labels | None


def usage_of(
    data: bytes,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    ending: Ending,
    given: Given,
) -> Usage:
    """Raises UsageError if what is given does not fit. Metadata that does not is set aside."""
    metadata = read_metadata(data)
    labels = metadata.labels if given.labels is None else given.labels
    if isinstance(given.task, TaskSpec):
        task = bind(given.task, inputs, outputs)
    else:
        own_labels = metadata.labels if metadata.ultralytics else labels
        clues = Clues(inputs, outputs, ending, metadata.ultralytics, own_labels)
        task = recognise(clues, given.task, _sample_rate(inputs, metadata, given))
        task = as_unstated(task) if given.unstated else task
    try:
        task.class_names(labels)
    except UsageError:
        if given.labels is not None and not given.unstated:
            raise
        labels = metadata.labels if metadata.ultralytics and given.unstated else None
    normalisation = given.normalisation or _embedded(task, metadata) or task.usual_normalisation
    return Usage(task, normalisation, labels)


def usage_of_graph(data: bytes, graph: Graph, given: Given) -> Usage:
    inputs, outputs = ([*map(TensorSpec.of, s)] for s in (graph.main.inputs, graph.main.outputs))
    return usage_of(data, inputs, outputs, Ending.of(graph), given)


def bind(spec: TaskSpec, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Task[Any]:
    if spec.name not in TASKS:
        raise UsageError(f"the task {spec.name!r} is of a newer edgeq. Upgrade it.")
    return TASKS[spec.name](spec, inputs, outputs)


def recognise(clues: Clues, name: str | None = None, sample_rate: int | None = None) -> Task[Any]:
    """The task of that name, or else the one of which the clues leave no doubt."""
    if name not in (None, *NAMES):
        raise UsageError(f"there is no task {name!r}. Name one of {', '.join(NAMES)}.")
    doubtful: list[TaskSpec] = []
    for kind in TASKS.values() if clues.inputs and clues.outputs else [Values]:
        if name not in (None, kind.name) or not (match := kind.match(clues)):
            continue
        spec = replace(match.spec, sample_rate=sample_rate)
        if _has_own_pixel_range(clues.inputs, spec):
            spec = replace(spec, pixel_std=None)
        if name or match.certain:
            return kind(spec, clues.inputs, clues.outputs, doubtful if kind is Values else ())
        doubtful.append(spec)
    outputs = ", ".join(map(str, clues.outputs))
    raise UsageError(
        f"the model's outputs ({outputs}) are in no layout of {name} that edgeq reads. Leave "
        "--task out, or see docs/tasks.md for the layouts."
    )


def as_unstated(task: Task[Any]) -> Task[Any]:
    """Apps of such a release got classes for any vector and a mask for any map, and still do."""
    for spec in task.alternatives if not task.spec.layout else ():
        if spec.name == "mask" or (spec.name == "classes" and spec.layout != "logit"):
            return bind(spec, task.inputs, task.outputs)
    return task


def _has_own_pixel_range(inputs: Sequence[TensorSpec], spec: TaskSpec) -> bool:
    """Whether this export, unlike its family, plainly wants something other than 0 to 1."""
    if not spec.pixel_std or inputs[0].dtype.kind == "f":
        return False
    usual = Normalisation(std=(spec.pixel_std,))
    return not inputs[0].scale or (inputs[0].holds_pixels and bool(input_range(inputs[0], usual)))


def _sample_rate(inputs: Sequence[TensorSpec], metadata: Metadata, given: Given) -> int | None:
    shape = waveform_shape(inputs[0]) if inputs else None
    if given.sample_rate is not None and not (shape and given.sample_rate in RATES):
        raise UsageError(
            f"a sample rate is from {RATES[0]:,} to {RATES[-1]:,}, and for a model whose first "
            "input is a waveform. Leave it out, or correct it."
        )
    own = metadata.sample_rate if metadata.sample_rate in RATES else None
    return shape and (given.sample_rate or own or _RATE_BY_WINDOW.get(shape[0]))


def _embedded(task: Task[Any], metadata: Metadata) -> Normalisation | None:
    """The metadata's normalisation, unless the input's range contradicts it."""
    declared = metadata.normalisation
    if not declared or not task.inputs or task.spec.sample_rate:  # it would be for floats, not PCM
        return None
    finding = input_range(task.inputs[0], declared)
    # A range that pixels fill exactly is surer than metadata, which is written by hand.
    wrong = finding and (finding.severity == "error" or task.inputs[0].holds_pixels)
    return None if wrong else declared
