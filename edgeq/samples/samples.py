"""A set of test samples, with their right answers if it has any.

Samples are raw: no normalisation or quantization has touched them, and named classes are still
names. So one set serves every release of a model, and each reads it in its own way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeq.errors import UsageError
from edgeq.inputs.framing import Framing
from edgeq.model.graph import Array
from edgeq.model.normalisation import Normalisation
from edgeq.tasks.objects import Objects
from edgeq.tasks.task import Task

Progress = Callable[[int, int], None]  # done, total
Rows = Array | Sequence[Any]  # an array, or image files, which stay on disk until they are needed

CLASS, SAMPLE = 4, 5  # columns of `Samples.objects`


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: tuple[Rows, ...]  # for each input of the model, one row a sample
    classes: Array | None = None
    objects: Array | None = None  # rows of: ymin, xmin, ymax, xmax from 0 to 1, class, sample
    expected: tuple[Array, ...] = ()  # real values, for each output of the model
    names: tuple[str, ...] = ()  # if there are any, classes index these and not the model's own
    # These three have a row for each object, as `Objects` describes.
    crowds: Array | None = None
    points: Array | None = None
    areas: Array | None = None
    masks: Rows | None = None
    mask_classes: Array | None = None  # the class of each value in the masks; -1 is ignored
    sample_rate: int | None = None  # of windows that were cut from recordings
    # How many samples, from the first, are the same to the bit on every machine. None is all.
    lossless: int | None = None
    # Neither of these is stored.
    notes: tuple[str, ...] = ()  # what the user should know of how they were read
    ordered_names: bool = False  # `names` is the list that a model was trained with

    def __len__(self) -> int:
        return len(self.inputs[0])

    @property
    def labelled_with(self) -> str | None:
        """The field that holds each sample's class or classes."""
        kinds = ("classes", "objects", "masks")
        return next((kind for kind in kinds if getattr(self, kind) is not None), None)

    @property
    def labelled(self) -> bool:
        return bool(self.labelled_with or self.expected)

    @property
    def used_classes(self) -> Array:
        column = self.objects[:, CLASS] if self.objects is not None else self.classes
        if self.mask_classes is not None:
            column = self.mask_classes[self.mask_classes >= 0]
        return np.unique([] if column is None else column).astype(np.int64)

    def noting(self, *notes: str) -> "Samples":
        return replace(self, notes=(*notes, *self.notes))

    def renumbered(self, numbers: Mapping[int, int]) -> "Samples":
        """With each class in `numbers` changed, and no names."""
        change = np.vectorize(lambda old: numbers.get(int(old), old), otypes=[np.int64])
        if self.objects is not None:
            objects = self.objects.copy()
            objects[:, CLASS] = change(objects[:, CLASS])
            return replace(self, objects=objects, names=())
        if self.mask_classes is not None:
            return replace(self, mask_classes=change(self.mask_classes), names=())
        return (
            self if self.classes is None else replace(self, classes=change(self.classes), names=())
        )

    def encoded(
        self, index: int, task: Task[Any], normalisation: Normalisation | None
    ) -> tuple[list[Array], Framing]:
        """One sample as a model takes it."""
        if len(task.inputs) != len(self.inputs):
            raise UsageError(
                f"The model takes {len(task.inputs)} input(s), and the samples have "
                f"{len(self.inputs)}. Give samples for this model with --data."
            )
        return task.encode([rows[index] for rows in self.inputs], normalisation)

    def truths(self) -> Iterator[Any]:
        """Each sample's right answer, in the form that `Task.mark` takes."""
        if self.classes is not None:
            yield from self.classes.tolist()
        elif (rows := self.objects) is not None:
            classes, scores = rows[:, CLASS].astype(np.int64), np.ones(len(rows))
            every = Objects(rows[:, :CLASS], classes, scores, self.points, self.crowds, self.areas)
            order = np.argsort(rows[:, SAMPLE], kind="stable")
            starts = np.searchsorted(rows[order, SAMPLE], np.arange(1, len(self)))
            yield from (every[some] for some in np.split(order, starts))
        elif self.masks is not None and self.mask_classes is not None:
            from edgeq.inputs.images import read_mask  # Pillow is slow to import

            for mask in self.masks:
                yield self.mask_classes[mask if isinstance(mask, np.ndarray) else read_mask(mask)]

    def spread(self, most: int | None) -> list[int]:
        """Up to `most` indices from all over the set, which may be sorted by class."""
        if most is None or most >= len(self):
            return list(range(len(self)))
        return sorted(np.random.default_rng(0).choice(len(self), most, replace=False).tolist())


def counted(indices: Sequence[int], progress: Progress | None) -> Iterator[int]:
    for done, index in enumerate(indices, 1):
        yield index
        if progress:
            progress(done, len(indices))
