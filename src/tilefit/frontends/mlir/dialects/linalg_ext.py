"""Scan and scatter, of tm_tensor and iree_linalg_ext."""

from __future__ import annotations

from itertools import takewhile

from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Load, Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, cast, index_value, within
from tilefit.ir.term import find
from tilefit.ops import movement, serial
from tilefit.ops.builder import compute, fail, normalize_axis, require_at_most


def _in_both(name: str) -> tuple[str, str]:
    return f"tm_tensor.{name}", f"iree_linalg_ext.{name}"


def _combine(op: Op, first: Scalar, second: Scalar) -> Scalar:
    (result,) = op.run(0, [first, second], loop=())
    if not isinstance(result, Scalar) or result.dtype is not first.dtype or find(Load, result):
        fail("its body must give a value of its arguments' type, from them and constants alone")
    return result


@lowers(*_in_both("scan"))
def scan(op: Op) -> tuple[Tensor, Tensor]:
    x, start = op[0], op[2]
    axis = normalize_axis(op.attribute("dimension"), x.rank)
    source = x if op.attribute("inclusive") else serial.shift(x, axis, lambda *at: start[at])
    result = serial.scan(source, axis, lambda old, new: _combine(op, old, new))
    last = x.shape[axis] - 1

    def final(*at: Index) -> Scalar:
        return within([(last, last + 1)], result[(*at[:axis], last, *at[axis:])], start[at])

    return result, compute(start.shape, final, x.dtype)


@lowers(*_in_both("scatter"))
def scatter(op: Op) -> Tensor:
    """The first axes of the updates match those of the indices. The rest are a window."""
    if len(op.operands) != 3:
        fail("a mask is not supported")
    updates, indices, x = op.operands
    depth = len(op.get("dimension_map") or [0] * indices.shape[-1])
    targets = op.integers("dimension_map") if op.get("dimension_map") else list(range(depth))
    has_depth_axis = indices.rank > 1 and indices.shape[-1] == depth  # for one, it may be left out
    batch = indices.rank - has_depth_axis
    for own, given in zip(updates.shape[:batch], indices.shape, strict=False):
        require_at_most(own, given, "there are more updates than indices")
    window = (*(1,) * (x.rank + batch - updates.rank), *updates.shape[batch:])
    updates = movement.reshape(updates, (*updates.shape[:batch], *window))
    covered = [axis not in targets and n == x.shape[axis] for axis, n in enumerate(window)]
    whole = len(list(takewhile(bool, reversed(covered))))  # these last axes are written as runs

    def coordinates(*at: Index) -> list[Scalar]:
        result = [index_value(step) for step in at[batch:]]
        for number, axis in enumerate(targets):
            result[axis] += cast(indices[(*at[:batch], *[number] * has_depth_axis)], I64)
        return result

    return serial.scatter(
        x, updates, updates.rank - whole, coordinates, lambda old, new: _combine(op, new, old)
    )
