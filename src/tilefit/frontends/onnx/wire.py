"""Takes the weights out of a serialised model, so that protobuf need not copy them twice."""

from __future__ import annotations

from collections.abc import Callable

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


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
