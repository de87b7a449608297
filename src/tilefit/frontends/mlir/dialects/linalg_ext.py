"""Scan, scatter and gather, of tm_tensor and iree_linalg_ext."""

from __future__ import annotations

from itertools import takewhile

from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Load, Tensor
from tilefit.ir.index import Index, is_empty
from tilefit.ir.scalar import Scalar, cast, index_value, within
from tilefit.ir.term import find
from tilefit.ops import movement, serial
from tilefit.ops.builder import (
    compute,
    fail,
    normalize_axis,
    replaced,
    require,
    require_at_most,
    require_equal,
)
from tilefit.ops.checks import checked_index, require_shape


def _in_both(name: str) -> tuple[str, str]:
    return f"tm_tensor.{name}", f"iree_linalg_ext.{name}"


def _combine(op: Op, first: Scalar, second: Scalar) -> Scalar:
    (result,) = op.body([first, second], 1, ())
    if result.dtype is not first.dtype or find(Load, result):
        fail("its body must give a value of its arguments' type, from them and constants alone")
    return result


@lowers(*_in_both("scan"), takes="tensor tensor tensor")
def scan(op: Op) -> tuple[Tensor, Tensor]:
    x, start = op[0], op[2]
    axis = normalize_axis(op.integer("dimension"), x.rank)
    require_shape(start, replaced(x.shape, axis), "accumulator")
    source = x if op.attribute("inclusive") else serial.shift(x, axis, lambda *at: start[at])
    result = serial.scan(source, axis, lambda old, new: _combine(op, old, new))
    last = x.shape[axis] - 1

    def final(*at: Index) -> Scalar:
        return within([(last, last + 1)], result[(*at[:axis], last, *at[axis:])], start[at])

    return result, compute(start.shape, final, x.dtype)


@lowers(*_in_both("scatter"), takes="tensor tensor tensor tensor?")
def scatter(op: Op) -> Tensor:
    """The first axes of the updates match those of the indices. The rest are a window."""
    if len(op.operands) != 3:
        fail("a mask is not supported")
    updates, indices, x = op.operands
    last = indices.shape[-1] if indices.rank else None
    whole_depth = range(last if isinstance(last, int) and last <= x.rank else 0)
    targets = op.integers("dimension_map") if op.get("dimension_map") else list(whole_depth)
    depth = len(targets)
    has_depth_axis = indices.rank > 1 and indices.shape[-1] == depth  # for one, it may be left out
    batch = indices.rank - has_depth_axis
    if not (targets and set(targets) <= set(range(x.rank)) and 0 <= updates.rank - batch <= x.rank):
        fail(f"{indices} and `dimension_map` do not place {updates} in {x}")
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


@lowers("iree_linalg_ext.gather", takes="tensor tensor tensor tensor?")
def gather(op: Op) -> Tensor:
    """The indices pick along the first axes of the source. The result has the rest whole."""
    if len(op.operands) != 3:
        fail("a mask is not supported")
    operands: list[Tensor] = op.operands
    (x, indices, output), targets = operands, op.integers("dimension_map")
    batch = output.rank - x.rank + len(targets)
    is_order = sorted(targets) == list(range(min(len(targets), x.rank)))
    if not is_order or batch < 0 or indices.rank - batch not in (0, 1):
        fail(f"{indices} and `dimension_map` do not pick {output} from {x}")
    has_depth_axis = indices.rank > batch
    require_equal(indices.shape[-1] if has_depth_axis else 1, len(targets), "index depths differ")
    limits = (*indices.shape[:batch], *x.shape[len(targets) :])
    for extent, limit in zip(output.shape, limits, strict=True):
        require_at_most(extent, limit, "the result is larger than what it is taken from")
    require(is_empty(x.size) * output.size, "it takes elements from an empty tensor")

    def element(*at: Index) -> Scalar:
        def coordinate(axis: int) -> Index:
            value = indices[(*at[:batch], *[targets.index(axis)] * has_depth_axis)]
            return checked_index(cast(value, I64), x.shape[axis])

        return x[(*map(coordinate, range(len(targets))), *at[batch:])]

    return compute(output.shape, element, x.dtype)
