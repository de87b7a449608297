"""Reads an object file: its sections, symbols and relocations, and each function's stack frame.

A general reader of ELF would take a twentieth of a compilation. This one knows what LLVM writes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

from tilefit.errors import InternalError

_HEADER = struct.Struct("<18xH20xQ12xHH")  # machine, and the sections' place, count and names
_SECTION = struct.Struct("<IIQ8xQQII16x")
_SYMBOL = struct.Struct("<IBxHQ8x")  # name, binding and type, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_SYMTAB, _RELA, _NOBITS, _ALLOC, _FUNC = 2, 4, 8, 2, 2
_STACK_POINTER = {62: 7, 183: 31}  # on x86-64 and AArch64, as DWARF numbers it

# DWARF's call frame instructions. The others have so many bytes, or numbers in LEB128.
_OFFSET, _DEF_CFA, _DEF_CFA_REGISTER, _DEF_CFA_OFFSET = 2, 0x0C, 0x0D, 0x0E
_BYTES = {0x00: 0, 0x02: 1, 0x03: 2, 0x04: 4, 0x0A: 0, 0x0B: 0}
_NUMBERS = {0x05: 2, 0x06: 1, 0x07: 1, 0x08: 1, 0x09: 2, 0x11: 2, 0x2E: 1}


@dataclass(frozen=True)
class Definition:
    section: int
    offset: int


@dataclass(frozen=True)
class Relocation:
    place: Definition
    kind: int
    target: Definition | str  # a name, if another object defines it
    addend: int


@dataclass(frozen=True)
class ObjectFile:
    content: bytes
    sections: dict[int, bytes]
    functions: dict[str, Definition]
    relocations: list[Relocation]
    frames: dict[str, int]


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    start: int
    size: int
    link: int
    info: int


def read_object(content: bytes) -> ObjectFile:
    machine, first, count, names = _HEADER.unpack_from(content)
    table = content[first : first + count * _SECTION.size]
    headers = list(starmap(_Section, _SECTION.iter_unpack(table)))

    def data(section: _Section) -> bytes:
        if section.type == _NOBITS:
            return bytes(section.size)
        return content[section.start : section.start + section.size]

    def text(strings: int, offset: int) -> str:
        start = headers[strings].start + offset
        return content[start : content.index(0, start)].decode()

    unwinding = next(x for x in headers if text(names, x.name) == ".eh_frame")
    sections = {n: data(x) for n, x in enumerate(headers) if x.flags & _ALLOC and x != unwinding}
    listing = next(x for x in headers if x.type == _SYMTAB)
    symbols = list(_SYMBOL.iter_unpack(data(listing)))
    targets = [
        Definition(section, offset) if section else text(listing.link, name)
        for name, _, section, offset in symbols
    ]
    functions = {
        text(listing.link, name): Definition(section, offset)
        for name, info, section, offset in sorted(symbols, key=lambda symbol: symbol[3])
        if info & 15 == _FUNC
    }
    relocations = [
        Relocation(Definition(section.info, offset), kind, targets[symbol], addend)
        for section in headers
        if section.type == _RELA and section.info in sections
        for offset, kind, symbol, addend in _RELOCATION.iter_unpack(data(section))
    ]
    sizes = _frame_sizes(data(unwinding), _STACK_POINTER[machine])
    frames = dict(zip(functions, sizes, strict=True))
    return ObjectFile(content, sections, functions, relocations, frames)


def _frame_sizes(table: bytes, stack_pointer: int) -> Iterator[int]:
    """For each function, in order: how far the stack pointer gets from the caller's."""
    at = initial = 0
    while at < len(table) and (length := int.from_bytes(table[at : at + 4], "little")):
        entry, at = table[at + 4 : at + 4 + length], at + 4 + length
        is_common = not any(entry[:4])
        # A common entry has its version, "zR" and three numbers. A function's has its range.
        rest = iter(entry[8:] if is_common else entry[12:])
        for _ in range(3 * is_common):
            _number(rest)
        _skip(rest, _number(rest))
        deepest = max(_offsets(rest, stack_pointer), default=0)
        if is_common:
            initial = deepest
        else:
            yield max(initial, deepest)


def _offsets(instructions: Iterator[int], stack_pointer: int) -> Iterator[int]:
    for code in instructions:
        if code >> 6:  # the low bits are an operand
            if code >> 6 == _OFFSET:
                _number(instructions)
        elif code in _BYTES:
            _skip(instructions, _BYTES[code])
        elif code in _NUMBERS:
            for _ in range(_NUMBERS[code]):
                _number(instructions)
        elif code not in (_DEF_CFA, _DEF_CFA_REGISTER, _DEF_CFA_OFFSET):
            raise InternalError(f"an unwind table has the instruction {code:#x}")
        elif code != _DEF_CFA_OFFSET and _number(instructions) != stack_pointer:
            raise InternalError("a function has a frame pointer, which hides its frame's size")
        elif code != _DEF_CFA_REGISTER:
            yield _number(instructions)


def _skip(data: Iterator[int], count: int) -> None:
    for _ in range(count):
        next(data)


def _number(data: Iterator[int]) -> int:
    """In LEB128."""
    value = shift = 0
    while (byte := next(data)) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift
