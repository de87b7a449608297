"""The tensor dialect, but for slices and packing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilefit.frontends.mlir.dialects.guards import exact_range, keeps_inside
from tilefit.frontends.mlir.table import Op, check_type, lowers, scalar_of
from tilefit.ir import index as ix
from tilefit.ir.address import linearize, only_axes
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import (
    Bound,
    Dynamic,
    Scalar,
    cast,
    const,
    index_value,
    select,
    within,
)
from tilefit.ir.serial import Argument
from tilefit.ir.term import find
from tilefit.ops import movement
from tilefit.ops.builder import compute, fail, require, require_equal
from tilefit.ops.movement import checked_index


def _is_required(op: Op, index: Index, extent: Index) -> bool:
    """Where only dynamic extents can put an index out of range, a call checks that just once."""
    loops, ends = op.scope.loop, exact_range(index)
    if not loops or op.scope.condition is not None or ends is None:
        return False
    if not find(ix.Symbol, *ends, extent) or ix.in_range(index, extent):
        return False
    runs = ix.clamp(ix.minimum(1, *(loop.extent for loop in only_axes(loops))), 0, 1)
    beyond = ix.maximum(0, -ends[0], ends[1] + 1 - extent)
    require(beyond * runs, "an index is out of range")
    return True


def position(op: Op, value: Scalar, extent: Index) -> Index:
    """An index into `extent`: affine where it is surely in range, and otherwise checked."""
    if find(Argument, value):
        fail("an index that depends on an accumulator is not supported")
    value = cast(value, I64)
    known = op.known_index(value)
    if known is not None:
        if keeps_inside(op.scope.bounds, known, extent) or _is_required(op, known, extent):
            return known
        value = index_value(known)
    if op.scope.loop is None or extent == 0:
        require(ix.is_empty(extent), "an index is out of range")
    return checked_index(value, extent)


@lowers("tensor.empty", "bufferization.alloc_tensor")
def empty(op: Op) -> Tensor:
    return op.uninitialized(op.shape(op.type, op.operands), op.type.dtype)


@lowers("tensor.dim")
def dim(op: Op) -> Scalar:
    axis = op.known_index(op[1])
    if not isinstance(axis, int) or not 0 <= axis < op[0].rank:
        fail(f"the axis must be a constant from 0 to below {op[0].rank}")
    return index_value(op.scope.module.known.shape(op[0])[axis])


@lowers("tensor.rank")
def rank(op: Op) -> Scalar:
    return index_value(op[0].rank)


@lowers("tensor.cast")
def cast_(op: Op) -> Tensor:
    x: Tensor = op[0]
    check_type(x, op.type)
    fixed = op.type.extents or [None] * x.rank
    shape = [own if extent is None else extent for own, extent in zip(x.shape, fixed, strict=True)]
    return compute(shape, lambda *at: x[at], x.dtype)


def _positions(op: Op, x: Tensor, values: Sequence[Scalar]) -> list[Index]:
    return [position(op, value, extent) for value, extent in zip(values, x.shape, strict=True)]


@lowers("tensor.extract")
def extract(op: Op) -> Scalar:
    x: Tensor = op[0]
    # Where a dynamic axis is empty, even the index 0 of a failed check must not be read.
    nonempty: list[Bound] = [(0, extent) for extent in x.shape if op.scope.loop is not None]
    at = _positions(op, x, op.operands[1:])
    is_checked = bool(find(Dynamic, *at))
    return within(nonempty if is_checked else [], x[at], 0)


@lowers("tensor.insert")
def insert(op: Op) -> Tensor:
    value, x = scalar_of(op[1].dtype, op[0]), op[1]
    place = _positions(op, x, op.operands[2:])

    def element(*at: Index) -> Scalar:
        is_there = [(index - wanted, 1) for index, wanted in zip(at, place, strict=True)]
        return within(is_there, value, x[at])

    return compute(x.shape, element, x.dtype)


@lowers("tensor.splat", "flow.tensor.splat")
def splat(op: Op) -> Tensor:
    value = scalar_of(op.type.dtype, op[0])
    return compute(op.shape(op.type, op.operands[1:]), lambda *_: value, op.type.dtype)


@lowers("tensor.from_elements")
def from_elements(op: Op) -> Tensor:
    shape = op.shape(op.type, [])
    require_equal(ix.product(shape), len(op.operands), "the element counts differ")

    def choose(at: Scalar, first: int, end: int) -> Scalar:
        if end - first <= 1:
            return scalar_of(op.type.dtype, op[first]) if op.operands else const(0, op.type.dtype)
        middle = (first + end) // 2
        return select(at < middle, choose(at, first, middle), choose(at, middle, end))

    def element(*at: Index) -> Scalar:
        return choose(index_value(linearize(at, shape)), 0, len(op.operands))

    return compute(shape, element, op.type.dtype)


def _generated(op: Op, at: Sequence[Index]) -> Scalar:
    (value,) = op.run(0, list(map(index_value, at)), loop=at)
    return scalar_of(op.type.dtype, value)


@lowers("tensor.generate")
def generate(op: Op) -> Tensor:
    return compute(op.shape(op.type, op.operands), lambda *at: _generated(op, at), op.type.dtype)


@lowers("tensor.pad")
def pad(op: Op) -> Tensor:
    x, dynamic = op[0], iter(op.operands[1:])
    low = list(map(op.extent, op.mixed("static_low", dynamic)))
    high = list(map(op.extent, op.mixed("static_high", dynamic)))
    shape = [a + extent + b for a, extent, b in zip(low, x.shape, high, strict=True)]

    def element(*at: Index) -> Scalar:
        source = [index - amount for index, amount in zip(at, low, strict=True)]
        return within(zip(source, x.shape, strict=True), x[source], _generated(op, at))

    return compute(shape, element, x.dtype)


@lowers("tensor.concat")
def concat(op: Op) -> Tensor:
    if len({part.dtype for part in op.operands}) != 1:
        fail("the element types differ")
    return movement.concatenate(op.operands, op.attribute("dim"))


@lowers("tensor.collapse_shape")
def collapse_shape(op: Op) -> Tensor:
    x, groups = op[0], op.attribute("reassociation")
    return movement.reshape(x, [ix.product(x.shape[axis] for axis in group) for group in groups])


@lowers("tensor.expand_shape")
def expand_shape(op: Op) -> Tensor:
    x, declared = op[0], op.type.shape
    shape: list[Any] = list(declared)
    if op.get("static_output_shape") is not None:
        shape = op.mixed("static_output_shape", iter(op.operands[1:]))
    for extent, group in zip(x.shape, op.attribute("reassociation"), strict=True):
        # One open extent follows from the others, which keeps its relation to the source plain.
        open_axes = [axis for axis in group if declared[axis] is None]
        if len(open_axes) == 1:
            others = ix.product(declared[axis] or 0 for axis in group if axis not in open_axes)
            shape[open_axes[0]] = ix.floordiv(extent, others)
    if any(extent is None for extent in shape):
        fail("without `output_shape`, a group can have only one dynamic extent")
    return movement.reshape(x, list(map(op.extent, shape)))


@lowers("tensor.reshape")
def reshape(op: Op) -> Tensor:
    x, sizes = op.operands
    dynamic = [cast(sizes[axis], I64) for axis, n in enumerate(op.type.shape) if n is None]
    return movement.reshape(x, op.shape(op.type, dynamic))
