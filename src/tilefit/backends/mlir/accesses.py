"""Loads that an indexing map can express, perhaps of a padded or sliced tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilefit.backends.mlir.function import FunctionBuilder
from tilefit.backends.mlir.spelling import is_affine
from tilefit.ir import index as ix
from tilefit.ir.dtypes import F8E8M0
from tilefit.ir.graph import Load, Tensor
from tilefit.ir.index import Axis, Index
from tilefit.ir.scalar import Const, Within
from tilefit.ir.term import find


class Access(NamedTuple):
    tensor: Tensor
    indices: tuple[Index, ...]


def _is_inside(index: Index, extent: Index) -> bool:
    return (isinstance(index, Axis) and index.extent == extent) or ix.in_range(index, extent)


def _fitted(function: FunctionBuilder, tensor: Tensor, indices: Sequence[Index]) -> Access:
    """A loop that indexes a dimension directly must be just as long."""
    sides = zip(indices, tensor.shape, strict=True)
    shape = tuple(index.extent if isinstance(index, Axis) else n for index, n in sides)
    if shape != tensor.shape:
        tensor = function.sliced(tensor, (0,) * tensor.rank, shape)
    return Access(tensor, tuple(indices))


def mapped(function: FunctionBuilder, load: Load, *, is_guarded: bool) -> Access | None:
    """A map's whole range must lie in the tensor. Without divisions, the loops reach its ends."""
    for index, extent in zip(load.indices, load.tensor.shape, strict=True):
        if not is_affine(index):
            return None
        if (is_guarded or find(ix.Division, index)) and not _is_inside(index, extent):
            return None
    return _fitted(function, load.tensor, load.indices)


def padded(function: FunctionBuilder, guard: Within) -> Access | None:
    """A guard that is just a border around the tensor."""
    load, fill = guard.value, guard.fill
    if not isinstance(load, Load) or not isinstance(fill, Const):
        return None
    tensor = load.tensor
    sides = list(zip(load.indices, tensor.shape, strict=True))
    if tensor.dtype.is_narrow and (str(fill.value) not in ("0", "0.0") or tensor.dtype is F8E8M0):
        return None
    if not set(sides).issuperset(guard.bounds) or not all(map(is_affine, load.indices)):
        return None
    low: list[Index] = []
    high: list[Index] = []
    for index, extent in sides:
        first, last = ix.bounds(index) if (index, extent) in guard.bounds else (0, -1)
        if not isinstance(first, int):
            return None
        if (index, extent) not in guard.bounds and not _is_inside(index, extent):
            return None
        low.append(max(-first, 0))
        high.append(0 if last == -1 else ix.maximum(last + 1 - extent, 0))
    whole = function.padded(tensor, tuple(low), tuple(high), fill.value)
    return _fitted(function, whole, [i + n for i, n in zip(load.indices, low, strict=True)])
