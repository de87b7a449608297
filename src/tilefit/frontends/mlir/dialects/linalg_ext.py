"""The tm_tensor and iree_linalg_ext dialects: scan, scatter, sort and top-k."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from tilefit.frontends.mlir.dialects.linalg import ins_and_outs
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir.dtypes import I64
from tilefit.ir.graph import Load, Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Apply, Scalar, cast, index_value, within
from tilefit.ir.serial import Argument
from tilefit.ir.term import find, rewrite
from tilefit.ops import movement, serial
from tilefit.ops.builder import compute, fail, normalize_axis, require_at_most
from tilefit.ops.elementwise import convert, elementwise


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


def _sort_order(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """The keys that the body compares, and whether it puts the greatest first."""
    arguments = [Argument(n, operands[n // 2].dtype.compute) for n in range(2 * len(operands))]
    (test,) = op.run(0, arguments, loop=())
    is_negated = isinstance(test, Apply) and test.op == "not"
    test = test.operands[0] if is_negated else test
    swapped = {argument: arguments[n ^ 1] for n, argument in enumerate(arguments)}
    problem = "its body must order the two sides by one comparison"
    if not isinstance(test, Apply) or test.op not in ("lt", "le") or find(Load, test):
        fail(problem)
    left, right = test.operands
    sides = {argument.number % 2 for argument in find(Argument, left)}
    if len(sides) != 1 or rewrite(left, swapped.get) is not right:
        fail(problem)

    def key(*values: Scalar) -> Scalar:
        given = {argument: values[n // 2] for n, argument in enumerate(arguments)}
        return rewrite(left, given.get)

    return elementwise(key, *operands), (sides == {1}) != is_negated


@lowers(*_in_both("sort"))
def sort(op: Op) -> tuple[Tensor, ...]:
    (_, operands), axis = ins_and_outs(op), op.get("dimension", 0)
    keys, descending = _sort_order(op, operands)
    order = serial.sorted_positions(keys, axis, keys.shape[axis], descending=descending)
    return tuple(movement.take_along_axis(x, order, axis) for x in operands)


@lowers(*_in_both("topk"))
def top_k(op: Op) -> tuple[Tensor, Tensor]:
    """The outputs start as candidates, as they do when a top-k is split into several."""
    (inputs, (best, places)), x = ins_and_outs(op), op[0]
    axis = normalize_axis(op.attribute("dimension"), x.rank)
    numbers = compute(x.shape, lambda *at: cast(index_value(at[axis]), places.dtype))
    labels = convert(inputs[1], places.dtype) if len(inputs) > 1 else numbers
    if best not in op.scope.module.uninitialized:
        x = movement.concatenate([x, best], axis)
        labels = movement.concatenate([labels, places], axis)
    keys, descending = _sort_order(op, [x])
    order = serial.sorted_positions(keys, axis, best.shape[axis], descending=descending)
    return movement.take_along_axis(x, order, axis), movement.take_along_axis(labels, order, axis)
