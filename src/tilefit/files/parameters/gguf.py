"""GGUF, versions 2 and 3: keys with values, a table of tensors, and the tensors."""

from __future__ import annotations

import math
from typing import Any

from tilefit.errors import expect
from tilefit.files.parameters.stored import CUT_SHORT, StoredTensor, fields, part
from tilefit.ir import dtypes as t
from tilefit.wording import quote

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_DIMENSIONS, _MOST_NESTING = 8, 8

_PLAIN = {0: t.F32, 1: t.F16, 24: t.I8, 25: t.I16, 26: t.I32, 27: t.I64, 28: t.F64, 30: t.BF16}
_BLOCKS = {  # the name, and a block's elements and bytes
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    9: ("q8_1", 32, 36),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    15: ("q8_k", 256, 292),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    29: ("iq1_m", 256, 56),
    34: ("tq1_0", 256, 54),
    35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18),
    42: ("q2_0", 64, 18),
}
_SIZES = dict(zip("BbHhIif?Qqd", (1, 1, 2, 2, 4, 4, 4, 1, 8, 8, 8), strict=True))


class _Cursor:
    def __init__(self, content: memoryview, position: int) -> None:
        self.content, self.position = content, position

    def take(self, size: int) -> memoryview:
        self.position += size
        return part(self.content, self.position - size, size)

    def number(self, code: str) -> Any:
        return fields(code, self.take(_SIZES[code]), 0)[0]

    def count(self) -> range:
        """Of things that take a byte or more."""
        count = self.number("Q")
        expect(count <= len(self.content) - self.position, CUT_SHORT)
        return range(count)

    def string(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        """Only a number is kept."""
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        expect(kind in (_STRING, _ARRAY) and depth < _MOST_NESTING, "a key has an unknown type")
        if kind == _STRING:
            return self.take(self.number("Q"))
        inner, items = self.number("I"), self.count()
        if inner in _NUMBERS:
            return self.take(len(items) * _SIZES[_NUMBERS[inner]])
        for _ in items:
            self.value(inner, depth + 1)
        return None


def read(content: memoryview) -> dict[str, StoredTensor]:
    cursor = _Cursor(content, 4)
    version = cursor.number("I")
    expect(version in (2, 3), "only versions 2 and 3 are read, and only little-endian")
    tensors, keys = cursor.count(), cursor.count()
    values = {cursor.string(): cursor.value(cursor.number("I")) for _ in keys}
    alignment = values.get("general.alignment", 32)
    expect(type(alignment) is int and alignment > 0, "its alignment is not a size")
    table = []
    for _ in tensors:
        name, rank = cursor.string(), cursor.number("I")
        expect(rank <= _MOST_DIMENSIONS, f"{quote(name)} has {rank:,} dimensions")
        shape = tuple(cursor.number("Q") for _ in range(rank))[::-1]  # the innermost came first
        table.append((name, shape, cursor.number("I"), cursor.number("Q")))
    data = content[cursor.position + -cursor.position % alignment :]
    return {row[0]: _entry(data, *row) for row in table}


def _entry(
    data: memoryview, name: str, shape: tuple[int, ...], kind: int, offset: int
) -> StoredTensor:
    dtype, count = _PLAIN.get(kind), math.prod(shape)
    if not dtype and kind not in _BLOCKS:  # it harms nobody who does not ask for it
        return StoredTensor(data[:0], 0, shape, None, f"type {kind}")
    text, elements, size = ("", 1, dtype.size) if dtype else _BLOCKS[kind]
    expect((1, *shape)[-1] % elements == 0, f"the rows of {quote(name)} are not whole blocks")
    problem = f"it is cut short before the end of {quote(name)}"
    own = part(data, offset, count // elements * size, problem)
    return StoredTensor(own, len(own), shape, dtype, text, is_squeezed=True)
