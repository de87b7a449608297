"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.frontends.onnx.table import Node, TensorList, Value, lowers
from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL, I64
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, apply, const, index_value, select, within
from tilefit.ops import control, loops
from tilefit.ops.builder import (
    builder,
    compute,
    fail,
    normalize_axis,
    require,
    require_equal,
)
from tilefit.ops.elementwise import full
from tilefit.ops.movement import checked_index, flip, move_axis, narrow, reshape, stack
from tilefit.ops.shapes import only_value

_MOST_UNROLLED = 1024


class _MayStopEarlyError(Exception):
    pass


class _Packing:
    """Only tensors cross the host's steps, so a sequence goes as its items."""

    def __init__(self) -> None:
        self._model: Sequence[Value] | None = None

    def pack(self, values: Sequence[Value]) -> list[Tensor]:
        self._model = values if self._model is None else self._model
        if list(map(_form, values)) != list(map(_form, self._model)):
            fail("the number of values, a sequence's length or an optional's presence may vary")
        return [x for value in values for x in _tensors(value)]

    def unpack(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Tensors beyond those that were packed follow as they are."""
        rest, values = iter(tensors), list[Value]()
        for value in self._model or ():
            items = tuple(next(rest) for _ in _tensors(value))
            if isinstance(value, TensorList):
                values.append(TensorList(value.dtype, items))
            else:
                values.append(items[0] if items else None)
        return [*values, *rest]


def _tensors(value: Value) -> Sequence[Tensor]:
    return value.items if isinstance(value, TensorList) else [value] if value else []


def _form(value: Value) -> tuple[type, int]:
    return type(value), len(_tensors(value))


def _tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else fail("its graph must give a tensor there")


def _condition(value: Value) -> Scalar:
    if _tensor(value).dtype is not BOOL:
        fail(f"a condition must be i1, not {value}")
    return only_value(_tensor(value), "cond")


def _stored(value: Scalar) -> Tensor:
    return compute((), lambda: value)


@lowers("If", limit="Both branches give the same ranks, unless the condition follows from shapes")
def if_(node: Node) -> list[Value]:
    condition, packing = _condition(node[0]), _Packing()
    then, otherwise = node.get("then_branch"), node.get("else_branch")
    known = node.known.index(condition)
    if isinstance(known, int):
        return list((then if known else otherwise)())
    sides = (lambda: packing.pack(then()), lambda: packing.pack(otherwise()))
    try:
        return packing.unpack(control.branch(condition if known is None else known, *sides))
    except control.KindError:
        if known is None:
            raise
    # PyTorch exports `squeeze` so. Keep the branch for extents that are not small.
    usual = estimate(known)
    require(known - usual, "these extents change a rank; fix them with --shape")
    return list((then if usual else otherwise)())


def _round(
    node: Node, number: Scalar, carried: Sequence[Value]
) -> tuple[Scalar, Sequence[Value], list[Tensor]]:
    """Whether to go on, the carried values and the rows. A round runs only if the last said so."""
    body = node.get("body")
    shapes = [(1,) * rank for rank in (*body.ranks, 0, 0)[:2]]
    counter, condition = compute(shapes[0], lambda *_: number), full(shapes[1], 1, BOOL)
    with builder().in_loop():
        results = body(counter, condition, *carried)
    if len(results) <= len(carried):
        fail(f"its body gives {len(results)} values for a condition and {len(carried)} carried")
    rows = list(map(_tensor, results[1 + len(carried) :]))
    return _condition(results[0]), results[1 : 1 + len(carried)], rows


def _unrolled(node: Node, count: int, carried: Sequence[Value]) -> list[Value]:
    rounds = []
    for number in range(count):
        goes_on, carried, rows = _round(node, index_value(number), carried)
        rounds.append(rows)
        known = node.known.index(goes_on)
        if known == 0:
            break
        if known != 1:
            fail("a loop that carries a sequence must have a fixed number of rounds")
    return [*carried, *(stack(rows, 0) for rows in zip(*rounds, strict=True))]


@lowers("Loop", limit="Carried tensors keep their rank. A sequence grows only in a fixed count")
def loop(node: Node) -> list[Value]:
    initial, packing = node.inputs[2:], _Packing()
    most = only_value(node[0], "M") if node.optional(0) else const(I64.highest, I64)
    starts = _condition(node[1]) if node.optional(1) else const(1, BOOL)
    most = select(starts, apply("max", most, 0), 0)
    count = node.known.index(most)
    has_sequences = not all(isinstance(value, Tensor) for value in initial)
    if has_sequences and isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
        with builder().unrolling(count):
            return _unrolled(node, count, initial)
    first = packing.pack(initial)

    def step(number: Scalar, carried: Sequence[Tensor]) -> tuple[Scalar, list[Tensor]]:
        goes_on, values, rows = _round(node, number, packing.unpack(carried))
        return goes_on, [*packing.pack(values), *rows]

    def counted(number: Index, *carried: Tensor) -> list[Tensor]:
        goes_on, results = step(index_value(number), carried)
        if node.known.index(goes_on) != 1:
            raise _MayStopEarlyError
        return results

    def conditional(_: Tensor, number: Tensor, *carried: Tensor) -> list[Tensor]:
        goes_on, results = step(number[()], carried)
        following = number[()] + 1
        return [_stored(goes_on & (following < most)), _stored(following), *results]

    # A counted loop needs no test in each round, and its counter can serve as an index.
    try:
        types = loops.infer_types(first, lambda *xs: counted(builder().new_symbol(), *xs))
    except _MayStopEarlyError:
        state = [_stored(most > 0), full((), 0, I64), *first]
        return packing.unpack(loops.while_true(state, conditional)[2:])
    if not node.optional(0) or (count is not None and ix.at_most(ix.MAX_DYNAMIC_EXTENT + 1, count)):
        fail("the loop has no end")
    return packing.unpack(loops.for_each(node.sizes([most])[0], first, counted, types))


def _flags(node: Node, name: str, count: int) -> Sequence[int]:
    flags: Sequence[int] = node.get(name) or [0] * count
    return flags if len(flags) == count else fail(f"`{name}` must have {count} elements")


def _slice(x: Tensor, at: Index) -> Tensor:
    return compute(x.shape[1:], lambda *rest: x[(at, *rest)], x.dtype)


def _scan(
    node: Node, state: Sequence[Tensor], inputs: Sequence[Tensor], backwards: Sequence[int]
) -> list[Tensor]:
    """Along axis 0 of the inputs."""
    count = inputs[0].shape[0]
    for x in inputs:
        require_equal(count, x.shape[0], "the scanned inputs differ in length")

    def step(number: Index, *carried: Tensor) -> list[Tensor]:
        places = (count - 1 - number if flag else number for flag in backwards)
        with builder().in_loop():
            results = node.get("body")(*carried, *map(_slice, inputs, places))
        if len(results) < len(carried):
            fail(f"its body gives {len(results)} values for a state of {len(carried)}")
        return list(map(_tensor, results))

    return loops.for_each(count, state, step)


def _scan_batches(node: Node, operands: list[Tensor], split: int) -> list[Tensor]:
    """Opset 8 scans along axis 1, for each index of axis 0 and to a length of its own."""
    lengths, backwards = node.optional(0), _flags(node, "directions", len(operands) - split)
    if any(x.rank < (1 if n < split else 2) for n, x in enumerate(operands)):
        fail("an input lacks the batch axis or the sequence axis")
    batches, longest = operands[-1].shape[:2]
    for x in operands:
        require_equal(x.shape[0], batches, "the batch extents differ")
    for x in operands[split:]:
        require_equal(x.shape[1], longest, "the scanned inputs differ in length")
    if lengths:
        require_equal(lengths.size, batches, "the batch extents differ")

    def one(batch: Index) -> list[Tensor]:
        own, length = [_slice(x, batch) for x in operands], longest
        if lengths:
            given = checked_index(reshape(lengths, [batches])[batch], longest + 1)
            length = control.measure(index_value(given))
        inputs = [narrow(x, 0, 0, length) for x in own[split:]]
        results = _scan(node, own[:split], inputs, backwards)
        return [*results[:split], *map(padded, results[split:])]

    def padded(x: Tensor) -> Tensor:
        shape = (longest, *x.shape[1:])
        return compute(shape, lambda *at: within([(at[0], x.shape[0])], x[at], 0), x.dtype)

    return loops.for_each(batches, [], one)


@lowers("Scan")
def scan(node: Node) -> list[Tensor]:
    operands = [node[n] for n in range(node.opset < 9, len(node.inputs))]
    scanned = node.get("num_scan_inputs")
    if not 0 < scanned <= len(operands):
        fail(f"it cannot scan {scanned} of {len(operands)} inputs")
    split = len(operands) - scanned
    if node.opset < 9:
        return _scan_batches(node, operands, split)
    axes = zip(operands[split:], _flags(node, "scan_input_axes", scanned), strict=True)
    inputs = [move_axis(x, normalize_axis(axis, x.rank), 0) for x, axis in axes]
    results = _scan(node, operands[:split], inputs, _flags(node, "scan_input_directions", scanned))
    flags = (_flags(node, f"scan_output_{n}", len(results) - split) for n in ("directions", "axes"))
    return results[:split] + [
        move_axis(flip(x, 0) if is_backwards else x, 0, normalize_axis(axis, x.rank))
        for x, is_backwards, axis in zip(results[split:], *flags, strict=True)
    ]
