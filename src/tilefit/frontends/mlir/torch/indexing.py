"""aten ops that read and write at given indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilefit.frontends.mlir.dialects.slices import Slice
from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, number
from tilefit.frontends.mlir.torch.movement import slice_, wrapped_index
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, cast, index_value
from tilefit.ops import movement as ops
from tilefit.ops import serial
from tilefit.ops.builder import compute, fail, normalize_axis, replaced, require_at_most
from tilefit.ops.elementwise import broadcast_shapes, broadcast_to, convert

aten("index_select")(lambda op, x, axis, at: ops.take(x, ops.reshape(at, [at.size]), axis))
aten("gather")(lambda op, x, axis, at, *_: ops.take_along_axis(x, at, axis))
aten("embedding")(lambda op, table, at, *_: ops.take(table, at, 0))


class _Picks:
    """What tensors of indices pick from `x`, as in NumPy's advanced indexing."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: at for axis, at in enumerate(indices) if at is not None}
        if any(at.dtype is BOOL for at in given.values()):
            fail("indexing with a mask is not supported")
        picks = broadcast_shapes(*(at.shape for at in given.values()))
        self.x, self.indices = x, {axis: broadcast_to(at, picks) for axis, at in given.items()}
        # The picks take the place of adjacent axes, and otherwise come first.
        self.first = min(given) if max(given) - min(given) < len(given) else 0
        self.end = self.first + len(picks)
        kept = [extent for axis, extent in enumerate(x.shape) if axis not in given]
        self.shape = (*kept[: self.first], *picks, *kept[self.first :])

    def place(self, at: Sequence[Index]) -> list[Index]:
        picked, rest = at[self.first : self.end], iter((*at[: self.first], *at[self.end :]))
        return [
            ops.position(self.indices[axis], picked, extent) if axis in self.indices else next(rest)
            for axis, extent in enumerate(self.x.shape)
        ]


@aten("index.Tensor", "index.Tensor_hacked_twin", "_unsafe_index.Tensor")
def index(op: Op, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    picks = _Picks(x, indices)
    return compute(picks.shape, lambda *at: x[picks.place(at)], x.dtype)


def _replace(old: Scalar, new: Scalar) -> Scalar:
    return new


def _add(old: Scalar, new: Scalar) -> Scalar:
    return old | new if old.dtype is BOOL else old + new


@aten("index_put", "index_put.hacked_twin", "_unsafe_index_put.hacked_twin")
def index_put(op: Op, x: Tensor, indices: list[Any], values: Tensor, adds: bool) -> Tensor:
    picks = _Picks(x, indices)
    updates = broadcast_to(convert(values, x.dtype), picks.shape)

    def coordinates(*at: Index) -> list[Scalar]:
        return list(map(index_value, picks.place(at)))

    return serial.scatter(x, updates, updates.rank, coordinates, _add if adds else _replace)


def _scatter(
    combine: serial.Combine, op: Op, x: Tensor, axis: int, indices: Tensor, source: Any
) -> Tensor:
    axis, is_tensor = normalize_axis(axis, x.rank), isinstance(source, Tensor)
    for own, given in zip(indices.shape, source.shape, strict=True) if is_tensor else ():
        require_at_most(own, given, "there are more indices than updates")

    def update(*at: Index) -> Scalar:
        return number(source[at] if is_tensor else source, x.dtype)

    def coordinates(*at: Index) -> list[Scalar]:
        return [indices[at] if n == axis else index_value(step) for n, step in enumerate(at)]

    updates = compute(indices.shape, update, x.dtype)
    return serial.scatter(x, updates, updates.rank, coordinates, combine)


aten("scatter.src", "scatter.value")(partial(_scatter, _replace))
aten("scatter_add")(partial(_scatter, _add))


_REDUCTIONS: dict[str, serial.Combine] = {
    "sum": _add,
    "prod": Scalar.__mul__,
    "amax": partial(apply, "max"),
    "amin": partial(apply, "min"),
}


@aten("scatter_reduce.two")
def scatter_reduce(op: Op, x: Tensor, *operands: Any) -> Tensor:
    axis, indices, source, reduction, includes_self = operands
    if reduction not in _REDUCTIONS:
        fail(f"the reduction {reduction[:40]!r} is not supported")
    if not includes_self:
        neutral = {"sum": 0, "prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}
        x = _scatter(_replace, op, x, axis, indices, neutral[reduction])
    return _scatter(_REDUCTIONS[reduction], op, x, axis, indices, source)


@aten("slice_scatter")
def slice_scatter(
    op: Op, x: Tensor, part: Tensor, axis: int, start: Any, stop: Any, step: int
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    shape = slice_(op, x, axis, start, stop, step).shape
    extent = x.shape[axis]
    first = ix.clamp(wrapped_index(op.extent(0 if start is None else start), extent), 0, extent)
    offsets, strides = replaced([0] * x.rank, axis, first), replaced([1] * x.rank, axis, step)
    place = Slice(list(offsets), list(shape), list(strides), list(range(x.rank)))
    return place.write(x, convert(part, x.dtype))


@aten("select_scatter")
def select_scatter(op: Op, x: Tensor, part: Tensor, axis: int, at: Any) -> Tensor:
    first = wrapped_index(op.extent(at), x.shape[axis])
    return slice_scatter(op, x, ops.unsqueeze(part, [axis]), axis, first, first + 1, 1)


@aten("one_hot")
def one_hot(op: Op, x: Tensor, classes: Any) -> Tensor:
    if classes == -1:
        fail("the number of classes must be given")
    count = op.extent(classes)

    def element(*at: Index) -> Scalar:
        chosen = ops.checked_index(cast(x[at[:-1]], I64), count)
        return cast(apply("eq", index_value(chosen), index_value(at[-1])), I64)

    return compute((*x.shape, count), element)
