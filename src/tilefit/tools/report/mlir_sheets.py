"""An MLIR file as sheets: each function, and each region of an op."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, repeat

from tilefit.frontends.mlir import importer  # noqa: F401  (fills the table)
from tilefit.frontends.mlir.parser import Document
from tilefit.frontends.mlir.syntax import DYNAMIC, Dense, Operation, Region
from tilefit.frontends.mlir.table import LOWERINGS, TERMINATORS, table_name
from tilefit.frontends.mlir.types import parse_type
from tilefit.frontends.uninitialized import Finding
from tilefit.tools.report.drawing import Box, Kind, Pen, Sheet, Value

_FUNCTIONS = ("func.func", "util.initializer")
# These stand in their readers' boxes, as weights do.
_CONSTANT = re.compile(
    r"arith\.constant|tensor\.empty|onnx\.Constant|torch\.(constant\.\w+|v?tensor\.literal)"
    r"|util\.global\.load|ml_program\.global_load\w*|torch\.prim\.ListConstruct"
)
_VIEW = re.compile(
    r"tensor\.(cast|collapse_shape|expand_shape|extract_slice|reshape)|linalg\.(broadcast|transpose)"
    r"|torch\.aten\.(_unsafe_view|expand|flatten|permute|reshape|slice|(un)?squeeze|t|transpose|view)"
    r"(\.\w+)?"
)
_OPERAND_LISTS = ("ins", "outs", "iter_args")
_MOST_SHOWN = 200


def _short(text: str) -> str:
    """A type, as tilefit's messages print it."""
    try:
        type_ = parse_type(text)
    except ValueError:
        return text
    extents = ["*"] if type_.extents is None else type_.extents
    return "x".join([*("?" if n is None else str(n) for n in extents), type_.element])


def _result_types(operation: Operation) -> list[str]:
    """Most ops spell them last. These others spell only their operands' types."""
    name, count, types = operation.name, len(operation.results), operation.types
    if name == "scf.for" and operation.regions and operation.regions[0].operations:
        types = operation.regions[0].operations[-1].types
    listed = list(map(_short, types[-count:])) if 0 < count <= len(types) else [""] * count
    if operation.declares_results:
        return listed
    if name in ("tensor.dim", "tensor.rank", "linalg.index"):
        return ["index"] * count
    parts = [re.fullmatch(r"((?:[\d?*]+x)*)(.*)", text, re.DOTALL) for text in listed]
    if name == "tensor.extract":
        return [part[2] for part in parts if part]
    return [f"{part[1]}i1" for part in parts if part] if name.startswith("arith.cmp") else listed


def _attribute(value: object) -> str:
    if isinstance(value, Dense):
        return f"{value.kind}<{str(value.content[:_MOST_SHOWN], 'utf-8', 'replace')}>"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_attribute, value[:_MOST_SHOWN]))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {_attribute(x)}' for key, x in value.items())}}}"
    return "?" if value == DYNAMIC else str(value)


def _clipped(text: str) -> str:
    return text[:_MOST_SHOWN] + "…" * (len(text) > _MOST_SHOWN)


def _is_lowered(name: str) -> bool:
    if name.startswith("onnx."):
        import tilefit.frontends.mlir.torch.onnx_ops  # noqa: F401  (only these need onnx)
    return name in LOWERINGS


class _Drawer:
    def __init__(self, document: Document, findings: Sequence[Finding]) -> None:
        self.sheets: list[Sheet] = []
        self._text = document.text
        self._marks: dict[tuple[int, int], dict[tuple[str, str], None]] = defaultdict(dict)
        for finding in findings:
            self._mark(finding)
        functions = [
            (str(each.attributes.get("sym_name", each.name)), each)
            for operation in document.operations
            for each in operation.walk()
            if each.name in _FUNCTIONS and each.regions and each.regions[0].operations
        ]
        functions.sort(key=lambda item: (item[0] != "main", not _is_public(item[1])))
        pens = [Pen(self.sheets, name) for name, _ in functions]
        self._functions = {pen.sheet.title: pen.number for pen in reversed(pens)}
        for pen, (_, function) in zip(pens, functions, strict=True):
            self._region(pen, function.regions[0])

    def _mark(self, finding: Finding) -> None:
        made, reaches_a_result, readers, cancellers = finding
        read = f"It reads the uninitialised elements from {made.label}"
        for places, mark in (
            (
                [made] * reaches_a_result,
                ("uninitialised", "Its elements reach a result, as zeros."),
            ),
            (readers, ("uninitialised read", f"{read}, and they reach a result.")),
            (cancellers, ("harmless uninitialised read", f"{read}, but multiplies them by zero.")),
        ):
            for at in places:
                self._marks[at.line, at.column][mark] = None

    def _region(self, pen: Pen, region: Region, implied: Sequence[str] = ()) -> None:
        """`implied` are the types of the arguments, where the text does not spell them."""
        for (name, type_), other in zip(region.arguments, chain(implied, repeat("")), strict=False):
            pen.input(name, f"%{name}", _short(type_) or other)
        for operation in region.operations:
            if operation.name.endswith(TERMINATORS):
                for number, name in enumerate(operation.operands):
                    pen.result(name, f"{operation.name.rpartition('.')[2]} {number}")
            else:
                box = self._operation(pen, operation)
                literal = operation.attributes.get("value")
                note = " (empty)" * (box is None and operation.name == "tensor.empty")
                for result, type_ in zip(operation.results, _result_types(operation), strict=True):
                    is_number = box is None and isinstance(literal, int | float)
                    shown = str(literal).lower() if is_number else type_
                    pen.values[result] = Value(box, shown, f"%{result}{note}")

    def _operation(self, pen: Pen, operation: Operation) -> int | None:
        name, at = table_name(operation), self._text.location(operation.offset)
        marks = list(self._marks.get((at.line, at.column), ()))
        if not _is_lowered(name):
            marks.append(("unsupported", "tilefit cannot lower this op."))
        operands = filter(None, map(pen.find, operation.operands))
        if _CONSTANT.fullmatch(name) and not marks and all(x.box is None for x in operands):
            return None
        is_control = name == "func.call" or name.startswith("scf.")
        kind: Kind = "control" if is_control else "view" if _VIEW.fullmatch(name) else "op"
        box = Box(kind, name, f"line {at.line}", marks=marks)
        attributes = {k: x for k, x in operation.attributes.items() if k not in _OPERAND_LISTS}
        box.facts = [("source", at.excerpt.strip())]
        box.facts += [(key, _clipped(_attribute(value))) for key, value in attributes.items()]
        callee = str(attributes.get("callee", attributes.get("symbol"))).removeprefix("@")
        if name == "func.call" and callee in self._functions:
            box.opens.append(self._functions[callee])
        number = pen.add(box, operation.operands)
        for place, region in enumerate(operation.regions):
            which = f", region {place}" * (len(operation.regions) > 1)
            inner = pen.inside(number, f"{name} at line {at.line}{which}")
            self._region(inner, region, ["", *_result_types(operation)] * (name == "scf.for"))
            inner.close()
            if not is_control:
                box.ops += [(x.title, "") for x in inner.sheet.boxes if x.kind == "op"]
        return number


def _is_public(function: Operation) -> bool:
    visibility = function.attributes.get("sym_visibility", "public")
    return function.name == "func.func" and visibility == "public"


def mlir_sheets(document: Document, findings: Sequence[Finding]) -> list[Sheet]:
    return _Drawer(document, findings).sheets
