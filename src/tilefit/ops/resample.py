"""Resampling along one axis, with coordinates as exact fractions."""

from __future__ import annotations

from dataclasses import dataclass

from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, clamp, floordiv, mod
from tilefit.ir.scalar import Scalar, cast, index_value
from tilefit.ops.builder import compute, replaced, require


@dataclass(frozen=True)
class Grid:
    """Sample `n`, of `count`, lies at `(n * step + offset) / unit` in the source."""

    count: Index
    step: Index
    offset: Index
    unit: Index


def _require_source(x: Tensor, axis: int, grid: Grid) -> Index:
    extent = x.shape[axis]
    require(clamp(1 - extent, 0, 1) * grid.count, "an empty axis cannot be resized")
    return extent


def sample_floor(x: Tensor, axis: int, grid: Grid) -> Tensor:
    last = _require_source(x, axis, grid) - 1

    def element(*at: Index) -> Scalar:
        position = floordiv(at[axis] * grid.step + grid.offset, grid.unit)
        return x[replaced(at, axis, clamp(position, 0, last))]

    return compute(replaced(x.shape, axis, grid.count), element, x.dtype)


def sample_linear(x: Tensor, axis: int, grid: Grid) -> Tensor:
    last = _require_source(x, axis, grid) - 1

    def element(*at: Index) -> Scalar:
        scaled = at[axis] * grid.step + grid.offset
        position = floordiv(scaled, grid.unit)
        low, high = (x[replaced(at, axis, clamp(position + n, 0, last))] for n in (0, 1))
        part, whole = (cast(index_value(n), low.dtype) for n in (mod(scaled, grid.unit), grid.unit))
        return low * (1 - part / whole) + high * (part / whole)

    return compute(replaced(x.shape, axis, grid.count), element, x.dtype)
