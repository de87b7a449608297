"""Reads attributes, with the checks that an operator's schema does not make."""

from __future__ import annotations

from tilefit.frontends.onnx.table import Node, element_type
from tilefit.ir.dtypes import F32, F64, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ops.builder import builder, fail
from tilefit.ops.elementwise import convert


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


def stashed(node: Node, x: Tensor) -> Tensor:
    """`x`, in f64 if `stash_type` asks for that. No sum is ever narrower than f32."""
    dtype = result_type(node, "stash_type", F32)
    if not dtype.is_float:
        fail(f"`stash_type` cannot be {dtype}")
    return convert(x, F64) if dtype is F64 else x


def result_type(node: Node, name: str, default: DType) -> DType:
    return default if node.get(name) is None else element_type(node.get(name), builder().location)
