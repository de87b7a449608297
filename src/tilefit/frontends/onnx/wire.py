"""Protobuf's encoding: takes a model's weights out uncopied, and tells other messages from it."""

from __future__ import annotations

import re
from collections.abc import Callable

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_LENGTH = rb"[\x80-\xff]{0,4}[\0-\x7f]"
# Extents, and then the element type as a number, where a model has its producer's name.
_TENSOR = rb"(\x08%b)*\x10[\x01-\x3f]([\x22\x2a\x32\x3a\x42\x4a\x52\x5a]|\Z)" % _LENGTH
_TENSORFLOW = "not an ONNX or MLIR model; tf2onnx converts it"
_OTHER_MESSAGES = {
    # A node with its name and op; a schema's version, and a graph with its description.
    rb"\n%b\n%b[\w./-]+\x12.[A-Z]" % (_LENGTH, _LENGTH): f"a TensorFlow graph, {_TENSORFLOW}",
    rb"\x08\x01\x12%b\n%b[\n\x12]" % (_LENGTH, _LENGTH): f"a TensorFlow SavedModel, {_TENSORFLOW}",
    _TENSOR: "one ONNX tensor, not a model; give it as a value, as in --input @FILE.pb",
}


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _edit(message: memoryview, field: int, change: Callable[[memoryview], bytes]) -> bytes:
    """The message, with each occurrence of one length-delimited field changed."""
    parts: list[bytes | memoryview] = []
    at = copied = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if key & 7 == _VARINT:
            _, at = _read_varint(message, at)
        elif key & 7 in _FIXED_SIZES:
            at += _FIXED_SIZES[key & 7]
        elif key & 7 == _DELIMITED:
            length, start = _read_varint(message, at)
            if key >> 3 == field:
                content = change(message[start : start + length])
                parts += [message[copied:at], _varint(len(content)), content]
                copied = start + length
            at = start + length
        else:
            raise ValueError("a field is of no known kind")
    if at > len(message):
        raise ValueError("a field runs past the end")
    return b"".join([*parts, message[copied:]])


def split_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The model without its initializers' raw data, and that data for each initializer."""
    weights: list[memoryview | None] = []

    def take(raw: memoryview) -> bytes:
        weights[-1] = raw
        return b""

    def initializer(tensor: memoryview) -> bytes:
        weights.append(None)
        return _edit(tensor, _RAW_DATA, take)

    return _edit(model, _GRAPH, lambda graph: _edit(graph, _INITIALIZER, initializer)), weights


def is_tensor(content: memoryview) -> bool:
    return bool(re.match(_TENSOR, content))


def other_message(content: memoryview) -> str | None:
    """What else a `.pb` file holds, if its start tells."""
    start = bytes(content[:1024])
    return next(
        (kind for x, kind in _OTHER_MESSAGES.items() if re.match(x, start, re.DOTALL)), None
    )
