"""Links one kernel's object file into an HSACO, which is a small ELF shared object.

The layout is that of `ld.lld -shared --hash-style=sysv -z norelro`.
"""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_D_TAG, ENUM_P_TYPE_BASE, ENUM_SH_TYPE_BASE

from tilefit.backends.amdgpu.elf import reading_elf
from tilefit.errors import InternalError

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC = struct.Struct("<QQ")
_SHARED_OBJECT, _AMDGPU, _PAGE, _SEGMENT_COUNT = 3, 224, 4096, 7
_EXPORTED, _PROTECTED = {"STT_OBJECT": 0x11, "STT_FUNC": 0x12}, 3
_DATA, _WRITABLE, _CODE = 2, 3, 6  # a section's flags
_READ, _READ_RUN, _READ_WRITE = 4, 5, 6  # a segment's
_RELATIVE = {5: (0, 8), 10: (0, 4), 11: (4, 8)}  # REL64, REL32_LO, REL32_HI: the distance's bytes


@dataclass
class _Section:
    kind: str
    flags: int
    alignment: int
    content: bytearray
    link: str = ""
    entry_size: int = 0
    offset: int = 0
    address: int = 0


@reading_elf()
def link(content: bytes) -> bytes:
    elf: Any = ELFFile(io.BytesIO(content))
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
    exported = [symbol for symbol in symbols if symbol["st_info"]["bind"] == "STB_GLOBAL"]
    sections = _sections(elf, [symbol.name for symbol in exported])
    _lay_out(sections)

    def home(symbol: Any) -> str:
        name = isinstance(symbol["st_shndx"], int) and elf.get_section(symbol["st_shndx"]).name
        if name not in sections:
            raise InternalError(f"the code needs {symbol.name}, which nothing defines")
        return str(name)

    def address(symbol: Any) -> int:
        return sections[home(symbol)].address + int(symbol["st_value"])

    for table in elf.iter_sections("SHT_RELA"):
        section = sections[elf.get_section(table["sh_info"]).name]
        for entry in table.iter_relocations():
            target = address(symbols[entry["r_info_sym"]]) + entry["r_addend"]
            if entry["r_info_type"] not in _RELATIVE:
                raise InternalError(f"the code needs relocation type {entry['r_info_type']}")
            (first, end), place = _RELATIVE[entry["r_info_type"]], entry["r_offset"]
            distance = struct.pack("<q", target - section.address - place)
            section.content[place : place + end - first] = distance[first:end]

    for number, symbol in enumerate(exported, 1):
        name, kind = _find(sections[".dynstr"], symbol.name), _EXPORTED[symbol["st_info"]["type"]]
        place = _number(sections, home(symbol)), address(symbol), symbol["st_size"]
        for table in (sections[".dynsym"], sections[".symtab"]):
            _SYMBOL.pack_into(table.content, number * _SYMBOL.size, name, kind, _PROTECTED, *place)
    sections[".dynamic"].content[:] = _dynamic(sections)
    return _file(sections, content[:16], elf["e_flags"])


def _strings(names: list[str]) -> bytearray:
    return bytearray("\0".join(["", *names, ""]).encode())


def _find(strings: _Section, name: str) -> int:
    return strings.content.index(f"\0{name}\0".encode()) + 1


def _number(sections: dict[str, _Section], name: str) -> int:
    return ["", *sections].index(name)


