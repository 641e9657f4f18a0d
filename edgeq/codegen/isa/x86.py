"""What AVX2 and AVX-512 share. Activations are unsigned here, as their multiplies require."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgeq.codegen.ir import Function, Var
from edgeq.codegen.isa.base import ByteTable, Isa
from edgeq.model.graph import Array


class X86(Isa):
    triple = "x86_64-unknown-linux-gnu"
    futex_call, yield_call = 202, 24
    byte = np.dtype(np.uint8)
    packs: tuple[str, str]  # the intrinsics that narrow to int16 and to uint8
    shuffle: str  # pshufb's

    def words_of(self, planes: Sequence[Var], unit: int = 1) -> list[Var]:
        # Unpacking stays within 128-bit blocks, so deal the quads out to the blocks first.
        order = np.arange(self.lanes).reshape(4, -1).T.ravel()
        a, b, c, d = (row.view("i32").shuffle(order).view("i8") for row in planes)
        return [
            quads.view("i8")
            for upper, lower in zip(_unpack(a, b, 16), _unpack(c, d, 16), strict=True)
            for quads in _unpack(upper.view("i16"), lower.view("i16"), 8)
        ]

    def narrow(self, vectors: Sequence[Var]) -> Var:
        f, (to_int16, to_uint8) = vectors[0].function, self.packs
        halves = (f.call(to_int16, "i16", 2 * self.lanes, *vectors[k : k + 2]) for k in (0, 2))
        packed = f.call(to_uint8, "i8", self.width, *halves)
        return packed.view("i32").shuffle(np.arange(self.lanes).reshape(-1, 4).T.ravel()).view("i8")

    def table(self, entries: Array) -> ByteTable:
        """pshufb looks in 16 bytes, and gives 0 for a negative index. As an index is lowered by 16
        at a time up to eight parts answer, so each is stored as its difference from those before.
        """
        start, rising = self.varying(entries, 16)
        parts = rising.reshape(-1, 16).copy()
        for k in range(1, len(parts)):
            parts[k] ^= np.bitwise_xor.reduce(parts[max(k - 7, 0) : k])

        def find(data: Var, x: Var) -> Var:
            index = first = x.call("usub.sat", start) if start else x
            found = x.like(0)
            for k in range(len(parts)):
                part = (data + 16 * k).load("i8", 16).shuffle(np.arange(self.width) % 16)
                found = part.call(self.shuffle, index) ^ found
                index = (
                    index - 16 if k < 7 else first ^ 128 if k == 7 else index.call("ssub.sat", 16)
                )
            return found

        return ByteTable(parts.tobytes(), len(parts), lambda data: partial(find, data))

    def pause(self, f: Function) -> None:
        f.call("x86.sse2.pause", "void", 0)


def _unpack(a: Var, b: Var, block: int) -> list[Var]:
    """Zips the lower halves, and the upper halves, of each block of lanes."""
    lanes = np.arange(a.lanes).reshape(-1, 2, block // 2)
    return [
        a.shuffle(np.stack([half, half + a.lanes], -1).ravel(), b) for half in lanes.swapaxes(0, 1)
    ]
