"""Reads a model from wherever the user holds it. Its content tells the format, not its name."""

from __future__ import annotations

import os
from pathlib import Path

from tilefit.errors import Error
from tilefit.files.foreign import MODEL, refuse_foreign
from tilefit.files.pipes import STANDARD, display_name
from tilefit.files.reading import read_file
from tilefit.frontends.mlir.text import Text, as_mlir
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import Unit
from tilefit.wording import quote


def _import(content: memoryview, name: str, folder: Path | None, options: ImportOptions) -> Unit:
    if not content:
        raise Error(f"{name}: the file is empty")
    refuse_foreign(content, name, MODEL)
    # Each front end takes a while to load, so only the one that is needed does.
    if (text := as_mlir(content, name)) is not None:
        from tilefit.frontends.mlir.importer import import_mlir

        return import_mlir(Text(text, name), options)
    from tilefit.frontends.onnx import importer, reader

    return importer.import_model(reader.parse(content, name, folder), options)


def _refuse_folder(path: Path) -> None:
    models = (x for pattern in ("*", "onnx/*") for x in sorted(path.glob(pattern)))
    first = next((x for x in models if x.suffix.lower() in (".onnx", ".mlir")), None)
    advice = f"; name a model in it, such as {quote(first)}" if first else ""
    raise Error(f"{path}: Is a directory, not {MODEL}{advice}")


def read_model(source: object, options: ImportOptions) -> Unit:
    if isinstance(source, str) and any(c in source for c in "\n\r{") and not os.path.exists(source):
        content = memoryview(source.encode(errors="replace"))
        return _import(content, options.name or "<text>", None, options)
    if isinstance(source, bytes | bytearray | memoryview):
        return _import(memoryview(bytes(source)), options.name or "<bytes>", None, options)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        if os.path.isdir(path):
            _refuse_folder(path)
        folder = None if str(path) == STANDARD else path.parent
        return _import(read_file(path, "the model"), display_name(path), folder, options)
    import onnx

    from tilefit.frontends.onnx import importer, reader

    if not isinstance(source, onnx.ModelProto):
        kinds = "a path, MLIR text, bytes or an onnx.ModelProto"
        raise Error(f"a model is {kinds}, not {type(source).__name__}")
    return importer.import_model(reader.Source(source, options.name or "<model>", None), options)
