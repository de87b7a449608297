"""IREE's parameter archives: a chain of headers, each with entries, their names and their bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from tilefit.errors import expect
from tilefit.files.parameters.stored import StoredTensor, fields, part
from tilefit.wording import quote

_SKIP, _SPLAT, _DATA = range(3)
_HEADER_BYTES, _ENTRY_BYTES, _ALIGNMENT = 88, 60, 16
_DATA_ALIGNMENT = 64
PATTERN_SIZES = (1, 2, 4, 8, 16)


def read(content: memoryview) -> dict[str, StoredTensor]:
    """Of two entries with one name the first counts, as in IREE."""
    entries: dict[str, StoredTensor] = {}
    most = len(content) // _ENTRY_BYTES  # or headers that share a table could take very long
    while True:
        magic, major, _, size, following, _, count = fields("4sHHQQQQ", content, 0)
        expect(magic == b"IRPA" and size >= _HEADER_BYTES, "a header is damaged")
        expect(major == 0, f"it has version {major}, and only version 0 is read")
        expect((most := most - count) >= 0, "it has more entries than room for them")
        segments = (part(content, *fields("QQ", content, at)) for at in (40, 56, 72))
        for name, entry in _entries(count, *segments):
            entries.setdefault(name, entry)
        if not following:
            return entries
        content = content[following:]


def _entries(
    count: int, table: memoryview, names: memoryview, storage: memoryview
) -> Iterator[tuple[str, StoredTensor]]:
    for _ in range(count):
        size, kind, _, *place = fields("QIQQQQQ", table, 0)
        expect(size >= _ENTRY_BYTES, "an entry is damaged")
        own, table = part(table, 0, size)[_ENTRY_BYTES:], table[size + -size % _ALIGNMENT :]
        if kind == _SKIP:
            continue
        name = str(part(names, place[0], place[1], "a name lies outside it"), "utf-8", "replace")
        about = part(names, place[2] if place[3] else 0, place[3], "metadata lies outside it")
        if kind == _SPLAT:
            length, pattern, used = fields("Q16sB", own, 0)
            is_whole = used in PATTERN_SIZES and length % used == 0
            expect(is_whole, f"the pattern of {quote(name)} does not fill it")
            yield name, StoredTensor(memoryview(pattern[:used]), length, metadata=about)
        else:
            expect(kind == _DATA, f"{quote(name)} is neither data nor a splat")
            offset, length = fields("QQ", own, 0)
            data = part(storage, offset if length else 0, length, f"{quote(name)} lies outside it")
            yield name, StoredTensor(data, length, metadata=about)


def encode(entries: Mapping[str, StoredTensor]) -> Iterator[bytes | memoryview]:
    table, names, stored, parts = bytearray(), bytearray(), 0, list[bytes | memoryview]()
    for key, entry in entries.items():
        name, data = key.encode(), entry.data
        if len(data) == entry.size:
            kind, own = _DATA, struct.pack("<QQ", stored, entry.size)
            parts += [data, padding := bytes(-len(data) % _DATA_ALIGNMENT)]
            stored += len(data) + len(padding)
        else:
            kind, own = _SPLAT, struct.pack("<Q16sB", entry.size, bytes(data), len(data))
        places = len(names), len(name), len(names) + len(name), len(entry.metadata)
        table += struct.pack("<QIQ5Q", _ENTRY_BYTES + len(own), kind, 0, *places, _DATA_ALIGNMENT)
        table += own + bytes(-(len(table) + len(own)) % _ALIGNMENT)
        names += name + entry.metadata
    first = _HEADER_BYTES + -_HEADER_BYTES % _ALIGNMENT
    end = first + len(table) + len(names)
    start = end + -end % _DATA_ALIGNMENT
    segments = first, len(table), first + len(table), len(names), start, stored
    header = struct.pack("<4sHH10Q", b"IRPA", 0, 0, _HEADER_BYTES, 0, 0, len(entries), *segments)
    yield (header.ljust(first, b"\0") + table + names).ljust(start, b"\0")
    yield from parts
