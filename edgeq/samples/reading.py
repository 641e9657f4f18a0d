"""Reads whatever is given as `--data`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeq.model.labels import Labels, without_background
from edgeq.samples.arrays import read_arrays
from edgeq.samples.samples import Samples
from edgeq.tasks.names import class_number
from edgeq.tasks.task import Task


def read_samples(path: Path, task: Task[Any], labels: Labels | None = None) -> Samples:
    """Samples for a model of this task. `labels` are the model's, as their file has them."""
    samples = _read(path, task)
    if samples.ordered_names:
        return samples
    return _with_ids_as_names(samples, task, labels or ())


def _read(path: Path, task: Task[Any]) -> Samples:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz") and path.is_file():
        return read_arrays(path, task.inputs)
    # These need Pillow, which is slow to import.
    from edgeq.samples import coco, files, folders, table, yolo

    if path.is_dir():
        return folders.read_folder(path, task)
    # COCO keeps its annotations beside the folders of images.
    beside = path.absolute().parent.name.lower() == "annotations"
    folder = path.absolute().parent.parent if beside else path.parent
    finder = files.Finder(folder, split=files.split_in(path.name))
    if suffix in table.SUFFIXES:
        return table.read_table(path, finder, task)
    if suffix == ".json":
        return coco.read_coco(path, finder)
    if suffix in (".yaml", ".yml"):
        return yolo.read_description(path, task.spec.points)
    if files.is_media(path):
        return files.media_samples([path], None, task)
    return read_arrays(path, task.inputs)


def _with_ids_as_names(samples: Samples, task: Task[Any], labels: Labels) -> Samples:
    """If the label file counts from 1 and the model from 0, class 1 is the file's first."""
    detector = task.labelled_with == "objects"
    from_one = labels[:1] == ("",) or (detector and without_background(labels) != labels)
    if not from_one or task.class_names(labels)[:1] != labels[1:2]:
        return samples
    used = samples.used_classes.tolist()
    ids = [class_number(samples.names[k]) if samples.names else k for k in used]
    names = [labels[k] if k and k < len(labels) else "" for k in ids]
    if not all(names) or {*samples.names} & {*labels}:  # they count from 0, or are names already
        return samples
    return replace(samples.renumbered({k: n for n, k in enumerate(used)}), names=tuple(names))
