"""Asks for NaN and infinity in a kernel whose target could not, on a device that can keep them."""

from __future__ import annotations

import numpy as np

_HEADER_WORDS = 5
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_CAN_PRESERVE, _PRESERVE = 4466, 4461
_NAME = np.frombuffer(b"SPV_KHR_float_controls\0\0", np.uint32).tolist()


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | opcode, *operands]


def keeping_nan(binary: bytes) -> bytes:
    """A module starts with its capabilities, then its extensions, and later has one entry point."""
    words = np.frombuffer(binary, np.uint32)
    at = capabilities_end = _HEADER_WORDS
    while (opcode := words[at] & 0xFFFF) != _ENTRY_POINT:
        at += int(words[at] >> 16)
        capabilities_end = at if opcode == _CAPABILITY else capabilities_end
    function, entry_end = int(words[at + 2]), at + int(words[at] >> 16)
    declared = _instruction(_CAPABILITY, _CAN_PRESERVE) + _instruction(_EXTENSION, *_NAME)
    mode = _instruction(_EXECUTION_MODE, function, _PRESERVE, 32)
    places = [capabilities_end] * len(declared) + [entry_end] * len(mode)
    return np.insert(words, places, declared + mode).tobytes()
