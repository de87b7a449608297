"""A source model as sheets. One that parses is drawn, even if it cannot be compiled."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tilefit.compiler.driver import compiling
from tilefit.compiler.options import resolve_shapes
from tilefit.compiler.request import Request
from tilefit.compiler.source import read_model
from tilefit.errors import Error, InternalError
from tilefit.files.reading import read_file
from tilefit.frontends.boundary import check_shape_names
from tilefit.frontends.mlir.text import Text, as_mlir
from tilefit.frontends.options import ImportOptions
from tilefit.frontends.uninitialized import Finding, collecting_findings
from tilefit.tools.report.drawing import Sheet


def _lower(source: object, options: ImportOptions) -> tuple[list[Finding], Error | None]:
    """What the front end finds, and why it refuses the model if it does."""
    with collecting_findings() as findings:
        try:
            with compiling():
                read_model(source, options)
        except InternalError:
            raise
        except Error as error:
            return findings, error
    return findings, None


def _draw(
    content: memoryview, name: str, options: ImportOptions, findings: list[Finding]
) -> list[Sheet]:
    if (text := as_mlir(content)) is not None:
        from tilefit.frontends.mlir.parser import parse
        from tilefit.tools.report.mlir_sheets import mlir_sheets

        return mlir_sheets(parse(Text(text, name)), findings)
    from tilefit.frontends.onnx import reader
    from tilefit.tools.report.onnx_sheets import onnx_sheets

    source = reader.parse(content, name, None)
    return onnx_sheets(source, options.shapes) if source.model.graph.output else []


def source_sheets(request: Request) -> tuple[list[Sheet], Error | None]:
    """With the error that compiling the model would give."""
    path = request.source
    assert isinstance(path, Path)
    content = read_file(path, "the model")
    options = replace(request.options, shapes=resolve_shapes(request.options.shapes))
    # External data is found by the path, but a pipe can be read only once.
    findings, refusal = _lower(
        path if path.is_file() else content, replace(options, name=str(path))
    )
    sheets: list[Sheet] = []
    with suppress(*[Error] if refusal else []), compiling():
        sheets = _draw(content, str(path), options, findings)
    if refusal and not sheets:
        raise refusal
    tops = (sheet for sheet in sheets if sheet.parent is None)
    inputs = [box.title for sheet in tops for box in sheet.boxes if box.kind == "input"]
    if refusal:
        check_shape_names([name.removeprefix("%") for name in inputs], options, str(path))
        warnings.warn(f"the model is drawn, but cannot be compiled: {refusal}", stacklevel=2)
    return sheets, refusal
