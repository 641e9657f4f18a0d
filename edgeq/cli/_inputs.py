"""Finds the samples that `edgeq run` was given: images, recordings, arrays, and folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeq.errors import UsageError
from edgeq.inputs.encode import arrange, is_image
from edgeq.inputs.sound import names_a_sound, windows
from edgeq.model.graph import Array
from edgeq.model.spec import TensorSpec
from edgeq.samples.arrays import load_arrays, take_inputs
from edgeq.samples.files import files_under, is_media
from edgeq.tasks.task import Task

_ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class Sample:
    file: Path
    row: int | None  # its place in a file of several
    values: Sequence[Path | Array]  # one for each of the model's inputs
    seconds: float | None = None  # where it starts in a recording

    def __str__(self) -> str:
        if self.seconds is not None:
            return f"{self.file} at {self.seconds:.2f} s"
        return str(self.file) if self.row is None else f"{self.file}[{self.row}]"


def files_in(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = [
                f for f in files_under(path) if f.suffix.lower() in _ARRAY_SUFFIXES or is_media(f)
            ]
        if not found:
            raise UsageError(f"{path} holds nothing to run on. Give images, recordings or arrays.")
        files += found
    return files


def samples_in(file: Path, task: Task[Any]) -> Iterator[Sample]:
    specs = task.inputs
    if names_a_sound(file):
        for row, (seconds, window) in enumerate(windows(file, specs[0], task.spec.sample_rate)):
            yield Sample(file, row, [window], seconds)
        return
    if file.suffix.lower() not in _ARRAY_SUFFIXES:
        yield Sample(file, None, [file])
        return
    arrays = take_inputs(load_arrays(file), specs, file)
    if all(map(_is_one_sample, arrays, specs)):
        yield Sample(file, None, arrays)
        return
    counts = {len(array) if array.ndim else 0 for array in arrays}
    if len(counts) > 1 or 0 in counts:
        raise UsageError(f"{file} is neither one sample, nor one row for each of several.")
    for row, values in enumerate(zip(*arrays, strict=True)):
        yield Sample(file, row, values)


def _is_one_sample(array: Array, spec: TensorSpec) -> bool:
    if array.ndim == len(spec.shape) > 1 and len(array) > spec.shape[0]:
        return False  # a batch, even if the model would take it whole
    if array.ndim < 2 or arrange(array, spec) is not None:
        return True
    return bool(spec.image_shape) and is_image(array) and arrange(array[0], spec) is None
