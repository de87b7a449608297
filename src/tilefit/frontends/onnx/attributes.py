"""Reads attributes, with the checks that an operator's schema does not make."""

from __future__ import annotations

from tilefit.frontends.onnx.table import Node, element_type
from tilefit.ir.dtypes import DType
from tilefit.ir.index import Index
from tilefit.ops.builder import builder, fail


def choice(node: Node, name: str, *options: str) -> str:
    """A text attribute. The first option is the default."""
    given: str = node.get(name) or options[0]
    if given not in options:
        fail(f"`{name}` must be one of {', '.join(options)}, not {given[:40]!r}")
    return given


def positive(node: Node, name: str, default: int | None = 1) -> int:
    given: int | None = node.get(name, default)
    if given is None:
        fail(f"`{name}` is missing")
    return given if given >= 1 else fail(f"`{name}` must be positive, not {given}")


def one_extent(node: Node, position: int, name: str) -> Index:
    values = node.extents(position, name) or []
    return values[0] if len(values) == 1 else fail(f"`{name}` must be one number")


def result_type(node: Node, name: str, default: DType) -> DType:
    return default if node.get(name) is None else element_type(node.get(name), builder().location)
