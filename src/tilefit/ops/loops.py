"""Loops that work out their own types, let carried tensors grow, and stack rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tilefit.ir import index as ix
from tilefit.ir.dtypes import BOOL
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Symbol
from tilefit.ir.scalar import index_value
from tilefit.ir.term import find
from tilefit.ops import control
from tilefit.ops.builder import builder, compute, require
from tilefit.ops.control import Body, Kind
from tilefit.ops.elementwise import full
from tilefit.ops.movement import concatenate, unsqueeze

# A stack is copied whenever it grows, so rows go on a short one first.
_ROWS_IN_A_BATCH = 64


@dataclass(frozen=True)
class LoopTypes:
    carried: list[Kind]
    stacks: list[Kind]

    @property
    def all(self) -> list[Kind]:
        return [*self.carried, *self.stacks]

    def empty_stacks(self) -> list[Tensor]:
        return [full([n or 0 for n in shape], 0, dtype) for dtype, shape in self.stacks]

    def split(self, values: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return values[: len(self.carried)], values[len(self.carried) :]

    def advance(self, step: Body, *state: Tensor) -> list[Tensor]:
        """`step` takes the carried tensors, and gives them anew and then a piece for each stack."""
        carried, stacks = self.split(state)
        carried, pieces = self.split(step(*carried))
        return [*carried, *map(_appended, stacks, pieces)]

    def one_row(self, body: Body, *carried: Tensor) -> list[Tensor]:
        new, rows = self.split(body(*carried))
        return [*new, *(unsqueeze(row, [0]) for row in rows)]


def _appended(stack: Tensor, piece: Tensor) -> Tensor:
    for old, new in zip(stack.shape[1:], piece.shape[1:], strict=True):
        require(
            (old - new) * stack.shape[0], "the rounds give outputs of different shapes", old, new
        )
    resized = compute((stack.shape[0], *piece.shape[1:]), lambda *at: stack[at], stack.dtype)
    return concatenate([resized, piece], 0)


def _widened(kind: Kind, before: Tensor, after: Tensor) -> Kind:
    dtype, common = control.common_kind(before, after)
    return dtype, [None if old is None else new for old, new in zip(kind[1], common, strict=True)]


def infer_types(initial: Sequence[Tensor], body: Body) -> LoopTypes:
    """Builds the body on trial, and frees each extent that it changes, until none does."""
    kinds: list[Kind] = [(x.dtype, list(x.shape)) for x in initial]
    outer = len(builder().symbols)
    while True:
        carried = control.fresh(kinds)
        results = builder().block(carried, partial(body, *carried)).results
        wider = list(map(_widened, kinds, carried, results))
        if wider == kinds:
            break
        kinds = wider
    inner = set(builder().symbols[outer:])
    stacks: list[Kind] = [
        (
            row.dtype,
            [None, *(n if inner.isdisjoint(find(Symbol, n)) else None for n in row.shape)],
        )
        for row in results[len(kinds) :]
    ]
    return LoopTypes(kinds, stacks)


def for_each(
    count: Index, initial: Sequence[Tensor], body: Body, known_types: LoopTypes | None = None
) -> list[Tensor]:
    """`body` takes the round and the carried tensors. It gives those anew, and then any rows.

    The results are the carried tensors, and then each row's stack.
    """
    types = known_types or infer_types(
        initial, lambda *carried: body(builder().new_symbol(), *carried)
    )

    def loop(rounds: Index, step: Callable[[Index], Body], *carried: Tensor) -> Sequence[Tensor]:
        def each(round_: Index, *state: Tensor) -> list[Tensor]:
            return types.advance(step(round_), *state)

        first = [*carried, *types.empty_stacks()]
        return control.repeat(index_value(rounds), first, each, types.all)

    def rows(start: Index, rounds: Index) -> Body:
        return partial(loop, rounds, lambda n: partial(types.one_row, partial(body, start + n)))

    def batch(number: Index) -> Body:
        start = number * _ROWS_IN_A_BATCH
        return rows(start, ix.minimum(count - start, _ROWS_IN_A_BATCH))

    if not types.stacks or ix.at_most(count, _ROWS_IN_A_BATCH):
        carried, stacks = types.split(rows(0, count)(*initial))
    else:
        carried, stacks = types.split(loop(ix.ceildiv(count, _ROWS_IN_A_BATCH), batch, *initial))
    return [*carried, *(_with_length(stack, count) for stack in stacks)]


def _with_length(stack: Tensor, length: Index) -> Tensor:
    return compute((length, *stack.shape[1:]), lambda *at: stack[at], stack.dtype)


def while_true(initial: Sequence[Tensor], body: Body) -> Sequence[Tensor]:
    """As `for_each` without the round, while the first carried tensor, a scalar, is true."""
    assert initial[0].dtype is BOOL
    types = infer_types(initial, body)

    def loop(test: Body, step: Body, *carried: Tensor) -> Sequence[Tensor]:
        first = [*carried, *types.empty_stacks()]
        return control.repeat_while(first, test, partial(types.advance, step), types.all, types.all)

    def goes_on(*state: Tensor) -> list[Tensor]:
        return [state[0], *state]

    def has_room(*state: Tensor) -> list[Tensor]:
        rows = index_value(state[-1].shape[0])
        return [compute((), lambda: state[0][()] & (rows < _ROWS_IN_A_BATCH)), *state]

    step: Body = partial(types.one_row, body)
    return loop(goes_on, partial(loop, has_room, step) if types.stacks else step, *initial)
