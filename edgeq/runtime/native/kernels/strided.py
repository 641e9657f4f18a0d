"""Moves that nested loops describe: slices, transposes, joins, and the padding of images."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from edgeq.codegen.ir import Index, Var
from edgeq.codegen.isa.base import Isa, zipped
from edgeq.lowering.program import Step
from edgeq.runtime.native.kernels.kernel import OVERREAD, Kernel, KernelCode, ceil_div

_SQUARE = 16


class Axis(NamedTuple):
    size: int
    read: int  # the strides of the input and the output, in bytes
    written: int


@dataclass(frozen=True)
class Box:
    read: int
    written: int
    axes: tuple[Axis, ...]  # outermost first; the last is contiguous in the output

    @classmethod
    def of_view(cls, start: int, axes: Iterable[tuple[int, int]]) -> "Box":
        """From sizes and input strides, innermost first, for an output that is all this box."""
        merged, written = list[Axis](), 1
        for size, read in axes:
            if merged and read == merged[0].size * merged[0].read:
                merged[0] = merged[0]._replace(size=merged[0].size * size)
            elif size > 1:
                merged.insert(0, Axis(size, read, written))
            written *= size
        return cls(start, 0, tuple(merged) or (Axis(1, 1, 1),))

    @property
    def across(self) -> int | None:
        """An outer axis along which the input is contiguous."""
        return next((k for k, axis in enumerate(self.axes[:-1]) if axis.read == 1), None)

    @property
    def tile(self) -> list[int]:
        """How much of each axis is moved at once."""
        *outer, inner = self.axes
        if inner.read == 1:
            return [1] * len(outer) + [inner.size]
        squared = (self.across, len(outer))
        return [min(axis.size, _SQUARE) if k in squared else 1 for k, axis in enumerate(self.axes)]


@dataclass(frozen=True)
class Boxes:
    """One from each input."""

    boxes: tuple[Box, ...]


def boxes(isa: Isa, step: Step, primitive: Boxes) -> Kernel:
    """A row is a share of each box's outermost axis."""
    f = KernelCode(len(step.inputs))
    rows = max(ceil_div(box.axes[0].size, box.tile[0]) for box in primitive.boxes)
    for source, box in zip(f.inputs, primitive.boxes, strict=True):
        size, tile = box.axes[0].size, box.tile[0]
        first, end = ((row * ceil_div(size, tile)).op("udiv", rows) for row in (f.begin, f.end))
        for _ in f.when(first.compare("slt", end)):
            for number in f.range(first, end):
                k = f.index(number * tile).call("smin", size - tile)
                read = source + box.read + k * box.axes[0].read
                _copy_box(isa, box, 1, read, f.output + box.written + k * box.axes[0].written)
    inner = box.axes[-1]
    name, cost = ("copy", 2 / inner.size + 1 / isa.width) if inner.read == 1 else ("transpose", 0.2)
    return Kernel(name, f, rows, cost * step.output.nbytes)


def _copy_box(isa: Isa, box: Box, depth: int, read: Var, written: Var) -> None:
    """Copies runs if both sides are contiguous along one axis, and transposes squares if not."""
    inner, across = box.axes[-1], box.across
    if depth < len(box.axes):
        axis = box.axes[depth]
        for k in read.function.tiles(0, axis.size, box.tile[depth]):
            _copy_box(isa, box, depth + 1, read + k * axis.read, written + k * axis.written)
    elif inner.read == 1:
        copy_run(isa, read, written, inner.size)
    else:
        rows = [(read + k * inner.read).load("i8", _SQUARE) for k in range(box.tile[-1])]
        count, pitch = (1, 0) if across is None else (box.tile[across], box.axes[across].written)
        for k, column in enumerate(_transposed(rows)[:count]):
            (written + k * pitch).store(column.part(0, len(rows)))


def _transposed(rows: list[Var]) -> list[Var]:
    """Zipping each row with the one half a square below, four times over, swaps the two axes."""
    rows, half = (rows * _SQUARE)[:_SQUARE], _SQUARE // 2
    for _ in range(4):
        rows = [row for k in range(half) for row in zipped(rows[k], rows[k + half])]
    return rows


def copy_run(isa: Isa, source: Var, target: Var, length: int, fill: int | None = None) -> None:
    """Exactly that many bytes, from the source or else of `fill`."""
    f, piece = target.function, min(1 << length.bit_length() - 1, isa.width)

    def read(at: Index) -> Var:
        return (source + at).load("i8", piece) if fill is None else f.constant(fill, "i8", piece)

    for start, count in f.chunks(length // piece, 4, []):
        places = [start * piece + k * piece for k in range(count)]
        for at, vector in zip(places, [*map(read, places)], strict=True):
            (target + at).store(vector)
    if length % piece:
        (target + (length - piece)).store(read(length - piece))


@dataclass(frozen=True)
class Border:
    """Pads the height and width of 8-bit images."""

    top: int
    left: int
    fill: int


def border(isa: Isa, step: Step, primitive: Border) -> Kernel:
    f, top, fill = KernelCode(), primitive.top, primitive.fill + isa.offset(step.output.dtype)
    (batch, height, width, channels), rows = step.inputs[0].shape, step.output.shape[1]
    pitch, left, inside = prod(step.output.shape[2:]), primitive.left * channels, width * channels
    for image in f.range(0, batch):
        for row in map(f.index, f.range(f.begin, f.end)):
            source = f.inputs[0] + (image * height + row - top) * inside
            target = f.output + (image * rows + row) * pitch
            within = (row - top).compare("ult", height)
            for _ in f.when(within ^ 1):
                copy_run(isa, source, target, pitch, fill)
            for _ in f.when(within):
                copy_run(isa, source, target + left, inside)
                for start, length in ((0, left), (left + inside, pitch - left - inside)):
                    if length:
                        copy_run(isa, source, target + start, length, fill)

    def reads(begin: int, end: int) -> tuple[int, int]:
        first, last = (min(max(row - top, 0), height) for row in (begin, end))
        return first * inside, last * inside

    cost = step.output.size / isa.width + 4 * rows
    return Kernel("pad", f, rows, cost, reads=reads if batch == 1 else None)


def slide() -> KernelCode:
    """Copies bytes toward the start of their own buffer, up to `OVERREAD` more than it is asked."""
    f = KernelCode()
    for start in f.range(f.begin, f.end, OVERREAD):
        (f.output + start).store((f.inputs[0] + start).load("i8", OVERREAD))
    return f
