"""Sequences whose length is known, and optionals, which are their value or else None."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.frontends.onnx.table import Node, TensorList, Value, element_type, lowers
from tilefit.ir.dtypes import BOOL, I64
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import index_value
from tilefit.ops import movement as ops
from tilefit.ops.builder import builder, fail, normalize_axis
from tilefit.ops.control import switch
from tilefit.ops.elementwise import full
from tilefit.ops.shapes import only_value

_FIXED_LENGTH = "The sequence's length must be known when compiling"
_MOST_ITEMS = 4096


def _sequence(node: Node) -> TensorList:
    value = node.inputs[0]
    return value if isinstance(value, TensorList) else fail("input 0 must be a sequence")


def _of(items: Sequence[Value]) -> TensorList:
    tensors = tuple(item for item in items if isinstance(item, Tensor))
    if len(tensors) < len(items) or len({x.dtype for x in tensors}) != 1:
        fail("the items of a sequence must be tensors with one element type")
    return TensorList(tensors[0].dtype, tensors)


def _place(node: Node, position: int, last: int) -> int:
    """A constant position, which counts from the back if it is negative. The default is `last`."""
    count = len(_sequence(node).items)
    given = node.numbers(position, "position") or [last]
    if len(given) != 1 or not -count <= given[0] <= last or last < 0:
        fail(f"position {given[0]} is out of range for a sequence of {count}")
    return given[0] + count if given[0] < 0 else given[0]


@lowers("Identity")
def identity(node: Node) -> list[Value]:
    return [node.inputs[0]]


@lowers("SequenceEmpty")
def sequence_empty(node: Node) -> TensorList:
    return TensorList(element_type(node.get("dtype", 1), builder().location), ())


@lowers("SequenceConstruct")
def sequence_construct(node: Node) -> TensorList:
    return _of(node.inputs)


@lowers("SequenceLength")
def sequence_length(node: Node) -> Tensor:
    return full((), len(_sequence(node).items), I64)


@lowers("SequenceAt")
def sequence_at(node: Node) -> Tensor:
    items = _sequence(node).items
    if isinstance(node.known.index(only_value(node[1], "position")), int) or not items:
        return items[_place(node, 1, len(items) - 1)]
    choice = index_value(ops.position(node[1], (0,) * node[1].rank, len(items)))
    return switch(choice, lambda number: [items[number]], len(items))[0]


@lowers("SequenceInsert", limit="`position` is a constant")
def sequence_insert(node: Node) -> TensorList:
    items = _sequence(node).items
    place = _place(node, 2, len(items))
    return _of([*items[:place], node[1], *items[place:]])


@lowers("SequenceErase", limit="`position` is a constant")
def sequence_erase(node: Node) -> TensorList:
    items = _sequence(node).items
    place = _place(node, 1, len(items) - 1)
    return TensorList(_sequence(node).dtype, items[:place] + items[place + 1 :])


@lowers("SplitToSequence", limit=_FIXED_LENGTH)
def split_to_sequence(node: Node) -> TensorList:
    x, given = node[0], node.optional(1)
    axis = normalize_axis(node.get("axis", 0), x.rank)
    extent = x.shape[axis]
    lengths = node.extents(1, "split") or [] if given else [1]
    if not given or given.rank == 0:
        (each,) = lengths
        if not isinstance(extent, int) or not isinstance(each, int):
            fail("the number of parts is dynamic, and must not be; fix the extent with --shape")
        if each < 1 or extent > each * _MOST_ITEMS:
            fail(f"an extent of {extent} cannot be split into a sequence of parts of {each}")
        lengths = [min(each, extent - start) for start in range(0, extent, each)]
    parts = ops.split(x, axis, lengths)
    if not given and not node.get("keepdims", 1):
        parts = [ops.squeeze(part, [axis]) for part in parts]
    return TensorList(x.dtype, tuple(parts))


@lowers("ConcatFromSequence")
def concat_from_sequence(node: Node) -> Tensor:
    items = _sequence(node).items or fail("the sequence is empty")
    return (ops.stack if node.get("new_axis") else ops.concatenate)(items, node.get("axis"))


@lowers("SequenceMap")
def sequence_map(node: Node) -> list[Value]:
    count = len(_sequence(node).items) or fail("the sequence is empty")
    columns = [x.items if isinstance(x, TensorList) else [x] * count for x in node.inputs]
    if any(len(column) != count for column in columns):
        fail("the sequences differ in length")
    rounds = [node.get("body")(*row) for row in zip(*columns, strict=True)]
    return [_of(results) for results in zip(*rounds, strict=True)]


@lowers("Optional")
def optional(node: Node) -> list[Value]:
    return [next(iter(node.inputs), None)]


@lowers("OptionalHasElement")
def optional_has_element(node: Node) -> Tensor:
    return full((), next(iter(node.inputs), None) is not None, BOOL)


@lowers("OptionalGetElement")
def optional_get_element(node: Node) -> list[Value]:
    return [node.inputs[0] or fail("the optional is empty")]
