"""Files of arrays: NumPy's .npy and .npz, ONNX's .pb, and raw data."""

from __future__ import annotations

import io
import math
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from tilefit.errors import Error
from tilefit.files import foreign
from tilefit.files.atomic import write_atomically
from tilefit.files.ledger import will_read
from tilefit.files.reading import read_file
from tilefit.ir.dtypes import BF16, BY_NUMPY_NAME, F16, Array, DType, type_text
from tilefit.ir.packing import pack, packed_size, unpack
from tilefit.ir.program import Port
from tilefit.runtime.arguments import as_pairs
from tilefit.system.memory import check_fits
from tilefit.wording import printable, quote, reason, some_of

_NPY_MAGIC = b"\x93NUMPY"
_MOST_LISTED = 8
_KIND = "a file of values"


def split_member(name: str) -> tuple[str, str | None]:
    """`all.npz:x` names one array of an archive. No shell expands the `~` of `@~/x.npy`."""
    match = None if os.path.exists(name) else re.fullmatch(r"(?is)(.*?\.npz):(.*)", name)
    path, member = match.groups() if match else (name, None)
    return path if os.path.exists(path) else os.path.expanduser(path), member


def files_of(values: Iterable[str]) -> list[str]:
    """Those that values such as `@x.npy` and `2x3xf32=@x.bin` are read from."""
    matches = (re.match(r"(?:[^=@]*=)?[@+*](.+)", text) for text in values)
    return [split_member(match[1])[0] for match in matches if match]


def will_read_values(values: Iterable[str]) -> None:
    """For values that can be read only once the model is compiled."""
    for name in files_of(values):
        if os.path.exists(name):
            will_read(Path(name), _KIND)


def _listed(names: Sequence[str]) -> str:
    return some_of(map(quote, names), _MOST_LISTED) or "none"


def _unzip(content: bytes, path: str, member: str | None) -> dict[str, io.BytesIO]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
            if not entries:
                raise ValueError("it lists no array")
            if member is not None:
                if member not in entries:
                    others = _listed([*entries])
                    raise Error(f"{path}: there is no array {quote(member)}, only {others}")
                entries = {member: entries[member]}
            check_fits(sum(entry.file_size for entry in entries.values()), f"{path}: the archive")
            return {name: io.BytesIO(archive.read(entry)) for name, entry in entries.items()}
    except Error:
        raise
    except Exception as error:  # each kind of compression has errors of its own
        problem = foreign.damage(memoryview(content)) or f"is cut short or damaged: {reason(error)}"
        raise Error(f"{path}: the file {problem}") from None


def open_members(name: str) -> dict[str, io.BytesIO]:
    """The arrays of an archive by name. Any other file, or a chosen array, is one with no name."""
    path, member = split_member(name)
    view = read_file(Path(path), _KIND)
    if problem := foreign.stand_in(view):
        raise Error(f"{path}: the file {problem}")
    check_fits(len(view), f"{path}: the file")
    content = bytes(view)
    if foreign.is_npz(view):
        members = _unzip(content, path, member)
        return members if member is None else {"": members[member]}
    if member is not None:
        foreign.explain(view, path, "a .npz archive")
        raise Error(f"{path}: the file is not a .npz archive")
    return {"": io.BytesIO(content)}


def open_value(name: str) -> io.BytesIO:
    """A file that must not be an archive of several arrays."""
    members = open_members(name)
    if len(members) != 1:
        problem = f"the archive has the arrays {_listed([*members])}"
        raise Error(f"{name}: {problem}; choose one, as in @{name}:NAME")
    return next(iter(members.values()))


def open_for(name: str, ports: Sequence[Port], taken: int) -> list[io.BytesIO]:
    """What a file has for the ports after the first `taken`: by name if it can, else in order."""
    members, names = open_members(name), [port.name for port in ports]
    if "" in members or not members.keys() & set(names):
        return list(members.values())
    matched = list(takewhile(members.__contains__, names[taken:]))
    # An array that is left over beside a port that is, is probably misspelt.
    if len(matched) < min(len(members), len(names) - taken):
        missing = quote(names[taken + len(matched)])
        problem = f"there is no array {missing}, only {_listed([*members])}"
        raise Error(f"{name}: {problem}; choose each, as in @{name}:NAME")
    return [members[each] for each in matched] or list(members.values())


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
        foreign.explain(memoryview(file.getvalue()), name, foreign.ARRAY)
        raise Error(f"{name}: the file is not an ONNX tensor, or is damaged")
    array = Source(onnx.ModelProto(), name, Path(split_member(name)[0]).parent).array(tensor)
    is_bits = wanted is BF16 and array.dtype == np.uint16  # as ONNX's older test data has them
    return tensor.name, array.view(wanted.numpy) if is_bits else array


