"""The attention family. A task takes some queries through the keys with a running softmax.

The queries lie across the lanes throughout. So the keys and values are read where they lie, one
element at a time, and the softmax needs no shuffles. Only queries and results are transposed.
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
from tilefit.schedule.builder import KernelBuilder, less
from tilefit.schedule.cpu import cost
from tilefit.schedule.cpu.one_query import OneQuery, exp, suits_one_query
from tilefit.schedule.cpu.plan import CpuCandidate, CpuPlan
from tilefit.schedule.cpu.register_tile import add_products
from tilefit.schedule.cpu.vector_loop import Vector, vector_loop
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import PLAIN, Candidate, Parameters
from tilefit.schedule.softmax import START, RunningSoftmax, halvings, larger, with_state
from tilefit.schedule.vectorize import Lanes
from tilefit.targets.cpu import CpuTarget

_SCORE_BYTES = 24 * 1024  # of a block, which stays in the first cache
_FEWEST_KEYS = 96  # in a block, since each block loads and stores all the sums
_VECTORS = range(1, 5)  # of queries, in a task
_NARROW_HEIGHT = 8  # of a tile that is one vector wide


@dataclass(frozen=True)
class AttentionPlan(CpuPlan):
    family = "attention"

    found: Attention
    lanes: int
    vectors: int  # of queries, in a task
    heights: tuple[int, int]  # keys in a tile of scores, and columns in a tile of results
    block: int  # keys at a time

    @property
    def is_fallback(self) -> bool:
        return self.lanes == 1

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def parameters(self) -> Parameters:
        return {
            "tile_keys": self.heights[0],
            "tile_columns": self.heights[1],
            "queries": self.width,
            "keys": self.block,
        }

    def describe(self) -> str:
        tile = f"tiles of {self.heights[0]} and {self.heights[1]} by {self.width}"
        return f"attention: {tile}, blocks of {self.block} keys"

    def cycles(self) -> Index:
        found, (*_, head, columns) = self.found, self.found.sizes
        vectors = volume(found.batch) * ceildiv(volume(found.rows), self.lanes)
        return vectors * (volume(found.keys) + 2 * self.lanes) * ((head + columns) // 2 + 16)

    @cached_property
    def _buffers(self) -> tuple[Buffer, ...]:
        *_, head, columns = self.found.sizes
        overhang = max(*self.heights, _NARROW_HEIGHT, self.lanes)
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
        found, rows = self.found, volume(self.found.rows)
        batch, block = builder.parallel(volume(found.batch), ceildiv(rows, self.width))
        at, first = unravel(batch, found.batch), block * self.width

        def whole() -> None:
            _Queries(self, builder, at, first, self.vectors, self.heights).attend()

        def vector_by_vector() -> None:
            for n in builder.loop("part", self.vectors, stop=ceildiv(rows - first, self.lanes)):
                _Queries(
                    self, builder, at, first + n * self.lanes, 1, (_NARROW_HEIGHT,) * 2
                ).attend()

        is_full = less(first + self.width - self.lanes, rows) if self.vectors > 1 else less(0, 1)
        several = partial(builder.branch, is_full, whole, vector_by_vector)
        if self.lanes == 1 or not suits_one_query(found):
            several()
            return
        place = at | dict.fromkeys(found.rows, 0)
        one = OneQuery(self.nest, found, Lanes(builder, self.lanes), place, self.scratch()[:3])
        builder.branch(less(1, rows), several, partial(one.attend, self.block))


class _Queries:
    """Emits all the work on `vectors` of queries from `first` on."""

    def __init__(
        self,
        plan: AttentionPlan,
        builder: KernelBuilder,
        at: dict[Axis, Index],
        first: Index,
        vectors: int,
        heights: tuple[int, int],
    ) -> None:
        self.plan, self.found, self.builder, self.at = plan, plan.found, builder, at
        self.first, self.vectors, self.heights = first, vectors, heights
        self.lanes, self.single, self.width = (
            Lanes(builder, plan.lanes),
            Lanes(builder, 1),
            vectors * plan.lanes,
        )
        self.queries, self.scores, self.sums, self.largest, self.totals, self.factors = (
            plan.scratch()
        )
        *_, self.head, self.columns = self.found.sizes
        self.rows, self.keys = volume(self.found.rows), volume(self.found.keys)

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
            for tile in builder.loop(
                "tile", ceil_div(block, self.heights[0]), stop=ceildiv(count, self.heights[0])
            ):
                self._score(start, tile * self.heights[0])
            for vector in builder.loop("v", self.vectors):
                self._softmax(start, count, vector)
            for tile in builder.loop("tile", ceil_div(self.columns, self.heights[1])):
                self._weigh(start, count, tile * self.heights[1])
        for query in builder.loop("query", self.width, stop=self.rows - self.first):
            vector_loop(self.lanes, self.columns, 1, partial(self._write_result, query))

    def _transpose_query(self, query: Index, vectors: Sequence[Vector]) -> None:
        """Lanes beyond the last query repeat it."""
        at = self.at | unravel(minimum(self.first + query, self.rows - 1), self.found.rows)
        for vector in vectors:
            value = substitute(self.found.query, at | unravel(vector.position, self.found.dot.axes))
            place = self.queries.at(vector.position * self.width + query)
            self.lanes.write(place, value, vector.bounds)

    def _key_at(self, key: Index) -> dict[Axis, Index]:
        return self.at | unravel(key, self.found.keys)

    def _store(self, sums: list[list[Register]], buffer: Buffer, first: Index) -> None:
        for i, row in enumerate(sums):
            for j, total in enumerate(row):
                self.builder.add(Write(self._vector(buffer, first + i, j), total))

    def _score(self, start: Index, first: Index) -> None:
        builder, found, height = self.builder, self.found, self.heights[0]
        keys = [self._key_at(minimum(start + first + i, self.keys - 1)) for i in range(height)]
        sums = [
            [builder.let("sum", const(0, F32), self.plan.lanes) for _ in range(self.vectors)]
            for _ in keys
        ]

        def key(i: int, k: Index) -> Scalar:
            return self.single.value(substitute(found.key, keys[i] | unravel(k, found.dot.axes)))

        add_products(
            builder, sums, key, lambda j, k: self._vector(self.queries, k, j), self.head, self.head
        )
        self._store(sums, self.scores, first)

    def _softmax(self, start: Index, count: Index, vector: Index) -> None:
        builder, lanes, found = self.builder, self.lanes, self.found
        row, size = self.first + vector * lanes.count + lanes.lane, self.plan.block
        state = [self._vector(buffer, 0, vector) for buffer in (self.largest, self.totals)]
        softmax = RunningSoftmax(builder, exp, halvings(found), state)
        largest = builder.let("largest", softmax.largest)
        for key in builder.loop("key", size, stop=count):
            place = self._vector(self.scores, key, vector)
            score = found.score_from(builder.let("dot", place))
            score = substitute(score, self._key_at(start + key) | unravel(row, found.rows))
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

    def _weigh(self, start: Index, count: Index, first: Index) -> None:
        builder, found, height = self.builder, self.found, self.heights[1]
        columns = [
            unravel(minimum(first + i, self.columns - 1), found.columns) for i in range(height)
        ]
        factors = [
            builder.let("factor", self._vector(self.factors, 0, j)) for j in range(self.vectors)
        ]
        sums = [
            [
                builder.let(
                    "sum", self._vector(self.sums, minimum(first + i, self.columns - 1), j) * x
                )
                for j, x in enumerate(factors)
            ]
            for i in range(height)
        ]

        def value(i: int, k: Index) -> Scalar:
            return self.single.value(substitute(found.value, self._key_at(start + k) | columns[i]))

        add_products(
            builder,
            sums,
            value,
            lambda j, k: self._vector(self.scores, k, j),
            count,
            self.plan.block,
        )
        self._store(sums, self.sums, first)

    def _write_result(self, query: Index, vectors: Sequence[Vector]) -> None:
        found, nest = self.found, self.plan.nest
        for vector in vectors:
            sums = self.builder.let(
                "sums", self.lanes.value(self.sums.at(vector.position * self.width + query))
            )
            state = self.largest.at(query), self.totals.at(query), sums
            at = (
                self.at
                | unravel(self.first + query, found.rows)
                | unravel(vector.position, found.columns)
            )
            body = substitute(with_state(nest.body, state, halvings(found)), at)
            self.lanes.write(substitute(nest.store, at), body, vector.bounds)


def candidates(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    found, lanes = Attention.of(nest.body, nest.axes), target.lanes(F32)
    batch, queries, keys, head, columns = (max(size, 1) for size in found.sizes)

    def best(count: int, vectors: int, depth: int, heights: Sequence[int]) -> tuple[float, int]:
        return min((ceil_div(count, h) * cost.tile_cycles(h, vectors, depth), h) for h in heights)

    one_wide = cost.fitting_heights(1, target)
    narrow = best(keys, 1, head, one_wide)[0] + best(columns, 1, keys, one_wide)[0]

    def planned(vectors: int, heights: Sequence[int]) -> CpuCandidate:
        block = max(_SCORE_BYTES // (vectors * lanes * F32.size), _FEWEST_KEYS)
        scoring, tall = best(keys, vectors, head, heights)
        weighing, wide = best(columns, vectors, keys, heights)
        whole, rest = divmod(ceil_div(queries, lanes), vectors)
        cycles = batch * (whole * (scoring + weighing) + rest * narrow)
        cycles *= cost.imbalance(batch * (whole + bool(rest)))
        plan = AttentionPlan(nest, found, lanes, vectors, (tall, wide), block // tall * tall)
        excess = cost.register_excess(max(tall, wide), vectors, target)
        return Candidate(plan, "register tiles", cycles, excess)

    fitting = [planned(n, cost.fitting_heights(n, target)) for n in _VECTORS]
    spilling = [each for n in _VECTORS if (each := planned(n, cost.HEIGHTS)).excess]
    yield from sorted([*fitting, *spilling], key=lambda each: each.cycles or 0)
    yield Candidate(AttentionPlan(nest, found, 1, 1, (1, 1), _FEWEST_KEYS), PLAIN)


def variants(nest: Nest, target: CpuTarget) -> Iterator[CpuCandidate]:
    """Longer and shorter blocks of keys."""
    tiled = [x for x in candidates(nest, target) if x.tier != PLAIN and not x.excess]
    for each, scale in itertools.product(tiled, (2, 1 / 2, 4)):
        assert isinstance(each.plan, AttentionPlan)
        block = round_up(int(each.plan.block * scale), each.plan.heights[0])
        yield replace(each, plan=replace(each.plan, block=block))
