"""The attention family. A task takes a few queries through all keys, with an online softmax.

Each lane holds one query. So keys and values need no packing: they are read in place, one element
at a time. The softmax needs no shuffles either. Only the queries and the results are transposed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilefit.ir.address import unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import F32
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer, Read, Register, Write
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.rounding import ceil_div, round_up
from tilefit.ir.scalar import Scalar, const
from tilefit.ir.term import substitute
from tilefit.schedule.builder import TRUE, KernelBuilder, less
from tilefit.schedule.cpu import cost
from tilefit.schedule.cpu.one_query import OneQuery, exp, suits_one_query
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.register_tile import add_products
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.softmax import START, OnlineSoftmax, halvings, larger, with_state
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_SCORE_BYTES = 24 * 1024  # of a block, which stays in the first cache
_FEWEST_KEYS = 96  # in a block, since each block loads and stores all the sums
_VECTORS = range(1, 5)  # of queries, in a task
_NARROW_HEIGHT = 8  # of a tile that is one vector wide


@dataclass(frozen=True)
class AttentionPlan(CpuPlan):
    family = "attention"

    attention: Attention
    lanes: int
    vectors: int  # of queries, in a task
    tile_keys: int  # in a tile of scores
    tile_columns: int  # in a tile of results
    block: int  # keys at a time

    @property
    def is_fallback(self) -> bool:
        return self.lanes == 1

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def parameters(self) -> Parameters:
        return {
            "tile_keys": self.tile_keys,
            "tile_columns": self.tile_columns,
            "queries": self.width,
            "keys": self.block,
        }

    def describe(self) -> str:
        tile = f"tiles of {self.tile_keys} and {self.tile_columns} by {self.width}"
        return f"attention: {tile}, blocks of {self.block} keys"

    def cycles(self) -> Index:
        attention, (*_, head, columns) = self.attention, self.attention.sizes
        vectors = volume(attention.batch) * ceildiv(volume(attention.rows), self.lanes)
        return vectors * (volume(attention.keys) + 2 * self.lanes) * ((head + columns) // 2 + 16)

    @cached_property
    def _buffers(self) -> tuple[Buffer, ...]:
        *_, head, columns = self.attention.sizes
        overhang = max(self.tile_keys, self.tile_columns, _NARROW_HEIGHT, self.lanes)
        rows = {
            "queries": head + overhang,
            "scores": self.block + overhang,
            "sums": columns + overhang,
        }
        rows |= {"largest": 1, "totals": 1, "factors": 1}
        return tuple(Buffer(name, F32, count * self.width) for name, count in rows.items())

    def scratch(self) -> tuple[Buffer, ...]:
        return self._buffers

    def emit(self, builder: KernelBuilder) -> None:
        attention, rows = self.attention, volume(self.attention.rows)
        batch, block = builder.parallel(volume(attention.batch), ceildiv(rows, self.width))
        at, first = unravel(batch, attention.batch), block * self.width

        def whole() -> None:
            tile = self.tile_keys, self.tile_columns
            _Queries(self, builder, at, first, self.vectors, *tile).attend()

        def vector_by_vector() -> None:
            for n in builder.loop("part", self.vectors, stop=ceildiv(rows - first, self.lanes)):
                start = first + n * self.lanes
                _Queries(self, builder, at, start, 1, _NARROW_HEIGHT, _NARROW_HEIGHT).attend()

        is_full = less(first + self.width - self.lanes, rows) if self.vectors > 1 else TRUE
        several = partial(builder.branch, is_full, whole, vector_by_vector)
        if self.lanes == 1 or not suits_one_query(attention):
            several()
            return
        place = at | dict.fromkeys(attention.rows, 0)
        one = OneQuery(self.nest, attention, Lanes(builder, self.lanes), place, self.scratch()[:3])
        builder.branch(less(1, rows), several, partial(one.attend, self.block))


class _Queries:
    """Emits attention for `vectors` vectors of queries, starting at query `first`."""

    def __init__(
        self,
        plan: AttentionPlan,
        builder: KernelBuilder,
        at: dict[Axis, Index],
        first: Index,
        vectors: int,
        tile_keys: int,
        tile_columns: int,
    ) -> None:
        self.plan, self.attention, self.builder, self.at = plan, plan.attention, builder, at
        self.first, self.vectors, self.width = first, vectors, vectors * plan.lanes
        self.tile_keys, self.tile_columns = tile_keys, tile_columns
        self.lanes, self.single = Lanes(builder, plan.lanes), Lanes(builder, 1)
        self.queries, self.scores, self.sums, self.largest, self.totals, self.factors = (
            plan.scratch()
        )
        *_, self.head, self.columns = self.attention.sizes
        self.rows, self.keys = volume(self.attention.rows), volume(self.attention.keys)

    def _vector(self, buffer: Buffer, row: Index, vector: Index) -> Read:
        return Read(buffer, row * self.width + vector * self.plan.lanes, self.plan.lanes, None)

    def attend(self) -> None:
        builder, block = self.builder, self.plan.block
        for query in builder.loop("query", self.width):
            vector_loop(self.lanes, self.head, 1, partial(self._transpose_query, query))
        for vector in builder.loop("v", self.vectors):
            for buffer, value in zip((self.largest, self.totals), START, strict=True):
                builder.add(Write(self._vector(buffer, 0, vector), value))
            for column in builder.loop("column", self.columns):
                builder.add(Write(self._vector(self.sums, column, vector), const(0, F32)))
        for number in builder.loop("block", ceildiv(self.keys, block)):
            start, count = number * block, minimum(block, self.keys - number * block)
            tiles = ceildiv(count, self.tile_keys)
            for tile in builder.loop("tile", ceil_div(block, self.tile_keys), stop=tiles):
                self._multiply_keys(start, tile * self.tile_keys)
            for vector in builder.loop("v", self.vectors):
                self._softmax(start, count, vector)
            for tile in builder.loop("tile", ceil_div(self.columns, self.tile_columns)):
                self._multiply_values(start, count, tile * self.tile_columns)
        for query in builder.loop("query", self.width, stop=self.rows - self.first):
            vector_loop(self.lanes, self.columns, 1, partial(self._write_result, query))

    def _transpose_query(self, query: Index, vectors: Sequence[Vector]) -> None:
        """Lanes beyond the last query repeat it."""
        at = self.at | unravel(minimum(self.first + query, self.rows - 1), self.attention.rows)
        for vector in vectors:
            value = substitute(
                self.attention.query, at | unravel(vector.position, self.attention.dot.axes)
            )
            place = self.queries.at(vector.position * self.width + query)
            self.lanes.write(place, value, vector.bounds)

    def _key_at(self, key: Index) -> dict[Axis, Index]:
        return self.at | unravel(key, self.attention.keys)

    def _store(self, sums: list[list[Register]], buffer: Buffer, first: Index) -> None:
        for i, row in enumerate(sums):
            for j, total in enumerate(row):
                self.builder.add(Write(self._vector(buffer, first + i, j), total))

    def _multiply_keys(self, start: Index, first: Index) -> None:
        builder, attention, height = self.builder, self.attention, self.tile_keys
        keys = [self._key_at(minimum(start + first + i, self.keys - 1)) for i in range(height)]
        sums = [
            [builder.let("sum", const(0, F32), self.plan.lanes) for _ in range(self.vectors)]
            for _ in keys
        ]

        def key(i: int, k: Index) -> Scalar:
            return self.single.value(
                substitute(attention.key, keys[i] | unravel(k, attention.dot.axes))
            )

        def query(j: int, k: Index) -> Scalar:
            return self._vector(self.queries, k, j)

        add_products(builder, sums, key, query, self.head, self.head)
        self._store(sums, self.scores, first)

    def _softmax(self, start: Index, count: Index, vector: Index) -> None:
        builder, lanes, attention = self.builder, self.lanes, self.attention
        row, size = self.first + vector * lanes.count + lanes.lane, self.plan.block
        state = [self._vector(buffer, 0, vector) for buffer in (self.largest, self.totals)]
        softmax = OnlineSoftmax(builder, exp, halvings(attention), state)
        largest = builder.let("largest", softmax.largest)
        for key in builder.loop("key", size, stop=count):
            place = self._vector(self.scores, key, vector)
            score = attention.score_from(builder.let("dot", place))
            score = substitute(score, self._key_at(start + key) | unravel(row, attention.rows))
            score = builder.let("score", lanes.value(score, ((row, self.rows),)), lanes.count)
            builder.add(Write(place, score))
            builder.assign(largest, larger(largest, score))
        factor = softmax.rebase(largest)
        weights = builder.let("weights", const(0, F32), lanes.count)
        for key in builder.loop("key", size, stop=count):
            place = self._vector(self.scores, key, vector)
            weight = softmax.weight(builder.let("score", place))
            builder.add(Write(place, weight))
            builder.assign(weights, weights + weight)
        softmax.add(weights)
        for buffer, value in (
            (self.largest, softmax.largest),
            (self.totals, softmax.total),
            (self.factors, factor),
        ):
            builder.add(Write(self._vector(buffer, 0, vector), value))

    def _multiply_values(self, start: Index, count: Index, first: Index) -> None:
        builder, attention, height = self.builder, self.attention, self.tile_columns
        columns = [minimum(first + i, self.columns - 1) for i in range(height)]
        factors = [
            builder.let("factor", self._vector(self.factors, 0, j)) for j in range(self.vectors)
        ]

        def rescaled(column: Index, j: int) -> Register:
            return builder.let("sum", self._vector(self.sums, column, j) * factors[j])

        def value(i: int, k: Index) -> Scalar:
            at = self._key_at(start + k) | unravel(columns[i], attention.columns)
            return self.single.value(substitute(attention.value, at))

        def weight(j: int, k: Index) -> Scalar:
            return self._vector(self.scores, k, j)

        sums = [[rescaled(column, j) for j in range(self.vectors)] for column in columns]
        add_products(builder, sums, value, weight, count, self.plan.block)
        self._store(sums, self.sums, first)

    def _write_result(self, query: Index, vectors: Sequence[Vector]) -> None:
        attention, nest = self.attention, self.plan.nest
        for vector in vectors:
            sums = self.builder.let(
                "sums", self.lanes.value(self.sums.at(vector.position * self.width + query))
            )
            state = self.largest.at(query), self.totals.at(query), sums
            at = (
                self.at
                | unravel(self.first + query, attention.rows)
                | unravel(vector.position, attention.columns)
            )
            body = substitute(with_state(nest.body, state, halvings(attention)), at)
            self.lanes.write(substitute(nest.store, at), body, vector.bounds)


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    attention, lanes = Attention.of(nest.body, nest.axes), target.lanes(F32)
    batch, queries, keys, head, columns = (max(size, 1) for size in attention.sizes)

    def best(count: int, vectors: int, k: int, heights: Sequence[int]) -> tuple[float, int]:
        return min((ceil_div(count, h) * cost.tile_cycles(h, vectors, k), h) for h in heights)

    one_wide = cost.fitting_heights(1, target)
    narrow = best(keys, 1, head, one_wide)[0] + best(columns, 1, keys, one_wide)[0]

    def planned(vectors: int, heights: Sequence[int]) -> CpuCandidate:
        block = max(_SCORE_BYTES // (vectors * lanes * F32.size), _FEWEST_KEYS)
        score_cycles, tile_keys = best(keys, vectors, head, heights)
        value_cycles, tile_columns = best(columns, vectors, keys, heights)
        whole, rest = divmod(ceil_div(queries, lanes), vectors)
        cycles = batch * (whole * (score_cycles + value_cycles) + rest * narrow)
        cycles *= cost.imbalance(batch * ceil_div(ceil_div(queries, lanes), vectors))
        plan = AttentionPlan(
            nest, attention, lanes, vectors, tile_keys, tile_columns, block // tile_keys * tile_keys
        )
        excess = cost.register_excess(max(tile_keys, tile_columns), vectors, target)
        return Candidate(plan, "register tiles", cycles, excess)

    fitting = [planned(n, cost.fitting_heights(n, target)) for n in _VECTORS]
    spilling = [each for n in _VECTORS if (each := planned(n, cost.HEIGHTS)).excess]
    yield from sorted([*fitting, *spilling], key=lambda each: each.cycles or 0)
    yield Candidate(AttentionPlan(nest, attention, 1, 1, 1, 1, _FEWEST_KEYS), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Longer and shorter blocks of keys."""
    tiled = [x for x in candidates(nest, target) if x.tier != PLAIN and not x.excess]
    for each, scale in itertools.product(tiled, (2, 1 / 2, 4)):
        assert isinstance(each.plan, AttentionPlan)
        block = round_up(int(each.plan.block * scale), each.plan.tile_keys)
        yield replace(each, plan=replace(each.plan, block=block))
