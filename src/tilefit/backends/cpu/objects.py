"""Reads an object file: its sections, symbols and relocations, and each function's stack frame."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

from elftools.dwarf.callframe import FDE
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tilefit.backends.elf import reading_elf
from tilefit.errors import InternalError

_STACK_POINTER = {"EM_X86_64": 7, "EM_AARCH64": 31}  # as DWARF numbers it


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


@reading_elf()
def read_object(content: bytes) -> ObjectFile:
    elf: Any = ELFFile(io.BytesIO(content))
    headers = list(elf.iter_sections())
    sections = {
        number: section.data()
        for number, section in enumerate(headers)
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section.name != ".eh_frame"
    }
    symbols = list(next(s for s in headers if s["sh_type"] == "SHT_SYMTAB").iter_symbols())

    def resolve(symbol: Any) -> Definition | str:
        is_defined = isinstance(symbol["st_shndx"], int)
        return (
            Definition(symbol["st_shndx"], symbol["st_value"]) if is_defined else str(symbol.name)
        )

    functions = {
        symbol.name: Definition(symbol["st_shndx"], symbol["st_value"])
        for symbol in sorted(symbols, key=lambda symbol: int(symbol["st_value"]))
        if symbol["st_info"]["type"] == "STT_FUNC"
    }
    relocations = [
        Relocation(
            Definition(section["sh_info"], entry["r_offset"]),
            entry["r_info_type"],
            resolve(symbols[entry["r_info_sym"]]),
            entry["r_addend"],
        )
        for section in headers
        if section["sh_type"] == "SHT_RELA" and section["sh_info"] in sections
        for entry in section.iter_relocations()
    ]
    frames = dict(zip(functions, _frame_sizes(elf), strict=True))
    return ObjectFile(content, sections, functions, relocations, frames)


def _frame_sizes(elf: Any) -> list[int]:
    """For each function, in order: how far the stack pointer gets from the caller's."""
    sizes = []
    for entry in elf.get_dwarf_info(relocate_dwarf_sections=False).EH_CFI_entries():
        if isinstance(entry, FDE):
            rules = [row["cfa"] for row in entry.get_decoded().table]
            if any(rule.reg != _STACK_POINTER[elf["e_machine"]] for rule in rules):
                raise InternalError("a function has a frame pointer, which hides its frame's size")
            sizes.append(max((rule.offset or 0 for rule in rules), default=0))
    return sizes
