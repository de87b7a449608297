"""Operators on shapes, and those that move or make elements."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir import index as ix
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, as_index, cast, const, index_value, select
from tilefit.ops import movement as ops
from tilefit.ops.builder import compute, fail, normalize_axes, normalize_axis, require_equal
from tilefit.ops.elementwise import broadcast_shapes, broadcast_to, full


@lowers("Constant")
def constant_(node: Node) -> Tensor:
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray):
            return constant(value)
        if name.startswith(("value_int", "value_float")):
            return constant(np.array(value, np.int64 if "int" in name else np.float32))
    fail("only dense numeric values are supported")


@lowers("ConstantOfShape")
def constant_of_shape(node: Node) -> Tensor:
    value = node.get("value", np.zeros(1, np.float32))
    if value.size != 1:
        fail("`value` must have one element")
    return full(node.extents(0, "shape") or [], value.item(), constant(value).dtype)


@lowers("Shape")
def shape(node: Node) -> Tensor:
    extents = node[0].shape[node.get("start", 0) : node.get("end")]
    if all(isinstance(extent, int) for extent in extents):
        return constant(np.array(extents, np.int64))

    def element(at: Index) -> Scalar:
        result = index_value(extents[0])
        for position, extent in enumerate(extents[1:], 1):
            result = select(apply("eq", index_value(at), position), index_value(extent), result)
        return result

    return compute([len(extents)], element)


@lowers("Size")
def size(node: Node) -> Tensor:
    return compute((), lambda: index_value(node[0].size))


def _only(tensor: Tensor) -> Scalar:
    require_equal(tensor.size, 1, "an operand must have one element")
    return tensor[(0,) * tensor.rank]


@lowers("Range")
def range_(node: Node) -> Tensor:
    start, _, delta = map(_only, node.operands)
    count: Index
    if start.dtype.is_float:
        first, limit, step = (float(node.array(n, "a float range").item()) for n in range(3))
        if step == 0 or not math.isfinite((limit - first) / step):
            fail("the range has no end")
        count = max(math.ceil((limit - first) / step), 0)
    else:
        (begin,), (end,) = node.integers(0, "start") or [], node.integers(1, "limit") or []
        (step,) = node.numbers(2, "delta") or []
        if step == 0:
            fail("the range has no end")
        count = ix.maximum(ix.ceildiv((end - begin) * (1 if step > 0 else -1), abs(step)), 0)
        return compute([count], lambda at: cast(index_value(begin + at * step), start.dtype))
    dtype = node[0].dtype
    return compute([count], lambda at: start + cast(index_value(at), start.dtype) * delta, dtype)


def _completed(given: list[Scalar], x: Tensor, allows_zero: bool) -> list[Scalar]:
    """Reshape's rules for 0 and -1, on a shape that comes from data."""
    if not allows_zero:
        copies = zip(given, map(index_value, x.shape), strict=False)
        given = [select(apply("eq", n, 0), own, n) for n, own in copies] + given[x.rank :]
    # With one -1 among them, this is the product of the others. With two, it is negative.
    rest = -reduce(Scalar.__mul__, given)
    missing = select(rest < 0, -1, index_value(x.size) / rest)
    return [select(apply("eq", n, -1), missing, n) for n in given]


@lowers("Reshape")
def reshape(node: Node) -> Tensor:
    x, given = node[0], node.scalars(1, "shape") or []
    if any(as_index(value) is None for value in given):
        return ops.reshape(x, node.sizes(_completed(given, x, node.get("allowzero"))))
    extents = node.sizes(given)
    if not node.get("allowzero"):
        if 0 in extents[x.rank :]:
            fail(f"the shape {extents} copies an extent that {x} lacks")
        extents = [x.shape[at] if extent == 0 else extent for at, extent in enumerate(extents)]
    return ops.reshape(x, ops.complete_shape(extents, x.size))


@lowers("Flatten")
def flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return ops.reshape(x, [ix.product(x.shape[:axis]), ix.product(x.shape[axis:])])


@lowers("Squeeze")
def squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.numbers(1, "axes")
    if axes is None:
        if not isinstance(x.size, int):
            fail(f"without `axes` the rank depends on the extents of {x}; fix them with --shape")
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return ops.squeeze(x, axes)


