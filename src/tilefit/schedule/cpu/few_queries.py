"""Attention for a few queries, as when decoding. The lanes lie along the head, keys and columns.

Its time is that of reading the keys and values from memory. So it reads each once for all the query
heads that share it, and where a cache interleaves its heads, a task takes them all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilefit.ir.address import points, typical_stride, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import F32
from tilefit.ir.index import Axis, Index, ceildiv, maximum, minimum
from tilefit.ir.kernel import Buffer, Read, Register, Shuffle, Write
from tilefit.ir.patterns.accesses import main_access
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.rounding import ceil_div, even_part, round_up
from tilefit.ir.scalar import Scalar, apply, const, index_value, within
from tilefit.ir.term import find, free, rewrite, substitute
from tilefit.schedule.builder import KernelBuilder, offset
from tilefit.schedule.cpu import cost
from tilefit.schedule.cpu.attending import exchange, exp, write_row
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.register_tile import add_products
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Candidate, Parameters
from tilefit.schedule.softmax import START, OnlineSoftmax, halvings, larger
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_STREAMS = 8  # of values. Keys have one for each lane
_BLOCK_KEYS = 528  # 33 tiles of 16, since streams a power of two apart would evict each other
_MOST_STATE = 1 << 14  # elements of the queries and sums of a task
_BYTES_PER_CYCLE = 8


@dataclass(frozen=True)
class FewQueriesPlan(CpuPlan):
    family = "attention"

    attention: Attention
    lanes: int
    heads: tuple[Axis, ...]  # of the batch, which a task loops over
    tile_rows: int  # in a tile of results
    tile_vectors: int
    block: int  # keys at a time

    def parameters(self) -> Parameters:
        return {"heads": points(self.heads), "tile_rows": self.tile_rows, "keys": self.block}

    def describe(self) -> str:
        task = f"{points(self.heads)}x{points(self.attention.rows)} queries"
        return f"attention: tasks of {task}, blocks of {self.block} keys"

    def cycles(self) -> Index:
        attention, (_, rows, _, head, columns) = self.attention, self.attention.sizes
        read = volume(a for a in (*attention.batch, *attention.keys) if a in attention.dot.free)
        return read * ((head + columns) * F32.size // _BYTES_PER_CYCLE + rows)

    @cached_property
    def _buffers(self) -> tuple[Buffer, ...]:
        _, rows, _, head, columns = self.attention.sizes
        sizes = {"queries": round_up(head, self.lanes), "sums": round_up(columns, self.lanes)}
        sizes |= {"scores": self.block, "largest": 1, "totals": 1}
        count = points(self.heads) * rows
        return tuple(Buffer(name, F32, count * size) for name, size in sizes.items())

    def scratch(self) -> tuple[Buffer, ...]:
        return self._buffers

    def emit(self, builder: KernelBuilder) -> None:
        outer = [axis for axis in self.attention.batch if axis not in self.heads]
        (task,) = builder.parallel(volume(outer))
        _Task(self, builder, unravel(task, outer)).attend()


class _Tile(NamedTuple):
    """Keys of a block that lie far apart, so that successive tiles read many streams side by side.

    The hardware prefetches those faster than one stream, and faster than instructions could.
    """

    first: Index
    step: Index
    length: Index

    def at(self, position: Index) -> Index:
        return self.first + position * self.step


class _Task:
    """A *query* counts through the rows of all the task's heads."""

    def __init__(self, plan: FewQueriesPlan, builder: KernelBuilder, at: dict[Axis, Index]) -> None:
        self.plan, self.attention, self.builder, self.at = plan, plan.attention, builder, at
        self.lanes, self.single = Lanes(builder, plan.lanes), Lanes(builder, 1)
        self.queries, self.sums, self.scores, self.largest, self.totals = plan.scratch()
        _, self.rows, _, self.head, self.columns = self.attention.sizes
        self.heads, self.count = points(plan.heads), points(plan.heads) * self.rows

    def _in(self, buffer: Buffer, query: Index, position: Index) -> Read:
        assert buffer.size
        return buffer.at(query * (buffer.size // self.count) + position)

    def _query_at(self, query: Index) -> dict[Axis, Index]:
        return self.at | unravel(query, (*self.plan.heads, *self.attention.rows))

    def _key_at(self, head: Index, key: Index) -> dict[Axis, Index]:
        return self.at | unravel(head, self.plan.heads) | unravel(key, self.attention.keys)

    def _computed(self, name: str, index: Index) -> Index:
        if not free(index):
            return index
        return offset(self.builder.let(name, self.single.value(index_value(index))))

    def attend(self) -> None:
        builder, attention, block = self.builder, self.attention, self.plan.block
        first, stop = (substitute(end, self.at) for end in attention.keys_of_all_rows())
        first, length = (
            self._computed("first", first),
            self._computed("keys", maximum(stop - first, 0)),
        )
        for query in builder.loop("query", self.count):
            self._begin(query)
        blocks = ceildiv(volume(attention.keys), block)
        for number in builder.loop("block", blocks, stop=ceildiv(length, block)):
            self._add_block(first + number * block, minimum(block, length - number * block))
        for query in builder.loop("query", self.count):
            statistics = self.largest.at(query), self.totals.at(query)
            sums = partial(self._in, self.sums, query)
            write_row(
                self.lanes, self.plan.nest, attention, self._query_at(query), statistics, sums
            )

    def _add_block(self, start: Index, count: Index) -> None:
        plan = self.plan
        for keys, head in self._tiles(count, plan.lanes):
            self._multiply_keys(start, count, list(map(keys.at, range(plan.lanes))), head)
        for query in self.builder.loop("query", self.count):
            self._softmax(start, count, query)
        for keys, head in self._tiles(count, _STREAMS):
            for top in range(0, self.rows, plan.tile_rows):
                rows = range(top, min(top + plan.tile_rows, self.rows))
                weigh = partial(self._multiply_values, start, keys, head, rows)
                vector_loop(self.lanes, self.columns, plan.tile_vectors, weigh)

    def _tiles(self, count: Index, size: int) -> Iterator[tuple[_Tile, Index]]:
        """Each tile of a block, with each head."""
        tiles = ceildiv(count, size)
        for first in self.builder.loop("tile", self.plan.block // size, stop=tiles):
            for head in self.builder.loop("head", self.heads):
                yield _Tile(first, tiles, ceildiv(count - first, tiles)), head

    def _fill(
        self, buffer: Buffer, query: Index, size: int, value: Callable[[Index], Scalar]
    ) -> None:
        def step(vectors: Sequence[Vector]) -> None:
            for vector in vectors:
                place = self._in(buffer, query, vector.position)
                self.lanes.write(place, within(vector.bounds, value(vector.position), 0))

        vector_loop(self.lanes, size, 1, step)

    def _begin(self, query: Index) -> None:
        attention, at = self.attention, self._query_at(query)

        def feature(position: Index) -> Scalar:
            return substitute(attention.query, at | unravel(position, attention.dot.axes))

        self._fill(self.queries, query, self.head, feature)
        self._fill(self.sums, query, self.columns, lambda _: const(0, F32))
        for buffer, value in zip((self.largest, self.totals), START, strict=True):
            self.builder.add(Write(buffer.at(query), value))

    def _multiply_keys(
        self, start: Index, count: Index, keys: Sequence[Index], head: Index
    ) -> None:
        """The dots of a vector's worth of a block's keys, with each row."""
        builder, lanes, attention = self.builder, self.lanes, self.attention
        places = [self._key_at(head, start + minimum(key, count - 1)) for key in keys]

        def step(query: Index, dots: Sequence[Register], vectors: Sequence[Vector]) -> None:
            (vector,) = vectors
            own = builder.let("q", lanes.value(self._in(self.queries, query, vector.position)))
            for at, dot in zip(places, dots, strict=True):
                key = substitute(attention.key, at | unravel(vector.position, attention.dot.axes))
                key = lanes.value(within(vector.bounds, key, 0))
                builder.assign(dot, apply("fma", own, key, dot))

        for row in builder.loop("row", self.rows):
            query = head * self.rows + row
            dots = [builder.let("dot", const(0, F32), lanes.count) for _ in keys]
            vector_loop(lanes, self.head, 1, partial(step, query, dots))
            sums = self._sum_of_each(dots)
            for lane, key in enumerate(keys):
                builder.add(Write(self._in(self.scores, query, key), Shuffle(sums, (lane,))))

    def _sum_of_each(self, vectors: Sequence[Scalar]) -> Scalar:
        """Lane `n` gets the sum of the lanes of vector `n`."""
        while half := len(vectors) // 2:
            pairs = (exchange(vectors[n], vectors[n + half], half) for n in range(half))
            vectors = [self.builder.let("dots", a + b) for a, b in pairs]
        return vectors[0]

    def _reduce_lanes(self, combine: Callable[[Scalar, Scalar], Scalar], vector: Scalar) -> Scalar:
        while half := vector.lanes // 2:
            low, high = (Shuffle(vector, tuple(range(n, n + half))) for n in (0, half))
            vector = self.builder.let("half", combine(low, high))
        return vector

    def _softmax(self, start: Index, count: Index, query: Index) -> None:
        """Turns a block's dots into weights, and rescales the sums so far."""
        builder, lanes, attention = self.builder, self.lanes, self.attention
        state = self.largest.at(query), self.totals.at(query)
        softmax = OnlineSoftmax(builder, exp, halvings(attention), state)
        most = builder.let("most", softmax.largest, lanes.count)
        ends = free(attention.band.first) | free(attention.band.stop)
        formula = attention.band.score if ends.isdisjoint(attention.rows) else attention.score

        def positions() -> Iterator[Index]:
            vectors = self.plan.block // lanes.count
            for vector in builder.loop("v", vectors, stop=ceildiv(count, lanes.count)):
                yield vector * lanes.count + lanes.lane

        for key in positions():
            place = self._in(self.scores, query, key)
            score = rewrite(formula, {attention.dot: builder.let("dot", lanes.value(place))}.get)
            score = substitute(score, self._query_at(query) | unravel(start + key, attention.keys))
            score = lanes.value(within([(key, count)], score, -math.inf))
            score = builder.let("score", score, lanes.count)
            lanes.write(place, score)
            builder.assign(most, larger(most, score))
        factor = softmax.rebase(self._reduce_lanes(larger, most))
        weights = builder.let("weights", const(0, F32), lanes.count)
        for key in positions():
            place = self._in(self.scores, query, key)
            weight = softmax.weight(builder.let("score", lanes.value(place)))
            lanes.write(place, weight)
            builder.assign(weights, weights + weight)
        softmax.add(self._reduce_lanes(Scalar.__add__, weights))
        for place, value in zip(state, (softmax.largest, softmax.total), strict=True):
            builder.add(Write(place, value))
        self._fill(self.sums, query, self.columns, lambda n: self._in(self.sums, query, n) * factor)

    def _multiply_values(
        self, start: Index, keys: _Tile, head: Index, rows: range, vectors: Sequence[Vector]
    ) -> None:
        builder, lanes, attention = self.builder, self.lanes, self.attention
        queries = [head * self.rows + row for row in rows]
        places = [[self._in(self.sums, query, x.position) for x in vectors] for query in queries]
        sums = [[builder.let("sum", lanes.value(place)) for place in row] for row in places]

        def weight(i: int, k: Index) -> Scalar:
            return self._in(self.scores, queries[i], keys.at(k))

        def value(j: int, k: Index) -> Scalar:
            at = self._key_at(head, start + keys.at(k))
            at |= unravel(vectors[j].position, attention.columns)
            return lanes.value(substitute(attention.value, at), vectors[j].bounds)

        add_products(builder, sums, weight, value, keys.length, _STREAMS, unroll=1)
        for row, totals in zip(places, sums, strict=True):
            for place, total in zip(row, totals, strict=True):
                lanes.write(place, total)


def _interleaved_heads(attention: Attention) -> tuple[Axis, ...]:
    """The axes of the batch that lie between one key and the next."""
    _, rows, _, head, columns = attention.sizes
    read = main_access(find(Read, attention.key))
    assert read is not None
    step = typical_stride(read.address, attention.keys[-1])
    ends = free(attention.band.first) | free(attention.band.stop)
    heads = tuple(
        axis
        for axis in attention.batch
        if isinstance(axis.extent, int) and axis not in ends
        if 0 < typical_stride(read.address, axis) < step
    )
    return heads if 0 < points(heads) * rows * (head + columns) <= _MOST_STATE else ()


def candidates(nest: Nest, attention: Attention, target: CpuTarget) -> Iterator[CpuCandidate]:
    """None, unless the queries are few and each key and value is contiguous."""
    if not (attention.has_few_queries and attention.is_contiguous):
        return
    lanes, (_, rows, _, _, columns) = target.lanes(F32), attention.sizes
    heads = _interleaved_heads(attention)
    vectors = min(ceil_div(columns, lanes), 4)
    while vectors > 2 and max(cost.fitting_heights(vectors, target)) < min(rows, 4):
        vectors //= 2
    height = even_part(rows, max(cost.fitting_heights(vectors, target)))
    yield Candidate(
        FewQueriesPlan(nest, attention, lanes, heads, height, vectors, _BLOCK_KEYS), "streamed"
    )
