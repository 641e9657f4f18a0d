"""AVX2. Its 8-bit multiply saturates, so quads are split into two pairs of 16-bit values."""

from collections.abc import Iterable

import numpy as np

from edgeq.codegen.ir import Var
from edgeq.codegen.isa.base import Product, Quads
from edgeq.codegen.isa.scaling import Scaler, Sums, WideScaler
from edgeq.codegen.isa.words import Broadcast
from edgeq.codegen.isa.x86 import X86
from edgeq.model.graph import Array


class Avx2(X86):
    cpu, features = "x86-64", "+avx2,+fma"
    lanes, registers, depthwise_accumulators = 8, 16, 8
    packs = ("x86.avx2.packssdw", "x86.avx2.packuswb")
    words, step_cost = (Broadcast(lanes, registers, "x86.avx2.pmadd.wd"),), 0.3
    shuffle = "x86.avx2.pshuf.b"
    cache_bytes, miss_costs = (32 << 10, 512 << 10), (1 / 64, 3 / 64)
    weight_limits, weight_bytes = (-255, 255), 2
    busy_accumulators, dot_cost, load_cost, scale_cost = 2, 1.2, 0.6, 4

    def tile_cost(self, pixels: int, vectors: int, quads: int) -> float | None:
        if pixels * vectors + 2 * min(pixels, vectors) + 4 > self.registers:
            return None
        return self.dot_cost * pixels * vectors + 0.7 * pixels + 0.4 * vectors

    def pack(self, weights: Array) -> Array:
        split: Array = np.stack([weights[..., 0::2], weights[..., 1::2]], axis=-3).astype(np.int16)
        return split.reshape(*weights.shape[:-2], -1).view(np.uint8)

    def load_weights(self, pointer: Var) -> Quads:
        return pointer.load("i16", 16), (pointer + 32).load("i16", 16)

    def load_quads(self, pointer: Var) -> Quads:
        return _split(pointer.load("i16", 16))

    def broadcast(self, pointer: Var, quad: int) -> Quads:
        return _split((pointer + 4 * quad).load("i32").splat(8).view("i16"))

    def dot(self, totals: list[Var], products: Iterable[Product]) -> None:
        for k, x, weights in products:
            for halves in zip(x, weights, strict=True):
                totals[k] += x[0].function.call("x86.avx2.pmadd.wd", "i32", 8, *halves)

    def scaler(self, sums: Sums) -> Scaler:
        return WideScaler(self, sums)


def _split(quads: Var) -> Quads:
    """The even bytes and the odd bytes."""
    return quads & 0xFF, quads.op("lshr", 8)
