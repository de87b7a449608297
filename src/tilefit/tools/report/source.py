"""A source model as sheets. One that parses is drawn, even if it cannot be compiled."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilefit.compiler.driver import compiling
from tilefit.compiler.options import resolve_shapes
from tilefit.compiler.request import Request
from tilefit.compiler.source import read_model
from tilefit.errors import Error, InternalError, Location, warn
from tilefit.files.reading import read_file
from tilefit.frontends.boundary import check_shape_names
from tilefit.frontends.formats import read_tree
from tilefit.frontends.mlir.dense import Dense
from tilefit.frontends.mlir.syntax import DYNAMIC
from tilefit.frontends.mlir.types import parse_type
from tilefit.frontends.options import ImportOptions
from tilefit.frontends.tree import Elements, Operation, Region, SourceModel, TensorType
from tilefit.frontends.uninitialized import Finding, collecting_findings
from tilefit.tools.report.drawing import Box, Kind, Pen, Sheet, Value

_FUNCTIONS = ("entry", "function", "initializer")
_KINDS: dict[str, Kind] = {"control": "control", "call": "control", "view": "view"}
_OPERAND_LISTS = ("ins", "outs", "iter_args")
_MOST_SHOWN = 200


def _extent(extent: int | str | None) -> str:
    if isinstance(extent, str):  # ONNX's inference makes up a name for each that it cannot find
        return "?" if re.fullmatch(r"unk__\d+", extent) else f"({extent})"
    return "?" if extent is None else str(extent)


def _short(text: str) -> str:
    """A type, as tilefit's messages print it."""
    try:
        type_ = text if isinstance(text, TensorType) else parse_type(text)
    except (Error, LookupError):  # an extent is malformed
        return text
    extents = ["*"] if type_.extents is None else map(_extent, type_.extents)
    return "x".join([*extents, type_.element])


def _attribute(value: object) -> str:
    match value:
        case Dense():
            return f"{value.kind}<{str(value.content[:_MOST_SHOWN], 'utf-8', 'replace')}>"
        case Elements():
            return _short(value.type)
        case list() | tuple():
            return f"[{', '.join(map(_attribute, value[:_MOST_SHOWN]))}]"
        case dict():
            return f"{{{', '.join(f'{key} = {_attribute(x)}' for key, x in value.items())}}}"
        case bytes():
            return value.decode(errors="replace")
        case float():
            return f"{value:g}"
    return "?" if value == DYNAMIC else str(value)


def _facts(operation: Operation) -> list[tuple[str, str]]:
    facts = [("source", operation.location.excerpt.strip())] if operation.location.excerpt else []
    for name, value in operation.attributes.items():
        if name not in _OPERAND_LISTS:
            text = _attribute(value)
            facts.append((name, text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}…"))
    return facts


class _Drawer:
    """Draws a sheet for each function, and for each region of an op."""

    def __init__(
        self, model: SourceModel, options: ImportOptions, findings: Sequence[Finding]
    ) -> None:
        self.sheets: list[Sheet] = []
        self._model = model
        self._marks: dict[Location, dict[tuple[str, str], None]] = defaultdict(dict)
        for finding in findings:
            self._mark(finding)
        typed = model.with_types(options.shapes)
        functions = [each for each in typed if each.role in _FUNCTIONS and each.has_body]
        functions.sort(key=lambda each: (each.symbol != "main", each.role != "entry"))
        pens = {each: Pen(self.sheets, _function_title(each)) for each in functions}
        self._sheet_of = {each.symbol: pens[each].number for each in reversed(functions)}
        for function, pen in pens.items():
            self._region(pen, function.regions[0])

    def _mark(self, finding: Finding) -> None:
        made, reaches_a_result, readers, cancellers = finding
        read = f"It reads the uninitialised elements from {made.label}"
        if reaches_a_result:
            self._marks[made]["uninitialised", "Its elements reach a result, as zeros."] = None
        for place in readers:
            self._marks[place]["uninitialised read", f"{read}, and they reach a result."] = None
        for place in cancellers:
            reason = f"{read}, but multiplies them by zero."
            self._marks[place]["harmless uninitialised read", reason] = None

    def _region(self, pen: Pen, region: Region) -> None:
        for name, type_ in region.inputs:
            pen.input(name, self._model.sigil + name, _short(type_))
        for operation in region.operations:
            if operation.role == "terminator":
                verb = operation.name.rpartition(".")[2]
                for number, name in enumerate(operation.operands):
                    pen.result(name, f"{verb} {number}" if verb else name)
            else:
                self._define(pen, operation, self._operation(pen, operation))

    def _define(self, pen: Pen, operation: Operation, box: int | None) -> None:
        literal = operation.attributes.get("value")
        is_number = box is None and isinstance(literal, int | float)
        note = " (empty)" if box is None and operation.name == "tensor.empty" else ""
        for name, type_ in zip(operation.results, operation.result_types, strict=True):
            if name:
                shown = str(literal).lower() if is_number else _short(type_)
                pen.values[name] = Value(box, shown, f"{self._model.sigil}{name}{note}")

    def _operation(self, pen: Pen, operation: Operation) -> int | None:
        """Gives its box. A constant has none, and stands in the boxes of its readers."""
        title, at = self._model.title(operation), operation.location
        marks = list(self._marks.get(at, ()))
        if not self._model.supports(operation):
            marks.append(("unsupported", "tilefit cannot lower this op."))
        operands = filter(None, map(pen.find, operation.operands))
        is_constant = operation.role in ("constant", "load")
        if is_constant and not marks and all(operand.box is None for operand in operands):
            return None
        place = f"line {at.line}" if at.line else at.name
        box = Box(_KINDS.get(operation.role, "op"), title, place, marks=marks)
        box.facts = _facts(operation)
        if operation.role == "call" and operation.symbol in self._sheet_of:
            box.opens.append(self._sheet_of[operation.symbol])
        number = pen.add(box, operation.operands)
        for position, region in enumerate(operation.regions):
            which = f", region {position}" if len(operation.regions) > 1 else ""
            heading = f"{title}: {region.name}" if region.name else f"{title} at {place}{which}"
            inner = pen.inside(number, heading)
            self._region(inner, region)
            inner.close()
            if box.kind != "control":
                box.ops += [(x.title, "") for x in inner.sheet.boxes if x.kind == "op"]
        return number


def _function_title(function: Operation) -> str:
    if function.role == "entry":
        return function.symbol
    return function.regions[0].name or function.symbol or function.name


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
    try:
        with compiling():
            model = read_tree(content, str(path), None)
            sheets = _Drawer(model, options, findings).sheets
    except Error as error:
        raise refusal or error from None
    if refusal and not sheets:
        raise refusal
    tops = (sheet for sheet in sheets if sheet.parent is None)
    inputs = [box.title for sheet in tops for box in sheet.boxes if box.kind == "input"]
    if refusal:
        check_shape_names([name.removeprefix(model.sigil) for name in inputs], options, str(path))
        warn(f"the model is drawn, but cannot be compiled: {refusal}")
    return sheets, refusal
