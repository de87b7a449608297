"""Filters, counts and orders the keys of one row, in vectors. Sorts and suppression share this.

An item is 64 bits: a key, or a digit of a wide one, above its position. No two are equal, so any
way to sort them keeps ties in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilefit.ir.dtypes import I32, I64, U64
from tilefit.ir.index import Axis, Index, ceildiv
from tilefit.ir.kernel import Buffer, Compress, CountTrue, LanesBelow, Read, Register, Write
from tilefit.ir.reduction import MAX, MIN, SUM, Reduce
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, select, within
from tilefit.ir.term import substitute
from tilefit.schedule.accumulating import accumulate, across_lanes, start_state
from tilefit.schedule.builder import FALSE, TRUE, KernelBuilder, less, offset
from tilefit.schedule.cpu.bitonic import Network
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.vectorize import Lanes

_BITS = 31
LONGEST_ROW = (1 << _BITS) - 1
_SLACK = 48  # spare items, so that not every new one causes a sort

Test = Callable[[Scalar, Scalar], Scalar]  # of keys and their positions


def signed(key: Scalar) -> Scalar:
    """An i32 or an i64 in the same order."""
    if key.dtype.kind == "unsigned" and key.dtype.size >= 4:
        key ^= 1 << 8 * key.dtype.size - 1
    return cast(key, I64 if key.dtype.size == 8 else I32)


def position_of(item: Scalar) -> Scalar:
    return item & LONGEST_ROW


def room_for(count: int, lanes: int) -> int:
    """How many items `Keys.smallest` holds while it looks for so many."""
    return 2 * count + _SLACK + lanes


@dataclass(frozen=True)
class Keys:
    """`key` is `signed`, and in terms of `position`."""

    lanes: Lanes
    network: Network
    key: Scalar
    position: Axis

    @property
    def builder(self) -> KernelBuilder:
        return self.lanes.builder

    def at(self, position: Scalar) -> Scalar:
        return Lanes(self.builder, 1).value(self._at(offset(position)))

    def _at(self, position: Index) -> Scalar:
        return substitute(self.key, {self.position: position})

    def partition(self, bound: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """How many keys are below the bound, the greatest of those, and the least of the rest."""
        lanes, dtype = self.lanes, self.key.dtype
        totals = [Reduce(each, (self.position,), (self.key,), 0) for each in (SUM, MAX, MIN)]
        states = [start_state(lanes, total) for total in totals]

        def step(vectors: Sequence[Vector]) -> None:
            (vector,) = vectors
            key = self.builder.let("keys", lanes.value(self._at(vector.position), vector.bounds))
            terms = (
                cast(key < bound, dtype),
                select(key < bound, key, dtype.lowest),
                select(key < bound, dtype.highest, key),
            )
            for total, state, term in zip(totals, states, terms, strict=True):
                masked = within(vector.bounds, term, total.identities[0])
                accumulate(lanes, total, state, (lanes.value(masked),))

        vector_loop(lanes, self.position.extent, 1, step)
        count, below, rest = (
            across_lanes(self.builder, *each)[0] for each in zip(totals, states, strict=True)
        )
        return cast(count, I64), below, rest

    def nth_smallest(self, rank: Scalar, low: Scalar, high: Scalar) -> Scalar:
        """The key that sorting would put there, by bisection. It lies from `low` to `high`."""
        builder = self.builder
        least, most = builder.let("least", low), builder.let("most", high)
        for _ in builder.repeat(least < most):
            middle = builder.let("middle", (least | most) - ((least ^ most) >> 1))
            count, below, rest = self.partition(middle)
            builder.assign(least, select(count <= rank, rest, least))
            builder.assign(most, select(count < rank, most, select(count > rank, below, rest)))
        return least

    def successor(self, key: Scalar, position: Scalar) -> tuple[Scalar, Scalar]:
        """The key and position that follow these in sorted order. They must not be the last."""
        lanes, builder, none = self.lanes, self.builder, self.key.dtype.highest
        total = Reduce(MIN, (self.position,), (self.key,), 0)
        (best,), (place,) = start_state(lanes, total), start_state(lanes, total)
        numbers = cast(lanes.value(index_value(lanes.lane)), key.dtype)

        def step(vectors: Sequence[Vector]) -> None:
            (vector,) = vectors
            keys = builder.let("keys", lanes.value(self._at(vector.position), vector.bounds))
            at = cast(index_value(vector.position - lanes.lane), key.dtype) + numbers
            is_later = select(at > position, keys >= key, keys > key)
            wins = is_later & ((keys < best) | apply("eq", place, none))
            wins = builder.let("wins", lanes.value(within(vector.bounds, wins, False)))
            builder.assign(best, select(wins, keys, best))
            builder.assign(place, select(wins, at, place))

        vector_loop(lanes, self.position.extent, 1, step)
        (least,) = across_lanes(builder, total, [best])
        tied = builder.let("tied", select(apply("eq", best, least), place, none))
        return least, across_lanes(builder, total, [tied])[0]

    def collect(
        self,
        items: Buffer,
        count: Register,
        ends: tuple[Scalar, Scalar],
        enough: Scalar,
        *,
        cursor: Register | None = None,
        test: Test | None = None,
    ) -> None:
        """Appends the items whose keys lie within `ends`, inclusive, until there are `enough`.

        A `cursor` counts the vectors read. With one, it stops only between vectors, and can resume.
        """
        builder, lanes, length = self.builder, self.lanes, self.position.extent
        start = 0 if cursor is None else offset(cursor)
        for n in builder.loop("v", ceildiv(length, lanes.count), start, condition=count < enough):
            position = n * lanes.count + lanes.lane
            keys = builder.let("keys", const(0, self.key.dtype), lanes.count)
            is_whole = less(n, length // lanes.count)
            for condition, bounds in (
                (is_whole, ()),
                (less(length // lanes.count, n + 1), ((position, length),)),
            ):
                for _ in builder.when(condition):
                    builder.assign(keys, lanes.value(self._at(position), bounds))
            fits = (ends[0] <= keys) & (keys <= ends[1])
            for _ in builder.when(CountTrue(fits) > 0):
                numbers = cast(lanes.value(index_value(lanes.lane)), I32)
                positions = cast(index_value(n * lanes.count), I32) + numbers
                fits &= LanesBelow(length - n * lanes.count, lanes.count)
                fits = fits if test is None else fits & test(keys, positions)
                new = cast(Compress(positions, fits), I64)
                if keys.dtype is I32:
                    new |= cast(Compress(keys, fits), I64) << _BITS
                found: Scalar = CountTrue(fits)
                found = apply("min", found, enough - count) if cursor is None else found
                mask = LanesBelow(offset(found), lanes.count)
                builder.add(Write(Read(items, offset(count), lanes.count, mask), new))
                builder.assign(count, count + found)
            if cursor is not None:
                builder.assign(cursor, index_value(n + 1))

    def smallest(
        self, items: Buffer, wanted: Scalar, low: Scalar, high: Scalar, test: Test | None = None
    ) -> Scalar:
        """Sorts the `wanted` smallest keys from `low` to `high` into `items`. Gives their count.

        Whenever `items` is full, it keeps the smallest. The last of those bounds the rest.
        """
        builder, end = self.builder, index_value(ceildiv(self.position.extent, self.lanes.count))
        count, cursor = (builder.let(name, const(0, I64)) for name in ("count", "cursor"))
        bound = builder.let("bound", high)
        for _ in builder.repeat(cursor < end):
            self.collect(items, count, (low, bound), wanted * 2 + _SLACK, cursor=cursor, test=test)
            self.sort(items, count)
            for _ in builder.when(count >= wanted):
                last = builder.let("last", self.at(position_of(items.at(offset(wanted - 1)))))
                builder.assign(count, wanted)
                builder.assign(bound, last - 1)  # a tie would come later
                builder.assign(cursor, select(last > low, cursor, end))
        return count

    def sort(self, items: Buffer, count: Scalar) -> None:
        """Wide keys are sorted by their high digits, and then each run of ties by the low ones."""
        if self.key.dtype is I32:
            self._sort_items(items, count)
            return
        builder = self.builder
        first, size = builder.let("first", const(0, I64)), builder.let("size", count)
        is_high = builder.let("is_high", TRUE)
        for _ in builder.repeat(size > 1):
            run = builder.view(items, offset(first))
            for n in builder.counted("item", size):
                position = builder.let("position", position_of(run.at(offset(n))))
                key = self.at(position)
                digit = select(is_high, key & ~LONGEST_ROW, (key & LONGEST_ROW) << _BITS)
                builder.add(Write(run.at(offset(n)), digit | position))
            self._sort_items(run, size)
            builder.assign(first, select(is_high, 0, first + size))
            builder.assign(is_high, FALSE)
            builder.assign(size, const(1, I64))
            goes_on = builder.let("goes_on", TRUE)
            for n in builder.counted("item", count, first + 1, condition=goes_on):
                ties = builder.let(
                    "ties", cast(items.at(offset(n)) ^ items.at(offset(first)), U64) <= LONGEST_ROW
                )
                builder.assign(goes_on, ties | (size < 2))
                builder.assign(first, select(ties | (size > 1), first, n))
                builder.assign(size, size + cast(ties, I64))

    def _sort_items(self, items: Buffer, count: Scalar) -> None:
        builder = self.builder
        is_sorted = builder.let("rises", TRUE)
        for n in builder.counted("item", count, const(1, I64), condition=is_sorted):
            builder.assign(is_sorted, items.at(offset(n) - 1) < items.at(offset(n)))
        for _ in builder.when(~is_sorted):
            self.network.sort(builder, items, count)
