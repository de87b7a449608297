"""MLIR text with nothing of the user's in it but structure, and the text of stand-in constants."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from tilefit.frontends.mlir.dense import read_dense, static_shape
from tilefit.frontends.mlir.parser import Document
from tilefit.frontends.mlir.syntax import Dense
from tilefit.frontends.mlir.types import parse_type
from tilefit.ir.dtypes import BOOL, I64, Array, DType
from tilefit.tools.shrink import constants
from tilefit.tools.shrink.outline import Names

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NOTABLE = re.compile(
    rf"(?P<dense>(?<![\w.$])(?P<kind>dense|dense_resource|sparse|opaque)<(?P<content>(?:{_STRING}|[^>])*+)>"
    r"(?:\s*:\s*(?P<type>\w+<[^>]*>|![\w$.-]+))?)"
    rf"|{_STRING}|(?P<comment>//[^\n]*)|(?P<loc>(?<![\w.$])loc\s*\()"
    r"|%(?P<ref>[\w$.-]+(?:#\d+)?)|(?P<alias>[#!][\w$.-]+)"
)
_BRACKET = re.compile(rf"{_STRING}|[()]")
_LONGEST_NUMBER = 64


class Cleaner:
    """Drops locations, comments and the elements of weights, and renames values."""

    def __init__(self, document: Document) -> None:
        self.document = document

    def clean(self, span: slice, rename: Callable[[str], str] = str) -> str:
        text, parts, at = str(self.document.text.data[span], "utf-8", "replace"), [], 0
        while match := _NOTABLE.search(text, at):
            before, at = text[at : match.start()], match.end()
            if match["loc"]:
                at = _after_brackets(text, at)
            if match["loc"] or match["comment"]:
                parts.append(before.rstrip(" "))
            elif match["ref"]:
                parts += [before, "%", rename(match["ref"].removesuffix("#0"))]
            else:
                parts += [before, self._attribute(match) if match["dense"] else match[0]]
        return "".join([*parts, text[at:]])

    def aliases(self, text: str) -> list[str]:
        """The definitions that the text needs, in the file's order."""
        spans, found, pending = self.document.aliases, dict[str, str](), [text]
        while pending:
            for name in (match["alias"] for match in _NOTABLE.finditer(pending.pop())):
                if name in spans and name not in found:
                    found[name] = self.clean(spans[name]).strip()
                    pending.append(found[name])
        return [f"{name} = {found[name]}" for name in spans if name in found]

    def elements(self, dense: Dense) -> Array | None:
        """Those of a small constant or a splat, if they can be read."""
        with suppress(Exception):
            shape = static_shape(parse_type(dense.type))
            is_small = math.prod(shape) <= constants.MOST_LISTED
            if is_small or (dense.kind == "dense" and len(dense.content) < _LONGEST_NUMBER):
                elements = read_dense(dense, self.document.resources)
                if elements is not None and elements.size == 1:
                    return np.broadcast_to(elements[0], shape)
                return elements.reshape(shape) if elements is not None and is_small else None
        return None

    def _attribute(self, match: re.Match[str]) -> str:
        written = match["type"] or ""
        alias = self.document.aliases.get(written)
        type_ = self.clean(alias).strip() if alias else written
        array = self.elements(Dense(match["kind"], memoryview(match["content"].encode()), type_))
        content = "1"
        if array is not None:
            dtype = parse_type(type_).dtype
            is_kept = dtype is I64 or constants.is_literal(array, dtype, [constants.AS_DATA])
            content = listed(array if is_kept else constants.made_up((), dtype), dtype)
        return f"dense<{content}>" + f" : {written}" * bool(written)


def _after_brackets(text: str, start: int) -> int:
    depth = 1
    for match in _BRACKET.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if depth == 0:
            return match.end()
    return len(text)


def indented(lines: Iterable[str]) -> str:
    """By the depth of their braces."""
    depth, shown = 0, []
    for line in map(str.strip, lines):
        shown.append("  " * (depth - line.startswith(("}", "^"))) + line)
        bare = re.sub(_STRING, "", line)
        depth += bare.count("{") - bare.count("}")
    return "\n".join(shown)


def listed(array: Array, dtype: DType) -> str:
    """What stands in `dense<...>`."""
    if array.size == 0:
        return ""
    if array.ndim and any(array.strides):
        return f"[{', '.join(listed(np.asarray(row), dtype) for row in array)}]"
    value = array.flat[0]
    if not dtype.is_float:
        return str(bool(value)).lower() if dtype is BOOL else str(int(value))
    if math.isfinite(value):
        return f"{float(value):.8e}"
    return f"0x{int.from_bytes(value.tobytes(), 'little'):X}"


def tensor_type(extents: tuple[object, ...], element: str) -> str:
    sizes = "".join(f"{n if isinstance(n, int) else '?'}x" for n in extents)
    return f"tensor<{sizes}{element}>"


def constant_ops(name: str, written: str, array: Array | None, names: Names) -> list[str]:
    """Ops that define a constant of this type: the array, or else one that is made up."""
    type_ = parse_type(written)
    dtype, shape, is_torch = type_.dtype, static_shape(type_), written.startswith("!torch")
    if array is None and math.prod(shape) <= constants.MOST_LISTED:
        array = constants.made_up(shape, dtype)
    if array is None:
        result = names.fresh("made_up") if is_torch else name
        element = str(dtype) if is_torch else type_.element
        builtin = tensor_type(shape, element)
        cast = f"%{name} = torch_c.from_builtin_tensor %{result} : {builtin} -> {written}"
        return [*_formula(result, shape, element, dtype, names), *[cast] * is_torch]
    elements = listed(array, dtype)
    if is_torch:
        value = f"dense<{elements}> : {tensor_type(shape, type_.element)}"
        return [f"%{name} = torch.vtensor.literal({value}) : {written}"]
    value = f"dense<{elements}>" if type_.is_tensor else elements
    return [f"%{name} = arith.constant {value}" + f" : {written}" * (written != "i1")]


def _formula(
    name: str, shape: tuple[int, ...], element: str, dtype: DType, names: Names
) -> list[str]:
    """The elements follow the sum of their indices, which is shorter to write than their place."""
    type_, axes = tensor_type(shape, element), ", ".join(f"d{n}" for n in range(len(shape)))
    body: list[str] = []

    def add(op: str) -> str:
        result = names.fresh("step")
        body.append(f"%{result} = {op}")
        return f"%{result}"

    indices = ", ".join([add(f"linalg.index {n} : index") for n in range(len(shape))])
    level = f"({axes.replace(',', ' +')}) mod {constants.period(dtype)}" + " + 1" * dtype.is_float
    value = add(f"affine.apply affine_map<({axes}) -> ({level})>({indices})")
    value = add(f"arith.index_cast {value} : index to {'i32' if dtype.is_float else element}")
    if dtype.is_float:
        value = add(f"arith.sitofp {value} : i32 to {element}")
        step = add(f"arith.constant {constants.step(dtype)} : {element}")
        value = add(f"arith.mulf {value}, {step} : {element}")
    empty, kinds = names.fresh("empty"), ", ".join(['"parallel"'] * len(shape))
    maps = f"indexing_maps = [affine_map<({axes}) -> ({axes})>], iterator_types = [{kinds}]"
    return [
        f"%{empty} = tensor.empty() : {type_}",
        f"%{name} = linalg.generic {{{maps}}} outs(%{empty} : {type_}) {{",
        f"^bb0(%{names.fresh('unset')}: {element}):",
        *body,
        f"linalg.yield {value} : {element}",
        f"}} -> {type_}",
    ]
