"""Reads a model from wherever the user holds it. Its content tells the format, not its name."""

from __future__ import annotations

import os
from pathlib import Path

import onnx

from tilefit.artifact.file import MAGIC
from tilefit.errors import Error, reason
from tilefit.frontends.onnx import reader
from tilefit.frontends.onnx.importer import import_model
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import Unit
from tilefit.runtime.system import allocate

_FOREIGN = {
    MAGIC: "is a compiled module already; `tilefit run` runs it",
    b"version https://git-lfs": "is a Git LFS pointer; `git lfs pull` fetches the model",
    b"PK\x03\x04": "is a zip archive, as PyTorch saves them; export the model to ONNX",
    b"\x93NUMPY": "is a NumPy array, not an ONNX model",
}


def _parse(content: memoryview, name: str, folder: Path | None) -> reader.Source:
    if not content:
        raise Error(f"{name}: the file is empty")
    for start, problem in _FOREIGN.items():
        if content[: len(start)] == start:
            raise Error(f"{name}: the file {problem}")
    return reader.parse(content, name, folder)


def _read(path: Path) -> memoryview:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:  # a pipe, perhaps
            return memoryview(file.read())
        content = allocate(size).data  # huge pages, which fill several times as fast
        return content[: file.readinto(content)]


def _open(source: object) -> reader.Source:
    if isinstance(source, onnx.ModelProto):
        return reader.Source(source, "<model>", None)
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(memoryview(bytes(source)), "<bytes>", None)
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    if "\n" in str(path):
        raise Error("a model given as text is not supported; give the path of an ONNX file")
    try:
        content = _read(path)
    except (OSError, ValueError) as error:
        raise Error(f"{path}: {reason(error)}") from None
    return _parse(content, str(path), path.parent)


def read_model(source: object, options: ImportOptions) -> Unit:
    return import_model(_open(source), options)
