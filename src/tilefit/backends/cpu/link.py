"""Links objects into one image that runs at any page-aligned address, so loading needs no LLVM."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tilefit.backends.cpu.objects import Definition, ObjectFile
from tilefit.errors import InternalError

_SECTION_ALIGNMENT = 64
_WORD = struct.Struct("<I")

_X86_RELATIVE = (2, 4)  # R_X86_64_PC32, R_X86_64_PLT32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ARM_BRANCH = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_ARM_PAGE_OFFSET_SHIFT = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD, LDST8 to LDST128


def _patched(word: int, kind: int, target: int, place: int) -> int:
    if kind in _X86_RELATIVE:
        return (target - place) & 0xFFFFFFFF
    if kind in _ARM_BRANCH:
        return word | (target - place) >> 2 & 0x3FFFFFF
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _ARM_PAGE_OFFSET_SHIFT:
        return word | (target & 0xFFF) >> _ARM_PAGE_OFFSET_SHIFT[kind] << 10
    raise InternalError(f"the code needs relocation type {kind}")


def link(objects: Sequence[ObjectFile]) -> tuple[bytes, dict[str, int]]:
    """The image, and where each function starts in it."""
    image, starts = bytearray(), dict[tuple[int, int], int]()
    for number, file in enumerate(objects):
        for section, content in file.sections.items():
            image += bytes(-len(image) % _SECTION_ALIGNMENT)
            starts[number, section] = len(image)
            image += content

    def address(number: int, definition: Definition | str) -> int:
        if isinstance(definition, Definition):
            return starts[number, definition.section] + definition.offset
        if definition not in functions:
            raise InternalError(f"the code calls {definition}, which nothing defines")
        return functions[definition]

    functions: dict[str, int] = {
        name: address(number, definition)
        for number, file in enumerate(objects)
        for name, definition in file.functions.items()
    }
    for number, file in enumerate(objects):
        for relocation in file.relocations:
            place = address(number, relocation.place)
            target = address(number, relocation.target) + relocation.addend
            (word,) = _WORD.unpack_from(image, place)
            _WORD.pack_into(image, place, _patched(word, relocation.kind, target, place))
    return bytes(image), functions
