"""Strided parts of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilefit.frontends.mlir.table import Op, lowers, scalar_of
from tilefit.ir import index as ix
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import (
    Scalar,
    within,
)
from tilefit.ops.builder import compute, fail, require, require_at_most, require_equal, updated
from tilefit.ops.movement import checked_index, reshape


def _offset(
    op: Op, start: Scalar, size: Index, stride: Index, extent: Index, nonempty: Index
) -> Index:
    """Where a slice starts along one axis, once it is sure to lie inside or to be empty."""
    reach, first = (size - 1) * stride, op.known_index(start)
    if first is None:
        require_at_most(reach + 1, extent, "the slice is larger than the tensor")
        return checked_index(start, extent - reach)
    last = first + reach
    outside = ix.maximum(0, -first, -last, first + 1 - extent, last + 1 - extent)
    require(outside * nonempty, "the slice reaches outside the tensor")
    return first


def _kept_axes(sizes: Sequence[int], part: Sequence[int | None]) -> list[int]:
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        is_wanted = len(kept) < len(part) and part[len(kept)] == 1
        if size != 1 or is_wanted or len(part) == len(sizes):
            kept.append(axis)
    return kept


@dataclass(frozen=True)
class Slice:
    """Of a tensor. `kept` are the axes that the part has: unit axes may be left out."""

    offsets: list[Index]
    sizes: list[Index]
    strides: list[Index]
    kept: list[int]

    @staticmethod
    def of(op: Op, whole: Tensor, part: Sequence[int | None], dynamic: Iterator[Any]) -> Slice:
        starts, lengths, steps = (
            op.mixed(f"static_{n}", dynamic) for n in ("offsets", "sizes", "strides")
        )
        if {len(starts), len(lengths), len(steps)} != {whole.rank}:
            fail(f"it needs an offset, a size and a stride for each axis of {whole}")
        sizes, strides = list(map(op.extent, lengths)), list(map(op.extent, steps))
        axes = zip(starts, sizes, strides, whole.shape, strict=True)
        nonempty = ix.clamp(ix.minimum(1, *sizes), 0, 1)
        offsets = [_offset(op, *axis, nonempty) for axis in axes]
        return Slice(offsets, sizes, strides, _kept_axes(op.integers("static_sizes"), part))

    def read(self, whole: Tensor) -> Tensor:
        def element(*at: Index) -> Scalar:
            steps = dict(zip(self.kept, at, strict=True))
            places = enumerate(zip(self.offsets, self.strides, strict=True))
            return whole[[first + steps.get(axis, 0) * stride for axis, (first, stride) in places]]

        return compute([self.sizes[axis] for axis in self.kept], element, whole.dtype)

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        if part.dtype is not whole.dtype or not all(ix.at_most(0, n) for n in self.strides):
            fail(f"{part} cannot be inserted into {whole} with these strides")
        if part.rank != len(self.kept):
            fail(f"{part} and the slice differ in rank")
        for axis, extent in zip(self.kept, part.shape, strict=True):
            require_equal(
                self.sizes[axis], extent, "the slice and the inserted tensor differ in an extent"
            )
        if part.shape == whole.shape and all(first == 0 for first in self.offsets):
            return part

        def element(*at: Index) -> Scalar:
            distances = [index - first for index, first in zip(at, self.offsets, strict=True)]
            steps = list(map(ix.floordiv, distances, self.strides))
            on_stride = [(rest, 1) for rest in map(ix.mod, distances, self.strides)]
            bounds = [*zip(steps, self.sizes, strict=True), *on_stride]
            return within(bounds, part[[steps[axis] for axis in self.kept]], whole[at])

        def place(*at: Index) -> list[Index]:
            axes = zip(self.offsets, at, self.strides, strict=True)
            return [first + index * stride for first, index, stride in axes]

        extents = dict(zip(self.kept, part.shape, strict=True))
        shape = [extents.get(axis, 1) for axis in range(whole.rank)]
        spread = compute(shape, lambda *at: part[[at[axis] for axis in self.kept]], part.dtype)
        return updated(whole, spread, place, element)


@lowers("tensor.extract_slice", takes="tensor scalar*")
def extract_slice(op: Op) -> Tensor:
    return Slice.of(op, op[0], op.type.shape, iter(op.operands[1:])).read(op[0])


@lowers("tensor.insert_slice", takes="tensor tensor scalar*")
def insert_slice(op: Op) -> Tensor:
    return Slice.of(op, op[1], op.operand_type(0).shape, iter(op.operands[2:])).write(op[1], op[0])


def _block(op: Op, whole: Tensor, starts: Sequence[Scalar], sizes: Sequence[Index]) -> Slice:
    if not len(starts) == len(sizes) == whole.rank:
        fail(f"it needs a start and a length for each axis of {whole}")
    nonempty = ix.clamp(ix.minimum(1, *sizes), 0, 1)
    axes = zip(starts, sizes, whole.shape, strict=True)
    offsets = [_offset(op, scalar_of(I64, at), size, 1, n, nonempty) for at, size, n in axes]
    return Slice(offsets, list(sizes), [1] * whole.rank, list(range(whole.rank)))


@lowers("flow.tensor.update", takes="tensor tensor value*")
def update(op: Op) -> Tensor:
    part, whole = op[0], op[1]
    return _block(op, whole, op.operands[2 : 2 + whole.rank], part.shape).write(whole, part)


@lowers("flow.tensor.slice", takes="tensor scalar*")
def slice_(op: Op) -> Tensor:
    if "operandSegmentSizes" in op.syntax.attributes:
        fail("its generic form is not supported")
    whole, *numbers = op.operands
    sizes = list(map(op.extent, numbers[whole.rank : 2 * whole.rank]))
    return _block(op, whole, numbers[: whole.rank], sizes).read(whole)


@lowers("flow.tensor.reshape", takes="tensor scalar*")
def reshape_(op: Op) -> Tensor:
    sizes = op.operands[1 + op.operand_type(0).shape.count(None) :]
    return reshape(op[0], op.shape(op.type, sizes))
