"""The tensor dialect, with packing and unpacking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefit.frontends.mlir.syntax import DYNAMIC
from tilefit.frontends.mlir.table import Op, check_type, lowers
from tilefit.ir import index as ix
from tilefit.ir.address import axes_in, linearize
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Compute, Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import (
    Bound,
    Dynamic,
    Scalar,
    apply,
    cast,
    const,
    index_value,
    select,
    within,
)
from tilefit.ir.term import find
from tilefit.ops import movement
from tilefit.ops.builder import compute, fail, require, require_at_most, require_equal
from tilefit.ops.movement import checked_index
from tilefit.reference.interpreter import run_node

_MOST_VERIFIED_POINTS = 1 << 20


def _matches_exactly(value: Scalar, index: Index) -> bool:
    """An index that went through floats was worked out in fractions. See that it rounded alike."""
    if not any(term.dtype.is_float for term in find(Scalar, value)):
        return True
    axes = tuple(sorted(axes_in(value), key=str))
    equal = apply("eq", value, index_value(index))
    node = Compute(Tensor(equal.dtype, tuple(axis.extent for axis in axes)), axes, axes, equal, ())
    is_small = node.is_static and ix.at_most(node.result.size, _MOST_VERIFIED_POINTS)
    if not is_small or any(operand.data is None for operand in node.operands):
        return False
    return bool(np.all(run_node(node, {}, {})))


def position(op: Op, value: Scalar, extent: Index) -> Index:
    """An index into `extent`: affine where it is surely in range, and otherwise checked."""
    value = cast(value, I64)
    known = op.known_index(value)
    if known is not None and _matches_exactly(value, known):
        value = index_value(known)
    if op.scope.loop is None or extent == 0:
        require(ix.clamp(1 - extent, 0, 1), "an index is out of range")
    return checked_index(value, extent)


@lowers("tensor.empty", "bufferization.alloc_tensor")
def empty(op: Op) -> Tensor:
    return op.uninitialized(op.shape(op.type, op.operands), op.type.dtype)


@lowers("tensor.dim")
def dim(op: Op) -> Scalar:
    axis = op.known_index(op[1])
    if not isinstance(axis, int) or not 0 <= axis < op[0].rank:
        fail(f"the axis must be a constant from 0 to below {op[0].rank}")
    return index_value(op[0].shape[axis])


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
    value, x = op[0], op[1]
    place = _positions(op, x, op.operands[2:])
    return compute(
        x.shape,
        lambda *at: within([(i - p, 1) for i, p in zip(at, place, strict=True)], value, x[at]),
        x.dtype,
    )


@lowers("tensor.splat", "flow.tensor.splat")
def splat(op: Op) -> Tensor:
    return compute(op.shape(op.type, op.operands[1:]), lambda *_: op[0], op.type.dtype)


@lowers("tensor.from_elements")
def from_elements(op: Op) -> Tensor:
    shape = op.shape(op.type, [])
    require_equal(ix.product(shape), len(op.operands), "the element counts differ")

    def choose(at: Scalar, first: int, end: int) -> Scalar:
        if end - first <= 1:
            return op[first] if op.operands else const(0, op.type.dtype)
        middle = (first + end) // 2
        return select(at < middle, choose(at, first, middle), choose(at, middle, end))

    return compute(
        shape,
        lambda *at: choose(index_value(linearize(at, shape)), 0, len(op.operands)),
        op.type.dtype,
    )


def _generated(op: Op, at: Sequence[Index]) -> Scalar:
    (value,) = op.run(0, list(map(index_value, at)), loop=at)
    assert isinstance(value, Scalar)
    return value


@lowers("tensor.generate")
def generate(op: Op) -> Tensor:
    return compute(op.shape(op.type, op.operands), lambda *at: _generated(op, at), op.type.dtype)


@lowers("tensor.pad")
def pad(op: Op) -> Tensor:
    x, dynamic = op[0], iter(op.operands[1:])
    low, high = (
        list(map(op.extent, op.mixed(name, dynamic))) for name in ("static_low", "static_high")
    )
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
    groups = op.attribute("reassociation")
    return movement.reshape(
        op[0], [ix.product(op[0].shape[axis] for axis in group) for group in groups]
    )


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
            shape[open_axes[0]] = ix.floordiv(
                extent, ix.product(declared[a] or 0 for a in group if a not in open_axes)
            )
    if any(extent is None for extent in shape):
        fail("without `output_shape`, a group can have only one dynamic extent")
    return movement.reshape(x, list(map(op.extent, shape)))


@lowers("tensor.reshape")
def reshape(op: Op) -> Tensor:
    extents = enumerate(op.type.shape)
    return movement.reshape(
        op[0], [op.extent(cast(op[1][axis], I64)) if n is None else n for axis, n in extents]
    )


@dataclass(frozen=True)
class Slice:
    """Of a tensor. `kept` are the axes that the part has: unit axes may be left out."""

    offsets: list[Index]
    sizes: list[Index]
    strides: list[Index]
    kept: list[int]

    @staticmethod
    def of(op: Op, whole: Tensor, part: Sequence[Any], dynamic: Iterator[Any]) -> Slice:
        starts, lengths, steps = (
            op.mixed(f"static_{n}", dynamic) for n in ("offsets", "sizes", "strides")
        )
        sizes, strides = list(map(op.extent, lengths)), list(map(op.extent, steps))
        offsets = []
        for start, size, stride, extent in zip(starts, sizes, strides, whole.shape, strict=True):
            reach, known = (size - 1) * stride, op.known_index(start)
            if known is None:
                require_at_most(reach + 1, extent, "the slice is larger than the tensor")
                known = checked_index(start, extent - reach)
            else:
                outside = ix.maximum(
                    0, -known, -known - reach, known + 1 - extent, known + reach + 1 - extent
                )
                require(outside * ix.clamp(size, 0, 1), "the slice reaches outside the tensor")
            offsets.append(known)
        kept: list[int] = []
        for axis, size in enumerate(op.integers("static_sizes")):
            if (
                size != 1
                or (len(kept) < len(part) and part[len(kept)] == 1)
                or len(part) == len(sizes)
            ):
                kept.append(axis)
        return Slice(offsets, sizes, strides, kept)

    def read(self, whole: Tensor) -> Tensor:
        def element(*at: Index) -> Scalar:
            steps = dict(zip(self.kept, at, strict=True))
            places = enumerate(zip(self.offsets, self.strides, strict=True))
            return whole[
                [offset + steps.get(axis, 0) * stride for axis, (offset, stride) in places]
            ]

        return compute([self.sizes[axis] for axis in self.kept], element, whole.dtype)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        if part.dtype is not whole.dtype or not all(ix.at_most(0, n) for n in self.strides):
            fail(f"{part} cannot be inserted into {whole} with these strides")
        for axis, extent in zip(self.kept, part.shape, strict=True):
            require_equal(
                self.sizes[axis], extent, "the slice and the inserted tensor differ in an extent"
            )

        def element(*at: Index) -> Scalar:
            moves = [
                (i - offset, n) for i, offset, n in zip(at, self.offsets, self.strides, strict=True)
            ]
            steps = [ix.floordiv(*move) for move in moves]
            bounds = [*zip(steps, self.sizes, strict=True), *((ix.mod(*move), 1) for move in moves)]
            return within(bounds, part[[steps[axis] for axis in self.kept]], whole[at])

        return compute(whole.shape, element, whole.dtype)


@lowers("tensor.extract_slice")
def extract_slice(op: Op) -> Tensor:
    return Slice.of(op, op[0], op.type.shape, iter(op.operands[1:])).read(op[0])


@lowers("tensor.insert_slice")
def insert_slice(op: Op) -> Tensor:
    return Slice.of(op, op[1], op.types[0].shape, iter(op.operands[2:])).write(op[1], op[0])


def _tiling(op: Op, plain: Tensor, packed: Tensor) -> tuple[list[int], dict[int, Index]]:
    """The order of the outer axes, and the tile size of each axis that has one."""
    order = op.integers("outer_dims_perm") if op.get("outer_dims_perm") else list(range(plain.rank))
    tiles = dict(zip(op.integers("inner_dims_pos"), packed.shape[plain.rank :], strict=True))
    if sorted(order) != list(range(plain.rank)) or not set(tiles) <= set(order):
        fail(f"the axes do not suit {plain}")
    for axis, count in zip(order, packed.shape, strict=False):
        require_at_most(
            plain.shape[axis], count * tiles.get(axis, 1), "the tiles do not cover the tensor"
        )
    return order, tiles


@lowers("linalg.pack")
def pack(op: Op) -> Tensor:
    x, packed = op[0], op[1]
    order, tiles = _tiling(op, x, packed)
    dynamic_tiles = op.integers("static_inner_tiles", "inner_tiles").count(DYNAMIC)
    fill = op[2] if len(op.operands) > 2 + dynamic_tiles else 0

    def element(*at: Index) -> Scalar:
        inner = dict(zip(tiles, at[x.rank :], strict=True))
        source = [at[order.index(a)] * tiles.get(a, 1) + inner.get(a, 0) for a in range(x.rank)]
        return within(zip(source, x.shape, strict=True), x[source], fill)

    return compute(packed.shape, element, x.dtype)


@lowers("linalg.unpack")
def unpack(op: Op) -> Tensor:
    packed, plain = op[0], op[1]
    order, tiles = _tiling(op, plain, packed)

    def element(*at: Index) -> Scalar:
        outer = (ix.floordiv(at[axis], tiles.get(axis, 1)) for axis in order)
        return packed[[*outer, *(ix.mod(at[axis], size) for axis, size in tiles.items())]]

    return compute(plain.shape, element, packed.dtype)
