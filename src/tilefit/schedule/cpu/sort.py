"""The sort family, for sorts and top-k.

A few keys of a short row are found by selection. Up to `_FEW` are sorted in scratch. More are
sorted in the result, by a sample sort whose parts are tasks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilefit.ir.dtypes import I64
from tilefit.ir.index import Axis, Index, ceildiv, clamp, interval
from tilefit.ir.kernel import Buffer, Write
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, select
from tilefit.ir.term import substitute
from tilefit.schedule.builder import FALSE, KernelBuilder, less, offset
from tilefit.schedule.cpu.bitonic import Network
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.ranking import LONGEST_ROW, Keys, position_of, room_for, signed
from tilefit.schedule.heap import heap_sort
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_MOST_SCANNED = 32  # vectors, which take as long as the shortest sort
_FEW = 1 << 14
_PART, _MOST_PARTS = 1 << 15, 8  # each part reads the whole row
_SAMPLE = Axis("sample", 1024)


@dataclass(frozen=True)
class HeapPlan(CpuPlan):
    family = "sort"

    @property
    def is_fallback(self) -> bool:
        return True

    def parameters(self) -> Parameters:
        return {}

    def describe(self) -> str:
        return "sort: a heap in each result row"

    def cycles(self) -> Index:
        rows, ranks, positions = (axis.extent for axis in self.nest.axes)
        return rows * (positions * 100 + ranks * 2000)

    def emit(self, builder: KernelBuilder) -> None:
        heap_sort(builder, self.nest, *builder.parallel(self.nest.axes[0].extent))


@dataclass(frozen=True)
class NetworkPlan(CpuPlan):
    """A task is one part of a row's result: a range of keys, whose ends come from a sample."""

    family = "sort"

    lanes: int
    network: Network

    def parameters(self) -> Parameters:
        return {"lanes": self.lanes, "tile": self.network.tile}

    def describe(self) -> str:
        return (
            f"sort: a filter of {self.lanes} lanes, and a network in tiles of {self.network.tile}"
        )

    @property
    def _parts(self) -> Index:
        return clamp(self.nest.axes[1].extent // _PART, 1, _MOST_PARTS)

    @property
    def _few(self) -> int:
        """The most results that are sorted in scratch."""
        _, ranks, positions = (axis.extent for axis in self.nest.axes)
        least, most = interval(ranks)
        return 0 if ranks == positions or least > _FEW else min(most, _FEW)

    @property
    def _items(self) -> Buffer:
        return Buffer("items", I64, room_for(self._few, self.lanes))

    @property
    def _sample(self) -> Buffer:
        return Buffer("sample", signed(self.nest.body).dtype, interval(_SAMPLE.extent)[1])

    def scratch(self) -> tuple[Buffer, ...]:
        buffers = self.network.spare, self._items
        return buffers if self._parts == 1 else (*buffers, self._sample)

    def cycles(self) -> Index:
        rows, ranks, positions = (axis.extent for axis in self.nest.axes)
        return rows * (positions * 8 + ranks * 100)

    def emit(self, builder: KernelBuilder) -> None:
        rows, ranks, position = self.nest.axes
        row, part = builder.parallel(rows.extent, self._parts)
        key = signed(substitute(self.nest.body, {rows: row}))
        keys = Keys(Lanes(builder, self.lanes), self.network, key, position)
        start = substitute(self.nest.store.address, {rows: row, ranks: 0})
        result = builder.view(self.nest.store.buffer, start)

        def by_network() -> None:
            builder.branch(
                less(ranks.extent, self._few + 1) if self._few else FALSE,
                partial(self._take_few, keys, result),
                partial(self._take_many, keys, result, part),
            )

        def by_heap() -> None:
            builder.branch(less(part, 1), partial(heap_sort, builder, self.nest, row))

        def by_sorting() -> None:
            builder.branch(less(position.extent, LONGEST_ROW + 1), by_network, by_heap)

        vectors = ranks.extent * (ceildiv(position.extent, self.lanes) + 2)
        builder.branch(
            less(vectors, _MOST_SCANNED + 1), partial(self._pick, keys, result), by_sorting
        )

    def _pick(self, keys: Keys, result: Buffer) -> None:
        """A selection sort: one scan of the row for each result."""
        builder, dtype = keys.builder, keys.key.dtype
        key, position = (builder.let("last", const(x, dtype)) for x in (dtype.lowest, -1))
        for rank in builder.loop("rank", self.nest.axes[1].extent):
            for register, value in zip((key, position), keys.successor(key, position), strict=True):
                builder.assign(register, value)
            builder.add(Write(result.at(rank), cast(position, I64)))

    def _take_few(self, keys: Keys, result: Buffer) -> None:
        builder, dtype = keys.builder, keys.key.dtype
        _, ranks, positions = (axis.extent for axis in self.nest.axes)
        # The largest of any k keys bounds the k smallest. The last k suit a descending row too.
        bound = builder.let("bound", const(dtype.lowest, dtype))
        for n in builder.loop("key", ranks):
            builder.assign(bound, apply("max", bound, keys.at(index_value(positions - 1 - n))))
        items = builder.view(self._items)
        keys.smallest(items, index_value(ranks), const(dtype.lowest, dtype), bound)
        _unpack(builder, items, result, index_value(ranks))

    def _take_many(self, keys: Keys, result: Buffer, part: Index) -> None:
        builder, dtype = keys.builder, keys.key.dtype
        _, ranks, positions = (axis.extent for axis in self.nest.axes)
        low, high = (builder.let("end", const(x, dtype)) for x in (dtype.lowest, dtype.highest))
        start, stop = (builder.let("rank", index_value(x)) for x in (0, positions))
        for _ in builder.when(less(1, self._parts)):
            sample = self._sampled(keys)
            for side in builder.loop("side", 2):
                for _ in builder.when(less(0, part + side) & less(part + side, self._parts)):
                    share = (part + side) * ranks * _SAMPLE.extent // (self._parts * positions)
                    pivot = sample.nth_smallest(index_value(share), low, high)
                    below, greatest, _least = keys.partition(pivot)
                    is_first = less(side, 1)
                    builder.assign(start, select(is_first, below, start))
                    builder.assign(low, select(is_first, pivot, low))
                    builder.assign(stop, select(is_first, stop, below))
                    builder.assign(high, select(is_first, high, greatest))
        size = builder.let("size", apply("min", stop, index_value(ranks)) - start)
        for _ in builder.when(size > 0):
            is_cut = stop > index_value(ranks) if ranks != positions else FALSE
            for _ in builder.when(is_cut):
                builder.assign(high, keys.nth_smallest(index_value(ranks), low, high))
            items, count = builder.view(result, offset(start)), builder.let("count", const(0, I64))
            # Where the result ends, the keys equal to the last come second, as far as they fit.
            last = builder.let("last", select(is_cut & (low < high), high - 1, high))
            for _ in builder.repeat(count < size):
                keys.collect(items, count, (low, last), size)
                builder.assign(low, high)
                builder.assign(last, high)
            keys.sort(items, size)
            _unpack(builder, items, items, size)

    def _sampled(self, keys: Keys) -> Keys:
        """One key from each stretch of the row, at an offset that no period in the data follows."""
        builder, count = keys.builder, _SAMPLE.extent
        for n in builder.loop("sample", count):
            at = (n * count + n * 633 % count) * keys.position.extent // (count * count)
            builder.add(Write(self._sample.at(n), keys.at(index_value(at))))
        return replace(keys, key=self._sample.at(_SAMPLE), position=_SAMPLE)


def _unpack(builder: KernelBuilder, items: Buffer, result: Buffer, count: Scalar) -> None:
    for n in builder.counted("item", count):
        builder.add(Write(result.at(offset(n)), position_of(items.at(offset(n)))))


def network_for(length: Index, target: CpuTarget) -> Network:
    lanes = target.lanes(I64)
    return Network(lanes, next((n for n in (1, 2) if interval(length)[1] <= n * lanes), 4))


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    lanes, network = target.lanes(signed(nest.body).dtype), network_for(nest.axes[2].extent, target)
    yield Candidate(NetworkPlan(nest, lanes, network), "vectors")
    yield Candidate(HeapPlan(nest), PLAIN)
