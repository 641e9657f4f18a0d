"""LLVM IR to a block of machine code that runs at any page-aligned address.

Kernels call nothing, so linking is only laying out the object file's sections and pointing the
code at its own constants.
"""

import struct
from typing import NamedTuple

import llvmlite.binding as llvm

from edgeq.codegen.isa.base import Isa

_ALLOCATED, _SYMBOL_TABLE, _RELOCATIONS = 2, 2, 4
_X86_RELATIVE = (2, 4)  # PC32, PLT32
_ARM_PAGE = 275  # ADR_PREL_PG_HI21
# ADD_ABS_LO12_NC and LDST*_ABS_LO12_NC, with how many low bits each instruction implies.
_ARM_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def target_machine(isa: Isa) -> llvm.TargetMachine:
    # Sinking a tile's additions past a branch would keep all of its products alive.
    llvm.set_option("", "-disable-machine-sink")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(
        isa.cpu, isa.features, opt=2, reloc="pic", codemodel="small"
    )


def machine_code(isa: Isa, text: str) -> tuple[bytes, dict[str, int]]:
    """The code, and each function's offset in it."""
    module = llvm.parse_assembly(text)
    module.triple = isa.triple
    module.verify()
    return _link(target_machine(isa).emit_object(module))


def _link(elf: bytes) -> tuple[bytes, dict[str, int]]:
    table, count = struct.unpack_from("<Q12xH", elf, 0x28)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * k)) for k in range(count)
    ]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % 64)
            starts[index] = len(image)
            image += content(section)
    listing = next(section for section in sections if section.type == _SYMBOL_TABLE)
    symbols = list(struct.iter_unpack("<I2xHQ8x", content(listing)))
    for section in (section for section in sections if section.type == _RELOCATIONS):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
            _, home, value = symbols[symbol]
            _relocate(image, kind, starts[section.info] + offset, starts[home] + value + addend)
    names = content(sections[listing.link])
    return bytes(image), {
        names[name : names.index(0, name)].decode(): starts[home] + value
        for name, home, value in symbols
        if home in starts
    }


def _relocate(image: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _X86_RELATIVE:
        word = target - place
    elif kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        word |= (target & 0xFFF) >> _ARM_WITHIN_PAGE[kind] << 10
    struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