def _sections(elf: Any, names: list[str]) -> dict[str, _Section]:
    """In file order and at their final sizes. What holds addresses is filled in later."""

    def copied(name: str) -> _Section:
        old = elf.get_section_by_name(name)
        return _Section(old["sh_type"], old["sh_flags"], old["sh_addralign"], bytearray(old.data()))

    def symbols(kind: str, flags: int, strings: str) -> _Section:
        return _Section(kind, flags, 8, bytearray(count * _SYMBOL.size), strings, _SYMBOL.size)

    count = len(names) + 1
    # Every bucket leads to one chain of all the symbols, so no name needs hashing.
    words = [count, count, *[count - 1] * count, 0, *range(count - 1)]
    hashes = bytearray(struct.pack(f"<{len(words)}I", *words))
    dynamic = bytearray(6 * _DYNAMIC.size)
    sections = {
        ".note": copied(".note"),
        ".dynsym": symbols("SHT_DYNSYM", _DATA, ".dynstr"),
        ".hash": _Section("SHT_HASH", _DATA, 4, hashes, ".dynsym", 4),
        ".dynstr": _Section("SHT_STRTAB", _DATA, 1, _strings(names)),
        ".rodata": copied(".rodata"),
        ".text": copied(".text"),
        ".dynamic": _Section("SHT_DYNAMIC", _WRITABLE, 8, dynamic, ".dynstr", _DYNAMIC.size),
        ".symtab": symbols("SHT_SYMTAB", 0, ".strtab"),
        ".strtab": _Section("SHT_STRTAB", 0, 1, _strings(names)),
    }
    titles = _strings([*sections, ".shstrtab"])
    return sections | {".shstrtab": _Section("SHT_STRTAB", 0, 1, titles)}


def _lay_out(sections: dict[str, _Section]) -> None:
    """Sections lie close in the file. In memory, each kind of access starts a page further on."""
    offset = _HEADER.size + _SEGMENT_COUNT * _SEGMENT.size
    for section in sections.values():
        section.offset = offset + -offset % section.alignment
        offset = section.offset + len(section.content)
        if section.flags:
            section.address = section.offset + _PAGE * (_DATA, _CODE, _WRITABLE).index(
                section.flags
            )


def _dynamic(sections: dict[str, _Section]) -> bytes:
    entries = {
        "DT_SYMTAB": sections[".dynsym"].address,
        "DT_SYMENT": _SYMBOL.size,
        "DT_STRTAB": sections[".dynstr"].address,
        "DT_STRSZ": len(sections[".dynstr"].content),
        "DT_HASH": sections[".hash"].address,
        "DT_NULL": 0,
    }
    return b"".join(_DYNAMIC.pack(ENUM_D_TAG[tag], value) for tag, value in entries.items())


def _segments(sections: dict[str, _Section]) -> bytes:
    def span(name: str) -> tuple[int, int, int]:
        return sections[name].offset, sections[name].address, len(sections[name].content)

    last_data = sections[".rodata"]
    segments = [
        ("PT_PHDR", _READ, (_HEADER.size, _HEADER.size, _SEGMENT_COUNT * _SEGMENT.size), 8),
        ("PT_LOAD", _READ, (0, 0, last_data.offset + len(last_data.content)), _PAGE),
        ("PT_LOAD", _READ_RUN, span(".text"), _PAGE),
        ("PT_LOAD", _READ_WRITE, span(".dynamic"), _PAGE),
        ("PT_DYNAMIC", _READ_WRITE, span(".dynamic"), 8),
        ("PT_GNU_STACK", _READ_WRITE, (0, 0, 0), 0),
        ("PT_NOTE", _READ, span(".note"), 4),
    ]
    return b"".join(
        _SEGMENT.pack(ENUM_P_TYPE_BASE[kind], flags, offset, address, address, size, size, align)
        for kind, flags, (offset, address, size), align in segments
    )


def _file(sections: dict[str, _Section], identity: bytes, chip_flags: int) -> bytes:
    image, headers = bytearray(_HEADER.size) + _segments(sections), bytes(_SECTION.size)
    for name, section in sections.items():
        image += bytes(section.offset - len(image)) + section.content
        first_global = section.kind in ("SHT_DYNSYM", "SHT_SYMTAB")
        headers += _SECTION.pack(
            *(_find(sections[".shstrtab"], name), ENUM_SH_TYPE_BASE[section.kind], section.flags),
            *(section.address, section.offset, len(section.content)),
            *(_number(sections, section.link), first_global, section.alignment, section.entry_size),
        )
    image += bytes(-len(image) % 8)
    _HEADER.pack_into(
        *(image, 0, identity, _SHARED_OBJECT, _AMDGPU, 1, 0, _HEADER.size, len(image), chip_flags),
        *(_HEADER.size, _SEGMENT.size, _SEGMENT_COUNT, _SECTION.size, len(sections) + 1),
        _number(sections, ".shstrtab"),
    )
    return bytes(image + headers)
