"""Reads a model from wherever the user holds it. Its content tells the format, not its name."""

from __future__ import annotations

import mmap
import os
from pathlib import Path

from tilefit.artifact.file import MAGIC, is_iree_module
from tilefit.errors import Error, reason
from tilefit.frontends.mlir.text import Text, as_mlir
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import Unit

_FOREIGN = {
    MAGIC: "is a compiled module already; `tilefit run` runs it",
    b"version https://git-lfs": "is a Git LFS pointer; `git lfs pull` fetches the model",
    b"PK\x03\x04": "is a zip archive, as PyTorch saves them; export the model to ONNX or MLIR",
    b"\x93NUMPY": "is a NumPy array, not a model",
    b"ML\xefR": "is MLIR bytecode; `iree-opt FILE -o model.mlir`, or mlir-opt, turns it into text",
}


def _import(content: memoryview, name: str, folder: Path | None, options: ImportOptions) -> Unit:
    if not content:
        raise Error(f"{name}: the file is empty")
    if is_iree_module(content):
        raise Error(f"{name}: the file is a module that IREE compiled; give the model's source")
    for start, problem in _FOREIGN.items():
        if content[: len(start)] == start:
            raise Error(f"{name}: the file {problem}")
    # Each front end takes a while to load, so only the one that is needed does.
    if (text := as_mlir(content)) is not None:
        from tilefit.frontends.mlir.importer import import_mlir

        return import_mlir(Text(text, name), options)
    from tilefit.frontends.onnx import importer, reader

    return importer.import_model(reader.parse(content, name, folder), options)


def read_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # it is empty, or a pipe
            return memoryview(file.read())


def read_model(source: object, options: ImportOptions) -> Unit:
    if isinstance(source, str) and (
        "\n" in source or ("{" in source and not os.path.exists(source))
    ):
        return _import(
            memoryview(source.encode(errors="replace")), options.name or "<text>", None, options
        )
    if isinstance(source, bytes | bytearray | memoryview):
        return _import(memoryview(bytes(source)), options.name or "<bytes>", None, options)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            content = read_file(path)
        except (OSError, ValueError) as error:
            raise Error(f"{path}: {reason(error)}") from None
        return _import(content, str(path), path.parent, options)
    import onnx

    from tilefit.frontends.onnx import importer, reader

    if not isinstance(source, onnx.ModelProto):
        kinds = "a path, MLIR text, bytes or an onnx.ModelProto"
        raise Error(f"a model is {kinds}, not {type(source).__name__}")
    return importer.import_model(reader.Source(source, options.name or "<model>", None), options)
