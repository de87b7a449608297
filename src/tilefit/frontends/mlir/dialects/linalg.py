"""linalg.generic, and the linalg ops that say little more than their maps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilefit.frontends.mlir.affine import ON_INDICES, affine_map
from tilefit.frontends.mlir.dialects.arith import FORMULAS, convert
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.mlir.types import Type
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, index_value
from tilefit.ops.builder import compute, fail, normalize_axes
from tilefit.ops.reductions import softmax
from tilefit.ops.structured import Body, IndexMap, structured


def indexing_maps(op: Op) -> tuple[int, list[IndexMap]]:
    """The number of loops, and each operand's map."""
    maps = [affine_map(text) for text in op.attribute("indexing_maps")]
    if len(maps) != len(op.operands):
        fail(f"it has {len(op.operands)} operands and {len(maps)} indexing maps")
    return maps[0].arguments, [partial(each, operations=ON_INDICES) for each in maps]


def picking(loops: Sequence[int]) -> IndexMap:
    return lambda indices: [indices[loop] for loop in loops]


def ins_and_outs(op: Op) -> tuple[list[Any], list[Tensor]]:
    count = len(op.operands) - op.result_count
    if (
        op.result_count == 0
        or count < 0
        or not all(isinstance(x, Tensor) for x in op.operands[count:])
    ):
        fail("it needs one result for each tensor in `outs`; buffers are not supported")
    return op.operands[:count], op.operands[count:]


def converted(op: Op, values: Sequence[Scalar]) -> list[Scalar]:
    """The first inputs, as values of the output's type."""
    is_signed = "unsigned" not in op.syntax.name + str(op.get("cast", ""))
    pairs = zip(values, op.types[: len(op.operands) - 1], strict=False)
    return [convert(value, own, output_type(op), is_signed=is_signed) for value, own in pairs]


def output_type(op: Op) -> Type:
    """As it is written, since a tensor does not know if its integers are of an odd width."""
    return op.types[len(op.operands) - 1]


def _body(op: Op) -> Body:
    def body(loops: Sequence[Index], values: list[Scalar]) -> Sequence[Scalar]:
        count = len(op.syntax.regions[0].arguments) if op.syntax.regions else 0
        return op.run(0, values[:count], loop=loops)

    return body


def _payload(op: Op, arrange: Any) -> Body:
    """The body, or the one op that stands for it."""
    if "payload" not in op.syntax.attributes:
        return _body(op)
    if op.get("payload") not in FORMULAS:
        fail(f"{op.get('payload')[:60]} is not supported as a short form; write the body out")
    formula = FORMULAS[op.get("payload")](output_type(op))
    return lambda _, values: [formula(*arrange(values))]


@lowers("linalg.generic")
def generic(op: Op) -> tuple[Tensor, ...]:
    return structured(*indexing_maps(op), *ins_and_outs(op), _body(op))


@lowers("linalg.index")
def index(op: Op) -> Scalar:
    return index_value((op.scope.loop or ())[op.attribute("dim")])


@lowers("linalg.map")
def map_(op: Op) -> tuple[Tensor, ...]:
    rank, body = op[-1].rank, _payload(op, lambda values: values[:-1])
    return structured(rank, [picking(range(rank))] * len(op.operands), *ins_and_outs(op), body)


@lowers("linalg.reduce")
def reduce(op: Op) -> tuple[Tensor, ...]:
    (inputs, outputs), rank = ins_and_outs(op), op[0].rank
    reduced = normalize_axes(op.integers("dimensions"), rank)
    kept = picking([loop for loop in range(rank) if loop not in reduced])
    maps = [picking(range(rank))] * len(inputs) + [kept] * len(outputs)
    return structured(rank, maps, inputs, outputs, _payload(op, reversed))


def _moved(op: Op, source: Sequence[int]) -> tuple[Tensor, ...]:
    """The input's axes are these of the output."""
    maps = [picking(source), picking(range(op[1].rank))]
    return structured(op[1].rank, maps, *ins_and_outs(op), lambda _, x: converted(op, x))


@lowers("linalg.fill")
def fill(op: Op) -> Tensor:
    value = op[0][()] if isinstance(op[0], Tensor) else op[0]
    return compute(op[1].shape, lambda *_: converted(op, [value])[0], op[1].dtype)


@lowers("linalg.copy")
def copy(op: Op) -> tuple[Tensor, ...]:
    return _moved(op, range(op[1].rank))


@lowers("linalg.transpose")
def transpose(op: Op) -> tuple[Tensor, ...]:
    return _moved(op, [op.integers("permutation").index(axis) for axis in range(op[1].rank)])


@lowers("linalg.broadcast")
def broadcast(op: Op) -> tuple[Tensor, ...]:
    return _moved(op, [axis for axis in range(op[1].rank) if axis not in op.integers("dimensions")])


@lowers("linalg.softmax", "iree_linalg_ext.softmax")
def softmax_(op: Op) -> Tensor:
    return softmax(op[0], [op.attribute("dimension")])
