"""Arrays as files hold them. In memory an element has at least a byte; files leave no bit spare."""

from __future__ import annotations

import math

import numpy as np

from tilefit.ir.dtypes import BY_NUMPY_NAME, Array, DType


def packed_size(count: int, dtype: DType) -> int:
    return -(-count * dtype.width // 8) if _is_packed(dtype) else count * dtype.size


def _is_packed(dtype: DType) -> bool:
    return dtype.is_narrow and dtype.width < 8


def _group(dtype: DType) -> tuple[int, int]:
    """The fewest elements that fill whole bytes, and those bytes."""
    bits = math.lcm(dtype.width, 8)
    return bits // dtype.width, bits // 8


def _regroup(fields: Array, width: int, count: int, new_width: int, new_count: int) -> Array:
    """Each `count` fields of `width` bits as `new_count` of `new_width`, the lowest first."""
    fields = np.pad(fields, (0, -fields.size % count)).reshape(-1, count)
    words = np.zeros(len(fields), np.min_scalar_type((1 << width * count) - 1))
    for n in range(count):
        words |= (fields[:, n] & (1 << width) - 1).astype(words.dtype) << n * width
    parts = [words >> n * new_width & (1 << new_width) - 1 for n in range(new_count)]
    return np.stack(parts, 1).astype(np.uint8, copy=False).reshape(-1)


def check_size(data: memoryview | Array, dtype: DType, count: int) -> None:
    if data.nbytes != packed_size(count, dtype):
        raise ValueError(f"it has {data.nbytes:,} bytes, not {packed_size(count, dtype):,}")


def unpack(data: bytes | memoryview | Array, dtype: DType, count: int) -> Array:
    """The `count` elements that are all of `data`. Whole bytes are not copied."""
    octets = np.frombuffer(data, np.uint8)
    check_size(octets, dtype, count)
    if _is_packed(dtype):
        elements, size = _group(dtype)
        octets = _regroup(octets, 8, size, dtype.width, elements)[:count]
    return octets.view(dtype.numpy)


def pack(array: Array) -> bytes:
    dtype = BY_NUMPY_NAME[array.dtype.name]
    if not _is_packed(dtype):
        return array.tobytes()
    elements, size = _group(dtype)
    octets = _regroup(array.ravel().view(np.uint8), dtype.width, elements, 8, size)
    return octets[: packed_size(array.size, dtype)].tobytes()