@lowers("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    return ops.unsqueeze(node[0], node.numbers(1, "axes") or [])


@lowers("Transpose")
def transpose(node: Node) -> Tensor:
    return ops.transpose(node[0], node.get("perm", range(node[0].rank)[::-1]))


@lowers("Expand")
def expand(node: Node) -> Tensor:
    return broadcast_to(node[0], broadcast_shapes(node[0].shape, node.extents(1, "shape") or []))


@lowers("Tile")
def tile(node: Node) -> Tensor:
    return ops.tile(node[0], node.extents(1, "repeats") or [])


@lowers("Concat")
def concat(node: Node) -> Tensor:
    return ops.concatenate(node.operands, node.get("axis"))


@lowers("Slice")
def slice_(node: Node) -> Tensor:
    x, starts, ends = node[0], node.integers(1, "starts") or [], node.integers(2, "ends") or []
    axes = normalize_axes(node.numbers(3, "axes") or range(len(starts)), x.rank)
    steps = node.numbers(4, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        fail("`starts`, `ends`, `axes` and `steps` must be equally long, and no step zero")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = ops.slice_axis(x, axis, start, end, step)
    return x


@lowers("Split")
def split(node: Node) -> list[Tensor]:
    x = node[0]
    axis = normalize_axis(node.get("axis", 0), x.rank)
    lengths = node.extents(1, "split")
    if not lengths:
        count = max(node.get("num_outputs", node.output_count), 1)
        each = ix.ceildiv(x.shape[axis], count)
        lengths = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    return ops.split(x, axis, lengths)


@lowers("Pad")
def pad(node: Node) -> Tensor:
    x, pads = node[0], node.integers(1, "pads") or []
    axes = normalize_axes(node.numbers(3, "axes") or range(x.rank), x.rank)
    if len(pads) != 2 * len(axes):
        fail(f"{len(pads)} pads for {len(axes)} axes")
    before, after = (
        [side[axes.index(axis)] if axis in axes else 0 for axis in range(x.rank)]
        for side in (pads[: len(axes)], pads[len(axes) :])
    )
    given = node.optional(2)
    fill = _only(given) if given and given.size != 0 else const(node.get("value", 0), x.dtype)
    return ops.pad(x, before, after, node.get("mode", "constant"), fill)


def _indices(node: Node) -> Tensor:
    """Known indices are checked now, and a single one needs no look-up at run time."""
    array = node.known.array(node[1]) if ix.at_most(node[1].size, 1 << 16) else None
    return node[1] if array is None else constant(array)


@lowers("Gather")
def gather(node: Node) -> Tensor:
    return ops.take(node[0], _indices(node), node.get("axis", 0))


@lowers("GatherElements")
def gather_elements(node: Node) -> Tensor:
    return ops.take_along_axis(node[0], _indices(node), node.get("axis", 0))


@lowers("GatherND")
def gather_nd(node: Node) -> Tensor:
    return ops.take_nd(node[0], node[1], node.get("batch_dims", 0))


@lowers("Trilu")
def trilu(node: Node) -> Tensor:
    shift = _only(node[1]) if node.optional(1) else const(0, I64)
    return ops.triangle(node[0], shift, upper=bool(node.get("upper", 1)))


def _image_and_block(node: Node) -> tuple[ix.Shape, int]:
    if node[0].rank != 4 or node.get("blocksize") < 1:
        fail(f"it needs rank 4 and a positive block size, not {node[0]}, {node.get('blocksize')}")
    return node[0].shape, node.get("blocksize")


@lowers("DepthToSpace")
def depth_to_space(node: Node) -> Tensor:
    (batch, depth, height, width), block = _image_and_block(node)
    depth //= block * block
    parts: ix.Shape
    if node.get("mode") == "CRD":
        parts, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    else:
        parts, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    moved = ops.transpose(ops.reshape(node[0], (batch, *parts, height, width)), order)
    return ops.reshape(moved, (batch, depth, height * block, width * block))


@lowers("SpaceToDepth")
def space_to_depth(node: Node) -> Tensor:
    (batch, depth, height, width), block = _image_and_block(node)
    height, width = height // block, width // block
    parts = ops.reshape(node[0], (batch, depth, height, block, width, block))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return ops.reshape(ops.transpose(parts, order), (batch, depth * block * block, height, width))