def _read_npy(file: io.BytesIO, name: str) -> Array:
    """NumPy's own reader allocates what the header promises, and takes data that CRLF has moved."""
    content, form = file.getvalue(), np.lib.format
    try:
        is_first = form.read_magic(file) == (1, 0)
        read_header = form.read_array_header_1_0 if is_first else form.read_array_header_2_0
        try:
            shape, is_fortran, dtype = read_header(file)
        except MemoryError:  # which is what Python's parser says of too many brackets
            raise ValueError("its header is nested too deeply") from None
        if dtype.hasobject:
            problem = "the array holds pickled Python objects, which are never loaded"
            raise Error(f"{name}: {problem}; save an array of numbers")
        if content.startswith(b"\r\n", file.tell() - 1):
            raise Error(f"{name}: the file {foreign.LINE_ENDS}")
        size, left = math.prod(shape) * dtype.itemsize, len(content) - file.tell()
        if min(shape, default=0) < 0 or size > left:
            raise ValueError(f"its shape {shape} takes {size:,} bytes, and it has {left:,}")
        array = np.ndarray(shape, dtype, content, file.tell(), order="F" if is_fortran else "C")
        file.seek(size, io.SEEK_CUR)
        return np.array(array, dtype.newbyteorder("="), order="C")
    except (Error, MemoryError):
        raise
    except Exception as error:  # a damaged header raises whatever Python's own parser does
        detail = printable(reason(error))
        raise Error(f"{name}: the array is cut short or damaged: {detail}") from None


def read_array(file: io.BytesIO, name: str, wanted: DType) -> Array:
    """The next array of a .npy file, or the tensor of a .pb file."""
    if _is_at_npy(file):
        array = _read_npy(file, name)
        is_nameless = _is_nameless(wanted) and array.dtype == f"V{wanted.size}"
        return array.view(wanted.numpy) if is_nameless else array
    from tilefit.frontends.onnx.wire import is_tensor

    rest = memoryview(file.getvalue())[file.tell() :]
    if _is_at_pb(file, name) or is_tensor(rest):
        return read_pb(file, name, wanted)[1]
    foreign.explain(rest, name, foreign.ARRAY)
    advice = f"give raw data a type, as in 2x3xf32=@{name}"
    raise Error(f"{name}: the file is " + (f"not a .npy array; {advice}" if rest else "empty"))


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
    size, content = packed_size(math.prod(shape), dtype), memoryview(file.getvalue())
    left = len(content) - file.tell()
    if left != size and not file.tell():
        foreign.refuse_foreign(content, name, foreign.ARRAY)
        if problem := foreign.damage(content, is_raw=True):
            raise Error(f"{name}: the file {problem}")
    if left < size or (whole and left > size):
        amount = f"{left:,} bytes left" if file.tell() else f"{left:,} bytes"
        raise Error(f"{name}: the file has {amount}, and {wanted} takes {size:,}")
    return unpack(file.read(size), dtype, math.prod(shape)).reshape(shape)


def _is_nameless(dtype: DType) -> bool:
    """Whether the .npy format lacks the type, and holds its elements as plain bytes."""
    return dtype.is_narrow and dtype is not F16


def write_array(file: io.BytesIO, array: Array, *, as_npy: bool) -> None:
    if not as_npy:
        file.write(pack(as_pairs(array)))
    elif array.dtype.kind != "c" and _is_nameless(BY_NUMPY_NAME[array.dtype.name]):
        np.save(file, array.view(f"V{array.itemsize}"), allow_pickle=False)
    else:
        np.save(file, array, allow_pickle=False)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def add_member(members: dict[str, io.BytesIO], name: str, array: Array) -> None:
    """Where the name is taken, the array gets one by its place, as NumPy gives them."""
    name = f"arr_{len(members)}" if not name or name in members else name
    write_array(members.setdefault(name, io.BytesIO()), array, as_npy=True)


def zipped(members: Mapping[str, io.BytesIO]) -> memoryview:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), file.getvalue())
    return content.getbuffer()


def save_arrays(path: Path, named: Sequence[tuple[str, Array]]) -> None:
    """In the format that the path's end names, or else as .npy. Only a .npz takes several."""
    if is_archive(path):
        members: dict[str, io.BytesIO] = {}
        for name, array in named:
            add_member(members, name, array)
        write_atomically(path, [zipped(members)])
        return
    content, ((name, array),) = io.BytesIO(), named
    if path.suffix.lower() == ".pb":
        from onnx import numpy_helper

        content.write(numpy_helper.from_array(array, name).SerializeToString())
    else:
        write_array(content, array, as_npy=path.suffix.lower() != ".bin")
    write_atomically(path, [content.getbuffer()])
