"""The suppression family: a task takes a row's candidates in sorted batches, until it has enough.

Each item that it keeps is tested against the rest of the batch, in vectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import I32, I64
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer, Read, Register, Write
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, select
from tilefit.ir.term import Term, rewrite, substitute, walk
from tilefit.schedule.builder import TRUE, KernelBuilder, offset
from tilefit.schedule.cpu.bitonic import Network
from tilefit.schedule.cpu.plan import CpuCandidate, LanesPlan
from tilefit.schedule.cpu.ranking import Keys, position_of, room_for
from tilefit.schedule.cpu.sort import network_for
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate
from tilefit.schedule.serial_nests import suppression_parts
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_LARGEST_BATCH = 4096


@dataclass(frozen=True)
class SuppressionPlan(LanesPlan):
    family = "suppression"

    network: Network

    def describe(self) -> str:
        return f"suppression: sorted batches, tested in {self.lanes} lanes"

    def cycles(self) -> Index:
        """At the worst, every item is tested against all that are kept."""
        batches, rows, ranks, positions = (axis.extent for axis in self.nest.axes)
        return batches * rows * positions * (ranks * 16 // self.lanes + 100)

    @cached_property
    def _conflict(self) -> Scalar:
        return suppression_parts(self.nest)[2]

    def _parts(self, item: Axis, *, without: Axis) -> list[Scalar]:
        """The largest subexpressions of the conflict that depend on only one of its two items."""
        terms = walk(self._conflict, prune=lambda term: without not in term.free)
        apart = (x for x in terms if without not in x.free and item in x.free)
        return [x for x in apart if isinstance(x, Scalar)]

    def _column(self, name: str, like: Scalar) -> Buffer:
        return Buffer(name, like.dtype, _LARGEST_BATCH + self.lanes)

    @cached_property
    def _columns(self) -> dict[Scalar, Buffer]:
        """What the conflict needs of each item of a batch."""
        parts = self._parts(self.nest.axes[3], without=self.nest.axes[2])
        return {part: self._column(f"column{n}", part) for n, part in enumerate(parts)}

    @property
    def _alive(self) -> Buffer:
        return self._column("alive", const(0, I32))

    @property
    def _items(self) -> Buffer:
        return Buffer("items", I64, room_for(_LARGEST_BATCH, self.lanes))

    def scratch(self) -> tuple[Buffer, ...]:
        return self.network.spare, self._items, self._alive, *self._columns.values()

    def emit(self, builder: KernelBuilder) -> None:
        *outer, rank, position = self.nest.axes
        row = dict(zip(outer, builder.parallel(*(axis.extent for axis in outer)), strict=True))
        (key, greatest, _conflict), items = suppression_parts(self.nest), builder.view(self._items)
        keys = Keys(Lanes(builder, self.lanes), self.network, substitute(key, row), position)
        start = substitute(self.nest.store.address, {**row, rank: 0})
        result, most = builder.view(self.nest.store.buffer, start), index_value(rank.extent)
        bound = builder.let("bound", greatest)
        kept, goes_on = builder.let("kept", const(0, I64)), builder.let("more", TRUE)
        last_key, last = (builder.let("last", const(x, I32)) for x in (I32.lowest, -1))
        size = builder.let("size", index_value(minimum(rank.extent * 5 // 4 + 16, _LARGEST_BATCH)))
        for _ in builder.repeat(goes_on & (kept < most)):
            count = keys.smallest(
                items, size, last_key, bound, lambda x, at: (x > last_key) | (at > last)
            )
            builder.assign(goes_on, apply("eq", count, size))
            for _ in builder.when(goes_on):
                builder.assign(last, cast(position_of(items.at(offset(count - 1))), I32))
                builder.assign(last_key, keys.at(cast(last, I64)))
            self._batch(builder, row, items, count, result, kept)
            builder.assign(size, apply("min", size * 4, _LARGEST_BATCH))
        for n in builder.counted("rank", most, kept):
            builder.add(Write(result.at(offset(n)), cast(index_value(position.extent), I32)))

    def _batch(
        self,
        builder: KernelBuilder,
        row: dict[Axis, Index],
        items: Buffer,
        count: Scalar,
        result: Buffer,
        kept: Register,
    ) -> None:
        *_, rank, position = self.nest.axes
        width, single = self.lanes, Lanes(builder, 1)
        alive = builder.view(self._alive)
        columns = {part: builder.view(buffer) for part, buffer in self._columns.items()}
        for column in columns.values():  # stale bits might be subnormal, and slow
            builder.add(Write(Read(column, offset(count), width, None), const(0, column.dtype)))
        for n in builder.counted("item", count):
            at = {**row, position: offset(builder.let("at", position_of(items.at(offset(n)))))}
            builder.add(Write(alive.at(offset(n)), const(1, I32)))
            for part, column in columns.items():
                builder.add(Write(column.at(offset(n)), single.value(substitute(part, at))))
        # The items that earlier batches kept suppress first. Then do those of this batch that live.
        earlier = builder.let("earlier", kept)
        has_room = kept < index_value(rank.extent)
        for step in builder.counted("winner", earlier + count, condition=has_room):
            own = builder.let("own", apply("max", step - earlier, 0))
            for _ in builder.when((step < earlier) | (alive.at(offset(own)) > 0)):
                for _ in builder.when(step >= earlier):
                    new = cast(position_of(items.at(offset(own))), I32)
                    builder.add(Write(result.at(offset(kept)), new))
                    builder.assign(kept, kept + 1)
                at = {**row, rank: offset(apply("min", step, kept - 1))}
                known: dict[Term, Scalar] = {
                    part: builder.let("winner", single.value(substitute(part, at)))
                    for part in self._parts(rank, without=position)
                }
                ends = offset(own) // width, ceildiv(offset(count), width)
                for v in builder.loop("v", _LARGEST_BATCH // width, *ends):
                    known |= {x: Read(c, v * width, width, None) for x, c in columns.items()}
                    flags = Read(alive, v * width, width, None)
                    builder.add(Write(flags, select(rewrite(self._conflict, known.get), 0, flags)))


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    network = network_for(nest.axes[3].extent, target)
    yield Candidate(SuppressionPlan(nest, target.lanes(I32), network), "vectors")
    lanes = LanesPlan.PLAIN_LANES
    yield Candidate(SuppressionPlan(nest, lanes, Network(lanes, 1)), PLAIN)
