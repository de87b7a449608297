"""aten ops that move elements."""

from __future__ import annotations

from typing import Any

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, number, promoted, result_type
from tilefit.ir import index as ix
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar
from tilefit.ops import movement as ops
from tilefit.ops.builder import compute, fail, normalize_axes, normalize_axis, replaced, require
from tilefit.ops.elementwise import broadcast_to, convert
from tilefit.ops.windows import Window


@aten("view", "reshape", "_unsafe_view", "_reshape_alias", "view_copy")
def view(op: Op, x: Tensor, sizes: list[Any], *_: Any) -> Tensor:
    return ops.reshape(x, ops.complete_shape(list(map(op.extent, sizes)), x.size))


@aten("flatten.using_ints", "torch.prims.collapse")
def flatten(op: Op, x: Tensor, first: int, last: int) -> Tensor:
    first, last = (normalize_axis(axis, max(x.rank, 1)) for axis in (first, last))
    joined = ix.product(x.shape[first : last + 1])
    return ops.reshape(x, (*x.shape[:first], joined, *x.shape[last + 1 :]))


@aten("unflatten.int")
def unflatten(op: Op, x: Tensor, axis: int, sizes: list[Any]) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    parts = ops.complete_shape(list(map(op.extent, sizes)), x.shape[axis])
    return ops.reshape(x, replaced(x.shape, axis, *parts))


@aten("torch.prims.split_dim")
def split_dim(op: Op, x: Tensor, axis: int, outer: Any) -> Tensor:
    return unflatten(op, x, axis, [outer, -1])


@aten("squeeze.dim", "squeeze.dims", "squeeze", "torch.prims.squeeze")
def squeeze(op: Op, x: Tensor, axes: Any = None) -> Tensor:
    axes = range(x.rank) if axes is None else axes if isinstance(axes, list) else [axes]
    declared = op.type.extents
    may_be_one = declared is not None and len(declared) == x.rank - len(axes)
    return ops.squeeze(x, [axis for axis in axes if x.rank and (may_be_one or x.shape[axis] == 1)])


aten("unsqueeze")(lambda op, x, axis: ops.unsqueeze(x, [axis]))
aten("permute")(lambda op, x, order: ops.transpose(x, [normalize_axis(a, x.rank) for a in order]))
aten("t", "numpy_T")(lambda op, x: ops.transpose(x, range(x.rank)[::-1]))
aten("expand_as")(lambda op, x, other: broadcast_to(x, other.shape))


