"""Tensor attributes: splats, nested lists, hexadecimal strings and resource blobs."""

from __future__ import annotations

import binascii
import math
import re
from collections.abc import Mapping

import numpy as np

from tilefit.frontends.mlir.forms import BadNumberError, Pattern, number
from tilefit.frontends.mlir.parser import unquote
from tilefit.frontends.mlir.syntax import Dense
from tilefit.frontends.mlir.types import Type, parse_type
from tilefit.ir.dtypes import BOOL, Array, DType
from tilefit.ir.packing import packed_size, unpack
from tilefit.ops.builder import fail
from tilefit.wording import quote

_HEXADECIMAL = re.compile(rb'\s*"0x([^"]*+)"')
_ELEMENT = re.compile(rb"//[^\n]*|([^\s,\[\]/]+)")
_ALIGNMENT_DIGITS = 8  # a blob starts with its alignment
_LONGEST_ELEMENT = 64  # digits, with room for what surrounds them
_CHUNK = 1 << 20


def static_shape(type_: Type) -> tuple[int, ...]:
    shape = tuple(extent for extent in type_.shape if extent is not None)
    return shape if len(shape) == len(type_.shape) else fail("a constant has a dynamic extent")


def wrapped(value: int, type_: Type) -> int:
    """A signless literal may be written as signed or as unsigned."""
    value %= 1 << type_.bits
    is_negative = type_.dtype.kind == "signed" and value >> type_.bits - 1
    return value - (1 << type_.bits) if is_negative else value


def is_long(dense: Dense, resources: Mapping[str, memoryview]) -> bool:
    """Whether it has a type, and the hexadecimal digits of more than one element."""
    if dense.kind == "dense_resource":
        digits = resources.get(unquote(dense.content), b"")
    else:
        digits = dense.content if re.match(rb'\s*"0x', dense.content) else b""
    return bool(dense.type) and len(digits) > _LONGEST_ELEMENT


def read_dense(dense: Dense, resources: Mapping[str, memoryview]) -> Array | None:
    """The elements, in one dimension: all of them, or one for all. None if they were left out."""
    type_ = parse_type(dense.type or fail("a constant has no type"))
    count = math.prod(static_shape(type_))
    if dense.kind == "sparse":
        fail("sparse constants are not supported")
    if dense.kind != "dense":
        blob = resources.get(unquote(dense.content)) if dense.kind == "dense_resource" else None
        elements = None if blob is None else _from_digits(blob[_ALIGNMENT_DIGITS:], type_, count)
    elif digits := _HEXADECIMAL.match(dense.content):
        elements = _from_digits(dense.content[slice(*digits.span(1))], type_, count)
    else:
        elements = _from_words(dense.content, type_)
    if elements is not None and elements.size not in (1, count):
        fail(f"the constant has {elements.size} elements, and its type has {count}")
    return elements


def _from_words(content: memoryview, type_: Type) -> Array:
    def element(word: bytes) -> float | np.generic:
        text = word.decode(errors="replace")
        value = text == "true" if text in ("true", "false") else number(text, type_.element)
        if isinstance(value, Pattern):
            return value.element
        try:
            return float(value) if is_float else wrapped(int(value), type_)
        except (OverflowError, ValueError):
            fail(f"{quote(text)} does not fit in {type_.element}")

    is_float = type_.dtype.is_float
    words = (match[1] for match in _ELEMENT.finditer(content) if match[1])
    try:
        with np.errstate(all="ignore"):
            return np.fromiter(map(element, words), type_.dtype.numpy)
    except BadNumberError as error:
        fail(str(error))


def _low_bits(data: Array, dtype: DType) -> Array:
    return (data & (1 << dtype.width) - 1).view(dtype.numpy)


def _from_digits(digits: memoryview, type_: Type, count: int) -> Array:
    data = np.empty(len(digits) // 2, np.uint8)
    for start in range(0, len(digits), 2 * _CHUNK):  # pieces stay in the cache
        try:
            piece = binascii.a2b_hex(digits[start : start + 2 * _CHUNK])
        except binascii.Error:
            fail("the constant's data is not pairs of hexadecimal digits")
        data[start // 2 : start // 2 + _CHUNK] = np.frombuffer(piece, np.uint8)
    dtype = type_.dtype
    if dtype is BOOL:  # older writers pack eight to a byte
        is_packed = data.size != count and data.size == -(-count // 8)
        bits = np.unpackbits(data, count=count, bitorder="little") if is_packed else data
        return bits.astype(bool)
    if dtype.width < 8:  # MLIR gives each a byte, and data from ONNX is packed
        is_packed = data.size not in (1, count) and data.size == packed_size(count, dtype)
        return unpack(data, dtype, count) if is_packed else _low_bits(data, dtype)
    if data.size % dtype.size:
        fail("the constant's data ends in the middle of an element")
    spare = 8 * dtype.size - type_.bits
    return data.view(dtype.numpy) << spare >> spare if spare else data.view(dtype.numpy)
