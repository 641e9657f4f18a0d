"""Products of two computed matrices.

The right-hand matrix is packed at run time, a block of columns at once, as a convolution's weights
are when it is compiled. Bytes are multiplied as they are held. Zero points come off afterwards:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a) + depth * za * zb
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from edgeq.codegen.ir import Index, Var
from edgeq.codegen.isa.base import Isa
from edgeq.codegen.isa.scaling import Sums
from edgeq.lowering.primitives import MatMul
from edgeq.lowering.program import Step
from edgeq.lowering.windows import Window
from edgeq.runtime.native.kernels.conv import Geometry, best_tile
from edgeq.runtime.native.kernels.finish import Finish
from edgeq.runtime.native.kernels.kernel import Kernel, KernelCode, round_up


def matmul(isa: Isa, step: Step, primitive: MatMul) -> Kernel:
    return _Product(isa, step, primitive).kernel()


class _Product:
    """A call takes some of the rows and some of the blocks of columns, in every matrix."""

    def __init__(self, isa: Isa, step: Step, primitive: MatMul) -> None:
        self.isa, self.f, (a, b) = isa, KernelCode(2), step.inputs
        (self.batch, self.rows, self.depth), self.columns = a.shape, b.shape[2]
        self.shape = Geometry(Window((1, 1), (self.rows, 1)), 1, self.depth, self.columns, 1)
        self.cost, self.tile = best_tile(isa, self.shape)
        self.starts = self.shape.block_starts(self.tile.vectors * isa.lanes)

        # `dot` wants b signed, whichever way bytes are held.
        self.a_zero = primitive.zero_points[0] + isa.offset(a.dtype)
        self.b_zero = primitive.zero_points[1] - np.iinfo(b.dtype).min - 128
        self.to_signed = 0 if isa.byte == np.int8 else -128
        reach = self.depth * 255 * 255
        sums = Sums.of(isa, primitive.requantize, primitive.bias, -reach, reach)
        self.finish = Finish(isa, self.f, primitive.requantize, sums)

        # The scratch holds a term for each row, then a start for each column, then the block.
        self.starts_at = round_up(4 * self.rows, 64)
        self.block_at = self.starts_at + self.tile.vectors * isa.width

    def kernel(self) -> Kernel:
        f, isa, tile = self.f, self.isa, self.tile
        width = tile.vectors * isa.lanes
        channels = np.minimum(np.add.outer(self.starts, np.arange(width)), self.columns - 1)
        fields = np.ascontiguousarray(np.moveaxis(self.finish.fields[:, channels], 0, 1))
        kept = f.keep(fields)
        for matrix in f.range(0, self.batch):
            a = f.inputs[0] + matrix * (self.rows * self.depth)
            b = f.inputs[1] + matrix * (self.depth * self.columns)
            target = f.output + matrix * (self.rows * self.columns)
            self._row_terms(a)
            for block in f.blocks(len(self.starts)):
                first = f.index(block * width).call("smin", self.starts[-1])
                constants = kept + block * fields[0].nbytes
                self._pack(b + first, constants)
                for row in f.tiles(f.begin, f.end, tile.rows):
                    self._tile(a, row, constants, target + row * self.columns + first)
        packing = len(self.starts) * self.depth * tile.vectors
        scratch = self.block_at + self.shape.quads * tile.vectors * isa.vector_bytes
        cost = self.batch * (self.cost + packing)
        return Kernel("matmul", f, self.rows, cost, tile.rows, len(self.starts), scratch)

    def _row_terms(self, a: Var) -> None:
        f, lanes = self.f, self.isa.lanes
        for row in f.range(f.begin, f.end):
            total = [f.constant(0, "i32", lanes)]
            for start, count in f.chunks(self.depth, lanes, total):
                values = self.isa.widen((a + row * self.depth + start).load("i8", lanes))
                if count < lanes:
                    values &= f.vector([-(lane < count) for lane in range(lanes)], "i32")
                total[0] += values
            term = total[0].reduce("add") * -self.b_zero + self.depth * self.a_zero * self.b_zero
            (f.scratch + row * 4).store(term)

    def _pack(self, b: Var, constants: Var) -> None:
        f, isa, vectors = self.f, self.isa, self.tile.vectors
        # Where `Isa.pack` puts each byte of four rows that lie end to end.
        places = np.arange(isa.width).reshape(4, isa.lanes).T
        order = isa.pack(places).view(f"i{isa.weight_bytes}").tolist()
        for vector in f.range(0, vectors):
            source = b + f.index(vector * isa.lanes).call("smin", self.columns - 1)
            total = [f.constant(0, "i32", isa.lanes)]
            for start, count in f.chunks(self.depth, 4, total):
                rows = [
                    (source + (start + k) * self.columns).load("i8", isa.lanes) ^ self.to_signed
                    for k in range(count)
                ]
                total[0] += sum(row.convert("sext", "i32") for row in rows)
                rows += [rows[0].like(0)] * (4 - count)
                quads = rows[0].join(rows[1]).shuffle(order, rows[2].join(rows[3]))
                place = start * (vectors * isa.vector_bytes // 4) + vector * isa.vector_bytes
                packed = quads.convert("sext", f"i{8 * isa.weight_bytes}")
                (f.scratch + self.block_at + place).store(packed)
            bias = (constants + vector * isa.width).load("i32", isa.lanes)
            (f.scratch + self.starts_at + vector * isa.width).store(bias - total[0] * self.a_zero)

    def _tile(self, a: Var, row: Index, constants: Var, target: Var) -> None:
        f, isa, tile = self.f, self.isa, self.tile
        places = list(product(range(tile.rows), range(tile.vectors)))

        def vectors(pointer: Var) -> Iterator[Var]:
            return ((pointer + v * isa.width).load("i32", isa.lanes) for v in range(tile.vectors))

        starts = list(vectors(f.scratch + self.starts_at))
        terms = [(f.scratch + (row + r) * 4).load("i32").splat(isa.lanes) for r in range(tile.rows)]
        totals = [terms[r] + starts[v] for r, v in places]
        for first, count in f.chunks(self.shape.quads, isa.quads_per_load, totals):
            sources = [a + (row + r) * self.depth + first * 4 for r in range(tile.rows)]
            for quad in range(count):
                block = (
                    f.scratch + self.block_at + (first + quad) * (len(starts) * isa.vector_bytes)
                )
                x = [isa.broadcast(source, quad) for source in sources]
                w = [isa.load_weights(block + v * isa.vector_bytes) for v in range(tile.vectors)]
                isa.dot_any(totals, ((k, x[r], w[v]) for k, (r, v) in enumerate(places)))
        size = tile.vectors * isa.width
        fields = [list(vectors(constants + k * size)) for k in range(1, len(self.finish.fields))]
        scaled = [
            self.finish.scale(total, [field[v] for field in fields])
            for total, (_, v) in zip(totals, places, strict=True)
        ]
        self.finish.store(target, self.shape.spans(tile, isa.lanes), scaled)
