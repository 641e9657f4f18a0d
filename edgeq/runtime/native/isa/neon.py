"""Plain NEON (Cortex-A53 and A72: Zero 2, Pi 3, Pi 4, Coral Dev Board).

`dot` is smull, smlal2 and sadalp. So a vector of quads has every lane's first two bytes in its
lower half and the last two in its upper half. Two products share 16 bits, which rules out -128
as a weight.
"""

from collections.abc import Sequence

import numpy as np

from edgeq.model.graph import Array
from edgeq.runtime.native.ir import Var
from edgeq.runtime.native.isa.arm import Arm
from edgeq.runtime.native.isa.base import Quads


class Neon(Arm):
    cpu, features = "cortex-a53", "+neon,-crypto"  # in order, so it needs the scheduling most
    weight_limits = (-127, 127)
    interleave_unit = 4
    dot_cost, depthwise_accumulators = 1.5, 12

    def tile_cost(self, pixels: int, vectors: int) -> float | None:
        if pixels * vectors + 3 * pixels + 6 > self.registers:
            return None
        return self.dot_cost * pixels * vectors + 1.125 * pixels + vectors / 4

    def pack(self, weights: Array) -> Array:
        return super().pack(np.concatenate([weights[..., :2], weights[..., 2:]], axis=-2))

    def load_weights(self, pointer: Var) -> Quads:
        return _halves(pointer.load("i8", 16))

    def load_quads(self, pointer: Var) -> Quads:
        return _halves(pointer.load("i8", 16))

    def broadcast(self, pointer: Var, quad: int) -> Quads:
        pairs = (pointer + quad // 4 * 16).load("i16", 8)
        first, second = (pairs.shuffle([quad % 4 * 2 + k] * 8).view("i8") for k in (0, 1))
        second = second.opaque()  # or LLVM makes it half as wide, and smlal2 cannot read it
        return first.part(0, 8), second.part(8, 8)

    def dot(self, accumulators: Sequence[Var], pairs: Sequence[tuple[Quads, Quads]]) -> list[Var]:
        f = accumulators[0].function
        products = [f.call("aarch64.neon.smull", "i16", 8, x[0], w[0]) for x, w in pairs]
        products = [
            first + f.call("aarch64.neon.smull", "i16", 8, x[1], w[1])
            for first, (x, w) in zip(products, pairs, strict=True)
        ]
        return [
            total + f.call("aarch64.neon.saddlp", "i32", 4, product)
            for total, product in zip(accumulators, products, strict=True)
        ]

    def dot_any(
        self, accumulators: Sequence[Var], pairs: Sequence[tuple[Quads, Quads]]
    ) -> list[Var]:
        f, totals = accumulators[0].function, list(accumulators)
        for k, (x, weights) in enumerate(pairs):
            for halves in zip(x, weights, strict=True):
                product = f.call("aarch64.neon.smull", "i16", 8, *halves)
                totals[k] += f.call("aarch64.neon.saddlp", "i32", 4, product)
        return totals


def _halves(quads: Var) -> Quads:
    return quads.part(0, 8), quads.part(8, 8)
