"""Writers of the formats that hold parameters, each from its specification."""

import json
import struct

import numpy as np

_SAFETENSORS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"}
_SAFETENSORS |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}
_GGUF = {"float32": 0, "float16": 1, "int8": 24, "int32": 26, "bfloat16": 30}


def safetensors(arrays, padding=0):
    header, start = {"__metadata__": {"format": "pt"}}, 0
    for name, x in arrays.items():
        span = [start, start := start + x.nbytes]
        header[name] = {"dtype": _SAFETENSORS[x.dtype.name], "shape": x.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    return struct.pack("<Q", len(text)) + text + b"".join(x.tobytes() for x in arrays.values())


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf(arrays, alignment=64):
    """A value may also be the number of a block format, a shape and the bytes."""
    head = b"GGUF" + struct.pack("<IQQ", 3, len(arrays), 3)
    head += _string("tokens") + struct.pack("<IIQ", 9, 8, 2) + _string("a") + _string("bc")
    head += _string("scores") + struct.pack("<IIQ2f", 9, 6, 2, 0.5, 1)
    head += _string("general.alignment") + struct.pack("<II", 4, alignment)
    data = b""
    for name, x in arrays.items():
        kind, shape, raw = (_GGUF[x.dtype.name], x.shape, x) if isinstance(x, np.ndarray) else x
        head += _string(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        head += struct.pack("<IQ", kind, len(data))
        data += raw.tobytes() + bytes(-raw.nbytes % alignment)
    return head + bytes(-len(head) % alignment) + data


def irpa(arrays):
    """An array that is one number, broadcast, becomes a splat."""
    table = names = data = b""
    for name, x in arrays.items():
        if any(x.strides):
            kind, rest = 2, struct.pack("<QQ", len(data), x.nbytes)
            data += x.tobytes()
        else:
            kind, rest = 1, struct.pack("<Q16sB", x.nbytes, x.flat[:1].tobytes(), x.itemsize)
        table += struct.pack("<QIQ5Q", 60 + len(rest), kind, 0, len(names), len(name), 0, 0, 0)
        table += rest + bytes(-(60 + len(rest)) % 16)
        names += name.encode()
    places = 96, len(table), 96 + len(table), len(names), 96 + len(table + names), len(data)
    head = struct.pack("<4sHH4Q6Q", b"IRPA", 0, 0, 88, 0, 0, len(arrays), *places)
    return head + bytes(8) + table + names + data
