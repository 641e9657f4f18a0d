"""AVX-512 for a CPU that has only AVX2, so that its kernels are tested on any x86 machine.

LLVM splits wide vectors by itself. What it cannot do is the instructions that a kernel asks for by
name, so each is written out here as Intel's manual defines it.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from edgeq.codegen.ir import Function, Var
from edgeq.codegen.isa import ISAS
from edgeq.runtime.native import compiler

NARROWED = {f"{name}-narrowed": ISAS[name] for name in ("avx512", "avx512-vbmi")}


def _dot(total, a, b):
    count = a.lanes // 16
    products = a.convert("zext" if count == 4 else "sext", "i32") * b.convert("sext", "i32")
    return sum((products.shuffle(range(k, a.lanes, count)) for k in range(count)), total)


def _pack(element, low, high):
    def pack(a, b):
        order = np.arange(2 * a.lanes).reshape(2, 4, -1).swapaxes(0, 1).ravel()
        return a.shuffle(order, b).call("smax", low).call("smin", high).convert("trunc", element)

    return pack


def _lanes(table, indices):
    f, result = table.function, indices
    for lane in range(indices.lanes):
        index = f.emit(f"extractelement {indices}, i32 {lane}", "i8").convert("zext", "i32")
        entry = f.emit(f"extractelement {table}, {index}", "i8")
        result = f.emit(f"insertelement {result}, {entry}, i32 {lane}", "i8", indices.lanes)
    return result


def _shuffle_bytes(table, indices):
    blocks = table.function.vector(np.arange(64) // 16 * 16, "i8")
    found = _lanes(table, (indices & 15) + blocks)
    return indices.compare("sge", 0).select(found, 0)


def _fma_downward(a, b, c, _):
    nearest = a.call("fma", b, c)
    wide = [x.convert("fpext", "double") for x in (a, b, c, nearest)]
    too_high = (wide[0] * wide[1] - wide[3] + wide[2]).compare("olt", 0)
    bits = nearest.view("i32")
    return too_high.select((bits - (bits >> 31 | 1)).view("float"), nearest)


_B, _H, _W, _F = ("i8", 64), ("i16", 32), ("i32", 16), ("float", 16)
_INSTRUCTIONS = {  # the result's type, the operands' types, and the meaning
    "vpdpbusd.512": (_W, [_W, _B, _B], _dot),
    "vpdpwssd.512": (_W, [_W, _H, _H], _dot),
    "pmaddw.d.512": (_W, [_H, _H], lambda a, b: _dot(0, a, b)),
    "packssdw.512": (_H, [_W, _W], _pack("i16", -(2**15), 2**15 - 1)),
    "packuswb.512": (_B, [_H, _H], _pack("i8", 0, 255)),
    "pshuf.b.512": (_B, [_B, _B], _shuffle_bytes),
    "vpermi2var.qi.512": (_B, [_B, _B, _B], lambda a, x, b: _lanes(a.join(b), x & 127)),
    "vfmadd.ps.512": (_F, [_F, _F, _F, ("i32", 0)], _fma_downward),
    "mask.cvtps2dq.512": (
        _W,
        [_F, _W, ("i16", 0), ("i32", 0)],
        lambda x, *_: x.call("floor").convert("fptosi", "i32"),
    ),
}


def _definition(name):
    result, operands, meaning = _INSTRUCTIONS[name]
    f = Function(result=Var(None, *result, "").type)
    f.parameters = [Var(f, *kind, f"%a{k}") for k, kind in enumerate(operands)]
    f.finish(meaning(*f.parameters))
    return f.text(f"narrowed.{name}")


@contextmanager
def narrowing(isa):
    """Within this, the compiler knows `isa` if it is one of NARROWED."""
    real = compiler.machine_code

    def machine_code(wide, text):
        real(wide, text)  # it has to compile for the real thing too
        used = [_definition(name) for name in _INSTRUCTIONS if f"avx512.{name}" in text]
        return real(ISAS["avx2"], "\n".join([text.replace("llvm.x86.avx512", "narrowed"), *used]))

    if isa not in NARROWED:
        yield
        return
    with mock.patch.dict(ISAS, NARROWED), mock.patch.object(compiler, "machine_code", machine_code):
        yield
