"""What a file holds under a name, and what the readers of all formats share."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from tilefit.errors import expect
from tilefit.ir.dtypes import DType

CUT_SHORT = "it is cut short"


class StoredTensor(NamedTuple):
    """Its bytes are `data`, repeated until there are `size`. Not all formats tell the rest."""

    data: memoryview
    size: int
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    format: str = ""  # the file's name for a type that is none of ours, such as blocks of q4_0
    is_squeezed: bool = False  # whether the file may have dropped leading extents of 1
    metadata: bytes | memoryview = b""  # of an archive's entry


def part(content: memoryview, offset: int, size: int, problem: str = CUT_SHORT) -> memoryview:
    expect(offset + size <= len(content), problem)
    return content[offset : offset + size]


def fields(layout: str, content: memoryview, offset: int) -> tuple[Any, ...]:
    """Little-endian, with no padding."""
    return struct.unpack(f"<{layout}", part(content, offset, struct.calcsize(f"<{layout}")))
