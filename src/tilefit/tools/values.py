"""Tensors on the command line: `@x.npy`, `@x.pb`, `2x3xf32=@x.bin`, `2xi32=[1 2]`, `5`."""

from __future__ import annotations

import io
import math
import re
from pathlib import Path

import numpy as np

from tilefit.artifact.atomic import write_atomically
from tilefit.errors import Error, quote, reason
from tilefit.ir.dtypes import BF16, BOOL, BY_NAME, BY_NUMPY_NAME, F16, Array, DType, type_text
from tilefit.ir.packing import pack, packed_size, unpack

TYPED = re.compile(r"((?:\d+x)*)([a-z]+\d+(?:E\w+)?)\s*(?:=(.*))?", re.DOTALL | re.ASCII)
_NPY_MAGIC = b"\x93NUMPY"
_MOST_PRINTED = 64
_FORMS = "@x.npy, 2x3xf32=7 or '3xf32=1 2 3'"


def parse_value(text: str, default: DType) -> Array:
    """`default` is the type of a bare number."""
    if text.startswith("@"):
        return read_array(open_value(text[1:]), text[1:], default)
    try:
        typed = TYPED.fullmatch(text.strip())
        if typed is None:
            if not re.fullmatch(
                r"[-+]?([\d.]+(e[-+]?\d+)?|inf|nan)|true|false", text.strip(), re.I
            ):
                hint = f"@{text}" if text.endswith((".npy", ".pb")) else _FORMS
                raise ValueError(f"write it as {hint}")
            return _from_elements(text, (), default)
        extents, name, content = typed.groups()
        if name not in BY_NAME:
            raise ValueError(f"the element types are {', '.join(BY_NAME)}")
        shape, dtype = tuple(int(extent) for extent in extents.split("x")[:-1]), BY_NAME[name]
        if content and content.startswith("@"):
            return read_typed(open_value(content[1:]), content[1:], shape, dtype)
        return _from_elements(content, shape, dtype) if content else np.zeros(shape, dtype.numpy)
    except (ValueError, OverflowError, MemoryError) as error:
        raise Error(f"bad value {quote(text)}: {reason(error)}") from None


def open_value(name: str) -> io.BytesIO:
    try:
        return io.BytesIO(Path(name).read_bytes())
    except OSError as error:
        raise Error(f"{name}: {reason(error)}") from None


def _is_at_npy(file: io.BytesIO) -> bool:
    return file.getvalue().startswith(_NPY_MAGIC, file.tell())


def _is_at_pb(file: io.BytesIO, name: str) -> bool:
    return name.lower().endswith(".pb") and not _is_at_npy(file)


def read_pb(file: io.BytesIO, name: str, wanted: DType) -> tuple[str, Array]:
    """One of ONNX's tensors, with the name that it gives itself."""
    import onnx
    from google.protobuf.message import DecodeError

    from tilefit.frontends.onnx.reader import Source

    try:
        tensor = onnx.TensorProto.FromString(file.read())
    except DecodeError:
        tensor = onnx.TensorProto()
    if not tensor.data_type or tensor.HasField("segment") or min(tensor.dims, default=0) < 0:
        raise Error(f"{name}: the file is not an ONNX tensor, or is damaged")
    array = Source(onnx.ModelProto(), name, Path(name).parent).array(tensor)
    is_bits = wanted is BF16 and array.dtype == np.uint16  # as ONNX's older test data has them
    return tensor.name, array.view(wanted.numpy) if is_bits else array


def read_array(file: io.BytesIO, name: str, wanted: DType) -> Array:
    """The next array of a .npy file, or the tensor of a .pb file."""
    if _is_at_pb(file, name):
        return read_pb(file, name, wanted)[1]
    if not _is_at_npy(file):
        raise Error(
            f"{name}: the file is not a .npy array; give raw data a type, as in 2x3xf32=@{name}"
        )
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever Python's own parser does
        raise Error(f"{name}: the array is cut short or damaged: {reason(error)}") from None
    is_nameless = _is_nameless(wanted) and array.dtype == f"V{wanted.size}"
    return array.view(wanted.numpy) if is_nameless else array


def write_array(file: io.BytesIO, array: Array, *, as_npy: bool) -> None:
    if not as_npy:
        file.write(pack(array))
    elif _is_nameless(BY_NUMPY_NAME[array.dtype.name]):
        np.save(file, array.view(f"V{array.itemsize}"), allow_pickle=False)
    else:
        np.save(file, array, allow_pickle=False)


def _is_nameless(dtype: DType) -> bool:
    """Whether the .npy format lacks the type, and holds its elements as plain bytes."""
    return dtype.is_narrow and dtype is not F16


def read_typed(
    file: io.BytesIO, name: str, shape: tuple[int, ...], dtype: DType, *, whole: bool = True
) -> Array:
    """The next array of a .npy, .pb or raw file. Raw data must end there, if `whole`."""
    wanted = type_text(shape, dtype)
    if _is_at_npy(file) or _is_at_pb(file, name):
        array = read_array(file, name, dtype)
        if type_text(array.shape, array.dtype) != wanted:
            raise Error(f"{name}: the array is {type_text(array.shape, array.dtype)}, not {wanted}")
        return array
    size = packed_size(math.prod(shape), dtype)
    left = len(file.getvalue()) - file.tell()
    if left < size or (whole and left > size):
        amount = f"{left:,} bytes{' left' * (file.tell() > 0)}"
        raise Error(f"{name}: the file has {amount}, and {wanted} takes {size:,}")
    return unpack(file.read(size), dtype, math.prod(shape)).reshape(shape)


def _number(word: str, dtype: DType) -> float:
    if dtype is BOOL and word.lower() in ("true", "false"):
        return word.lower() == "true"
    try:
        number = float(word) if dtype.is_float else int(word)
    except ValueError:
        raise ValueError(f"{quote(word)} is no {dtype}") from None
    if not dtype.is_float and not dtype.lowest <= number <= dtype.highest:
        raise ValueError(f"{number} does not fit in {dtype}")
    return number


def _from_elements(text: str, shape: tuple[int, ...], dtype: DType) -> Array:
    numbers = [_number(word, dtype) for word in re.findall(r"[^\s,\[\]]+", text)]
    if len(numbers) not in (1, math.prod(shape)):
        raise ValueError(f"it has {len(numbers)} elements, not {math.prod(shape)}")
    with np.errstate(over="ignore"):
        values = np.array(numbers, dtype.numpy)
    return np.full(shape, values[0], dtype.numpy) if len(numbers) == 1 else values.reshape(shape)


def format_value(array: Array) -> str:
    """As `parse_value` reads it. A large array shows only its first elements."""

    def nested(part: Array) -> str:
        if part.ndim <= 1:
            return " ".join(str(int(x) if part.dtype == bool else x) for x in part.flat)
        return "".join(f"[{nested(row)}]" for row in part)

    if array.size > _MOST_PRINTED:
        shown = nested(array.reshape(-1)[:8]) + " ... (--output @FILE.npy saves all of it)"
    else:
        shown = nested(array) if array.size else ""
    return f"{type_text(array.shape, array.dtype)}={shown}"


def save_value(path: Path, array: Array) -> None:
    """As a .npy file, or as raw bytes if the name ends in .bin."""
    content = io.BytesIO()
    write_array(content, array, as_npy=path.suffix.lower() != ".bin")
    write_atomically(path, [content.getbuffer()])
