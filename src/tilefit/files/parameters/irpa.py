"""IREE's parameter archives: a chain of headers, each with entries, their names and their bytes."""

from __future__ import annotations

from collections.abc import Iterator

from tilefit.errors import expect
from tilefit.files.parameters.stored import StoredTensor, fields, part
from tilefit.wording import quote

_SKIP, _SPLAT, _DATA = range(3)
_HEADER_BYTES, _ENTRY_BYTES, _ALIGNMENT = 88, 60, 16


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
        size, kind, _, *place = fields("QIQQQ", table, 0)
        expect(size >= _ENTRY_BYTES, "an entry is damaged")
        own, table = part(table, 0, size)[_ENTRY_BYTES:], table[size + -size % _ALIGNMENT :]
        if kind == _SKIP:
            continue
        name = str(part(names, place[0], place[1], "a name lies outside it"), "utf-8", "replace")
        if kind == _SPLAT:
            length, pattern, used = fields("Q16sB", own, 0)
            is_whole = used in (1, 2, 4, 8, 16) and length % used == 0
            expect(is_whole, f"the pattern of {quote(name)} does not fill it")
            yield name, StoredTensor(memoryview(pattern[:used]), length)
        else:
            expect(kind == _DATA, f"{quote(name)} is neither data nor a splat")
            offset, length = fields("QQ", own, 0)
            data = part(storage, offset if length else 0, length, f"{quote(name)} lies outside it")
            yield name, StoredTensor(data, length)