@aten("transpose.int")
def transpose(op: Op, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@aten("expand", "broadcast_to")
def expand(op: Op, x: Tensor, sizes: list[Any], *_: Any) -> Tensor:
    own = (*(1,) * (len(sizes) - x.rank), *x.shape)
    shape = [n if size == -1 else op.extent(size) for size, n in zip(sizes, own, strict=True)]
    return broadcast_to(x, shape)


@aten("repeat")
def repeat(op: Op, x: Tensor, counts: list[Any]) -> Tensor:
    return ops.tile(ops.unsqueeze(x, range(len(counts) - x.rank)), list(map(op.extent, counts)))


@aten("slice.Tensor")
def slice_(op: Op, x: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if step < 1:
        fail("the step must be positive")
    start, stop = 0 if start is None else start, x.shape[axis] if stop is None else stop
    return ops.slice_axis(x, axis, op.extent(start), op.extent(stop), step)


def wrapped_index(at: Index, extent: Index) -> Index:
    """A negative index counts from the back."""
    return at + extent * ix.clamp(-at, 0, 1)


@aten("select.int")
def select_(op: Op, x: Tensor, axis: int, at: Any) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    at = wrapped_index(op.extent(at), extent)
    require(ix.maximum(0, -at, at + 1 - extent), "the index is out of range", at, extent)
    return ops.squeeze(ops.narrow(x, axis, at, 1), [axis])


@aten("split_with_sizes", "split.sizes")
def split_with_sizes(op: Op, x: Tensor, sizes: list[Any], axis: int) -> list[Tensor]:
    return ops.split(x, normalize_axis(axis, x.rank), list(map(op.extent, sizes)))


@aten("split.Tensor")
def split(op: Op, x: Tensor, size: int, axis: int) -> list[Tensor]:
    extent = x.shape[axis]
    if not isinstance(extent, int):
        fail("the number of parts depends on a dynamic extent; fix that with --shape")
    return split_with_sizes(op, x, [min(size, extent - at) for at in range(0, extent, size)], axis)


aten("chunk")(lambda op, x, count, axis: split(op, x, -(-x.shape[axis] // count), axis))
aten("unbind.int")(lambda op, x, axis: [select_(op, x, axis, at) for at in range(x.shape[axis])])


@aten("cat")
def cat(op: Op, parts: list[Tensor], axis: int) -> Tensor:
    dtype = result_type(op, promoted(*parts))
    parts = [part for part in parts if part.shape != (0,)] or parts  # PyTorch skips these
    return ops.concatenate([convert(part, dtype) for part in parts], axis)


aten("stack")(lambda op, parts, axis: cat(op, [ops.unsqueeze(x, [axis]) for x in parts], axis))


@aten("flip")
def flip(op: Op, x: Tensor, axes: list[int]) -> Tensor:
    for axis in (normalize_axis(axis, x.rank) for axis in axes):
        x = ops.flip(x, axis)
    return x


@aten("diagonal")
def diagonal(op: Op, x: Tensor, shift: int, first: int, second: int) -> Tensor:
    axes = normalize_axes([first, second], x.rank)
    starts = dict(zip(axes, (max(-shift, 0), max(shift, 0)), strict=True))
    length = ix.maximum(ix.minimum(*(x.shape[axis] - starts[axis] for axis in axes)), 0)
    kept = [axis for axis in range(x.rank) if axis not in axes]

    def element(*at: Index) -> Scalar:
        places = dict(zip(kept, at, strict=False)) | {axis: at[-1] + starts[axis] for axis in axes}
        return x[[places[axis] for axis in range(x.rank)]]

    return compute([*(x.shape[axis] for axis in kept), length], element, x.dtype)


@aten("unfold")
def unfold(op: Op, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if step < 1:
        fail("the step must be positive")
    axis, window = normalize_axis(axis, x.rank), Window(size, step)

    def element(*at: Index) -> Scalar:
        return x[replaced(at[:-1], axis, window.position(at[axis], at[-1]))]

    return compute((*replaced(x.shape, axis, window.count(x.shape[axis])), size), element, x.dtype)


@aten("roll")
def roll(op: Op, x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    if not axes:
        return ops.reshape(roll(op, ops.reshape(x, [x.size]), shifts, [0]), x.shape)

    def element(*at: Index) -> Scalar:
        source = list(at)
        for axis, shift in zip(axes, shifts, strict=True):
            source[axis] = ix.mod(source[axis] - op.extent(shift), x.shape[axis])
        return x[source]

    return compute(x.shape, element, x.dtype)


@aten("pad")
def pad(op: Op, x: Tensor, amounts: list[Any], mode: str, value: Any = None) -> Tensor:
    sides = [op.extent(amount) for amount in amounts] + [0] * (2 * x.rank - len(amounts))
    ours = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    before, after = sides[-2::-2], sides[::-2]  # PyTorch lists pairs, from the last axis back
    return ops.pad(x, before, after, ours, number(0 if value is None else value, x.dtype))


aten("constant_pad_nd")(lambda op, x, amounts, value: pad(op, x, amounts, "constant", value))
aten(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda op, x, n: pad(op, x, n, "reflect"))
aten(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda op, x, n: pad(op, x, n, "replicate"))
aten("triu")(lambda op, x, shift: ops.triangle(x, number(shift, I64), upper=True))
aten("tril")(lambda op, x, shift: ops.triangle(x, number(shift, I64), upper=False))
