"""Reductions within one thread, and across the threads of a workgroup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilefit.ir.dtypes import U32, U64, DType
from tilefit.ir.index import Index
from tilefit.ir.kernel import Buffer, Read, Write
from tilefit.ir.reduction import Reduce, Reducer, State
from tilefit.ir.scalar import Scalar, bitcast, cast
from tilefit.ir.term import Term, find, rewrite, substitute
from tilefit.ir.workgroup import Exchange
from tilefit.schedule.accumulating import accumulate, start_state
from tilefit.schedule.builder import in_bounds
from tilefit.schedule.gpu.cost import BARRIER_LATENCY, EXCHANGE_LATENCY
from tilefit.schedule.gpu.plan import Workgroup
from tilefit.schedule.gpu.vectors import ThreadLanes, powers_of_two

_FAN_IN = 4  # of each level of a tree in shared memory
_READ_BY_ALL = 8  # so few partial results are not worth another level


def word_type(dtype: DType) -> DType:
    """Shared memory and exchanges take nothing narrower than 32 bits."""
    return dtype if dtype.size >= 4 else U32


def with_reductions_done(lanes: ThreadLanes, value: Scalar) -> Scalar:
    """Emits a loop for each reduction in `value`, and gives `value` in terms of their results."""
    known: dict[Term, Scalar] = {}
    for total in find(Reduce, value):
        state = start_state(lanes, total)
        for at in lanes.builder.loops(total.axes):
            terms = (substitute(rewrite(term, known.get), at) for term in total.values)
            accumulate(lanes, total, state, tuple(map(lanes.value, terms)))
        known[total] = state[total.pick]
    return rewrite(value, known.get)


def _exchanged(group: Workgroup, value: Scalar, bits: int) -> Scalar:
    if value.dtype.size == 8:
        whole = bitcast(value, U64)
        low, high = (_exchanged(group, cast(half, U32), bits) for half in (whole, whole >> 32))
        return bitcast(cast(high, U64) << 32 | cast(low, U64), value.dtype)
    other = group.let("other", Exchange(cast(value, word_type(value.dtype)), bits))
    return cast(other, value.dtype)


@dataclass(frozen=True)
class Teams:
    """A workgroup as teams of `span` threads, `stride` apart, each of which combines its values.

    They exchange them within a subgroup, and pass them through shared memory beyond that.
    """

    threads: int
    span: int
    subgroup: int
    stride: int = 1

    @property
    def count(self) -> int:
        return self.threads // self.span

    def place(self, thread: Index) -> tuple[Index, Index]:
        """A thread's team, and its number in that."""
        side_by_side, member = thread % self.stride, thread // self.stride % self.span
        return thread // (self.stride * self.span) * self.stride + side_by_side, member

    @property
    def _reach(self) -> int:
        """How many members share a subgroup."""
        return min(max(self.subgroup // self.stride, 1), self.span)

    @property
    def least_subgroup(self) -> int:
        return self._reach * self.stride if self._reach > 1 else 1

    @property
    def _parts(self) -> int:
        return self.span // self._reach

    @property
    def stall(self) -> int:
        exchanges = min(self.span, self._reach**2).bit_length() - 1
        barriers = 1 + len(self._levels) if self._parts > 1 else 0
        return exchanges * EXCHANGE_LATENCY + barriers * 2 * BARRIER_LATENCY

    @property
    def _levels(self) -> list[int]:
        """How many partial results are left after each level of the tree."""
        levels = [self._parts]
        while levels[-1] > max(self._reach, _READ_BY_ALL):
            levels.append(levels[-1] // _FAN_IN)
        return levels[1:]

    def scratch(self, name: str, types: Sequence[DType]) -> tuple[Buffer, ...]:
        if self._parts == 1:
            return ()
        size = self.count * self._parts
        return tuple(Buffer(f"{name}_{n}", word_type(t), size) for n, t in enumerate(types))

    def combine(self, group: Workgroup, name: str, reducer: Reducer, state: State) -> State:
        """Every thread gets its team's total. A barrier must come before `name` is used again."""

        def combined(a: State, b: State) -> State:
            return tuple(group.let("total", value) for value in reducer.combine(a, b))

        def butterfly(state: State, width: int) -> State:
            for bits in powers_of_two(self.stride, self.stride * width // 2):
                state = combined(state, tuple(_exchanged(group, x, bits) for x in state))
            return state

        types, reach = [value.dtype for value in state], self._reach
        state, buffers = butterfly(state, reach), self.scratch(name, types)
        if not buffers:
            return state
        team, member = self.place(group.thread)

        def slots(part: Index) -> list[Read]:
            """In the order of the threads, which keeps them in different banks."""
            block = team // self.stride * self._parts + part
            return [buffer.at(block * self.stride + team % self.stride) for buffer in buffers]

        def get(part: Index) -> State:
            return tuple(group.let("part", x) for x in map(cast, slots(part), types))

        def put(part: Index, state: State) -> None:
            for slot, value in zip(slots(part), state, strict=True):
                group.add(Write(slot, cast(value, slot.dtype)))

        for _ in group.when(in_bounds([(member % reach, 1)])):
            put(member // reach, state)
        group.barrier()
        left = self._parts
        for left in self._levels:
            for _ in group.when(in_bounds([(member, left)])):
                own = member % left
                put(own, reduce(combined, [get(own + n * left) for n in range(_FAN_IN)]))
            group.barrier()
        if left <= reach:
            return butterfly(get(member % left), left)
        return reduce(combined, map(get, range(left)))


class InTeams:
    """A plan whose workgroup is its `teams`."""

    teams: Teams

    @property
    def threads(self) -> int:
        return self.teams.threads

    @property
    def subgroup(self) -> int:
        return self.teams.least_subgroup
