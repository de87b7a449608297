"""ONNX has no schemas for this domain, so each operator states its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilefit.frontends.onnx.table import SIGNATURES, L, Node, lower, lowers, table_name
from tilefit.frontends.onnx.unread import Harmless
from tilefit.frontends.onnx.values import Plain
from tilefit.ir.dtypes import BOOL, F32, F64, I8, I32, I64, U8, DType
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import fail
from tilefit.wording import quote

_STANDARD_OPSET = 23
_KINDS: dict[str, Callable[[DType], bool]] = {
    "real": lambda dtype: dtype.compute is F32,
    "float": lambda dtype: dtype.compute in (F32, F64),
    "byte": lambda dtype: dtype in (I8, U8),
    "i8": lambda dtype: dtype is I8,
    "ui8": lambda dtype: dtype is U8,
    "i32": lambda dtype: dtype is I32,
    "index": lambda dtype: dtype in (I32, I64),
    "bool": lambda dtype: dtype is BOOL,
    "any": lambda _: True,
}

WINDOW: dict[str, Any] = {"kernel_shape": [int], "pads": [int], "strides": [int], "auto_pad": str}
WINDOW |= {"dilations": [int]}
CONV = WINDOW | {"group": int}
MAX_POOL = WINDOW | {"ceil_mode": int, "storage_order": int}
AVERAGE_POOL = WINDOW | {"ceil_mode": int, "count_include_pad": int}


def check_inputs(node: Node, kinds: Sequence[str]) -> None:
    """A kind that ends in `?` is optional. Inputs whose kinds end in one `:name` share a type."""
    if extra := [n for n, x in enumerate(node.inputs) if x and n >= len(kinds)]:
        fail(f"input {extra[0]} is not supported")
    first: dict[str, Tensor] = {}
    for position, kind in enumerate(kinds):
        x, word = node.optional(position), kind.rstrip("?")
        if x is None:
            if word == kind:
                fail(f"input {position} is missing")
        elif not _KINDS[word.partition(":")[0]](x.dtype):
            fail(f"input {position} cannot be {x}")
        elif ":" in word and first.setdefault(word, x).dtype is not x.dtype:
            fail(f"the element types of {first[word]} and {x} differ")


def _is_of(value: Any, kind: Any) -> bool:
    if isinstance(kind, list):
        return isinstance(value, list) and all(_is_of(item, kind[0]) for item in value)
    return isinstance(value, kind)


def operator(
    op_type: str,
    inputs: str | None,
    attributes: dict[str, Any] | None = None,
    *,
    domain: str = "com.microsoft",
    limit: str = "",
    harmless: Harmless = frozenset(),
) -> Callable[[L], L]:
    """`inputs` is for `check_inputs`. An attribute has a type, a list of one, or its only value."""

    def checked(node: Node) -> Node:
        if inputs is not None:
            check_inputs(node, inputs.split())
        free = {}
        for name, value in node.attributes.items():
            kind = (attributes or {}).get(name)
            if isinstance(kind, type | list):
                if not _is_of(value, kind):
                    fail(f"the attribute {quote(name)} has the wrong type")
                free[name] = value
            elif not (_is_of(value, type(kind)) and value == kind) and not name.startswith("__"):
                fail(f"the attribute {quote(name)} is not supported")
        return replace(node, attributes=free)

    SIGNATURES[table_name(domain, op_type)] = checked
    return lowers(op_type, domain=domain, limit=limit, harmless=harmless)


def passed_on(node: Node, *own: str) -> dict[str, Any]:
    """The other attributes, for an operator that must then read them."""
    return {name: node.get(name) for name in node.attributes if name not in own}


def standard(node: Node, op_type: str, *inputs: Plain, **attributes: Any) -> Tensor:
    """The first result of one of ONNX's own operators."""
    result, *_ = lower(op_type, Node(_STANDARD_OPSET, inputs, attributes, 1, node.known))
    assert isinstance(result, Tensor)
    return result


def as_standard(op_type: str, node: Node) -> Tensor:
    """The node as one of ONNX's own operators, once its channels come first."""
    return standard(node, op_type, *node.inputs, **passed_on(node, "channels_last"))
