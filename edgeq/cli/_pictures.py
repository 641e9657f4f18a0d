"""Where `edgeq run --draw` saves its pictures."""

from pathlib import Path
from typing import Any

from edgeq.cli._inputs import Sample
from edgeq.errors import UsageError
from edgeq.tasks.canvas import canvas_of
from edgeq.tasks.prediction import Prediction
from edgeq.tasks.task import Task

_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")


class Pictures:
    """None is written over an input, or over another picture of the same run."""

    def __init__(self, target: Path, inputs: list[Path]) -> None:
        self._target = target
        self._taken = {file.resolve() for file in inputs}
        self._single = target.suffix.lower() in _SUFFIXES
        if target.suffix and not self._single and not target.is_dir():
            raise UsageError(f"--draw takes a folder, or a file ending in {', '.join(_SUFFIXES)}.")
        if self._single and target.resolve() in self._taken:
            raise UsageError(f"--draw {target} would overwrite an input. Choose another name.")

    def save(self, sample: Sample, task: Task[Any], prediction: Prediction) -> str:
        if not (canvas := canvas_of(sample.values[0])):
            raise UsageError(f"--draw needs images, and {sample} is not one.")
        task.draw(canvas, prediction)
        path = self._next_path(sample)
        path.parent.mkdir(parents=True, exist_ok=True)
        canvas.picture.save(path, compress_level=1)
        return str(path)

    def _next_path(self, sample: Sample) -> Path:
        """A file's name is numbered from the second picture on."""
        stem = sample.file.stem + ("" if sample.row is None else f"-{sample.row}")
        first = path = self._target if self._single else self._target / f"{stem}-drawn.png"
        number = len(self._taken) if sample.row and self._single else 1
        while path.resolve() in self._taken:
            number += 1
            path = first.with_stem(f"{first.stem}-{number}")
        self._taken.add(path.resolve())
        return path
