"""Attention in tiles through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from tilefit.ir.address import volume
from tilefit.ir.cached import cached_property
from tilefit.ir.dtypes import F16, F32
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer, Write
from tilefit.ir.patterns.attention import Attention
from tilefit.ir.reduction import MAX, SUM
from tilefit.ir.rounding import ceil_div, round_up
from tilefit.ir.scalar import Scalar, apply
from tilefit.schedule.builder import in_bounds
from tilefit.schedule.gpu.arithmetic import Arithmetic, arithmetics, tile_sizes
from tilefit.schedule.gpu.attention import AttentionPlan
from tilefit.schedule.gpu.cost import (
    BARRIER_LATENCY,
    BARRIER_SLOTS,
    Rounds,
    launch_cycles,
)
from tilefit.schedule.gpu.plan import (
    BASE_REGISTERS,
    GpuPlan,
    Tier,
    Workgroup,
    most_threads,
    usable_subgroup,
)
from tilefit.schedule.gpu.product import Step, Tiling
from tilefit.schedule.gpu.reducing import Teams
from tilefit.schedule.gpu.staging import Feed, Pipeline, Staging
from tilefit.schedule.gpu.tiles import BANK_CHUNKS, Factor, Tile
from tilefit.schedule.gpu.vectors import WIDEST_BYTES, lanes_of, powers_of_two
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.schedule.softmax import OnlineSoftmax, larger
from tilefit.targets.gpu import GpuTarget

_SOFTMAX_OPS = 12  # for each score
_MOST_SCORES = 32  # of one thread


@dataclass(frozen=True)
class FlashPlan(AttentionPlan):
    """For each block of keys: a tiled product for the scores, a softmax, and one for the result.

    Both products step through their depth in staged tiles, so the head may be of any size.
    """

    arithmetic: Arithmetic
    scoring: Tiling  # queries by keys
    weighing: Tiling  # queries by the columns of the values
    depths: tuple[int, int]  # of a step in each
    stages: int
    keeps_queries: bool  # whole, in shared memory; otherwise they are staged beside the keys

    @property
    def threads(self) -> int:
        return self.scoring.threads

    @property
    def subgroup(self) -> int:
        return self.target.subgroup if self.arithmetic.instruction else self._teams.least_subgroup

    @property
    def halved(self) -> Scalar | None:
        """Values in f16 cannot overflow a sum, and weights in f16 have no range to spare."""
        instruction = self.arithmetic.instruction
        return None if instruction and instruction.operand is F16 else super().halved

    @cached_property
    def _teams(self) -> Teams:
        """Neighbouring threads have different rows, which start in different banks."""
        span, subgroup = (
            self.threads // self.scoring.rows,
            usable_subgroup(self.threads, self.target),
        )
        return Teams(self.threads, span, subgroup, BANK_CHUNKS)

    @cached_property
    def _queries(self) -> Tile:
        depth, head = self.depths[0], self.found.sizes[3]
        size = (round_up(head, depth), 1) if self.keeps_queries else (depth, self.stages)
        return self.scoring.laid_out(self.arithmetic.factors[0].tile("q", self.scoring.rows, *size))

    @cached_property
    def _stagings(self) -> tuple[Staging, Staging]:
        (query, key, value), stages = self.arithmetic.factors, self.stages
        keys = self.scoring.laid_out(key.tile("k", self.scoring.columns, self.depths[0], stages))
        values = value.tile("v", self.weighing.columns, self.depths[1], stages)
        kept = int(self.keeps_queries)
        return (
            Staging((query, key)[kept:], (self._queries, keys)[kept:], self.target),
            Staging((value,), (self.weighing.laid_out(values),), self.target),
        )

    @cached_property
    def _scores(self) -> tuple[Tile, Tile]:
        """The raw products, and the weights. They are one tile where they can be."""
        shape, (query, key, _) = (self.scoring.rows, self.scoring.columns), self.arithmetic.factors
        scores = self.scoring.for_results(Tile("scores", F32, *shape, False), key.is_transposed)
        if self.arithmetic.instruction is None:
            return scores, scores
        weights = self.weighing.laid_out(Tile("scores", query.value.dtype, *shape, False))
        return scores, scores if weights == scores else weights._replace(name="weights")

    @cached_property
    def _row_buffers(self) -> list[Buffer]:
        return [Buffer(name, F32, self.scoring.rows) for name in ("factors", "totals")]

    def scratch(self) -> tuple[Buffer, ...]:
        tiles = (self._queries, *self._stagings[0].tiles, *self._stagings[1].tiles, *self._scores)
        return (
            *dict.fromkeys(tile.buffer for tile in tiles),
            *self._row_buffers,
            *self._teams.scratch("parts", [F32]),
            *self.weighing.scratch(),
        )

    @property
    def registers(self) -> int:
        held = sum(staging.registers(self.threads) for staging in self._stagings)
        busiest = max(self.scoring.registers + self.weighing.accumulators, self.weighing.registers)
        return 2 * BASE_REGISTERS + held + busiest

    def parameters(self) -> Parameters:
        return {
            "queries": self.scoring.rows,
            "keys": self.scoring.columns,
            "columns": self.weighing.columns,
            "head_step": self.depths[0],
            "key_step": self.depths[1],
            "stages": self.stages,
            "keeps_queries": int(self.keeps_queries),
            **self.weighing.parameters(),
        }

    def describe(self) -> str:
        tile = f"{self.scoring.rows} queries x {self.scoring.columns} keys"
        steps = f"{self.weighing.columns} columns, steps of {self.depths[0]} and {self.depths[1]}"
        work = f"{self._stagings[1].describe()}, {self.weighing.describe()}"
        return f"attention: {tile}, {steps}, {work}" + ", queries kept" * self.keeps_queries

    def cycles(self) -> int:
        target, (_, _, keys, head, _), block = self.target, self.found.sizes, self.scoring.columns
        blocks, scores = ceil_div(keys, block), self.scoring.rows * block
        steps = ceil_div(head, self.depths[0]), block // self.depths[1]
        work = [
            staging.rounds(blocks * count, tiling.work(depth, target), self.threads)
            for staging, count, tiling, depth in zip(
                self._stagings, steps, (self.scoring, self.weighing), self.depths, strict=True
            )
        ]
        ops = scores * _SOFTMAX_OPS + self.weighing.rows * self.weighing.columns
        ops += 4 * BARRIER_SLOTS * self.threads
        stall = self._teams.stall + 2 * BARRIER_LATENCY
        work.append(Rounds(blocks, ops / target.machine.multiplies, 12 * scores, 0, stall))
        groups = self.groups(self.weighing.rows, self.weighing.columns)
        return launch_cycles(target, self.footprint, groups, *work)

    def emit(self, group: Workgroup) -> None:
        found, block, (scores, weights) = self.found, self.scoring.columns, self._scores
        at, top, left = self.begin(group, self.weighing.rows, self.weighing.columns)
        queries, keys, (values,) = (
            self._queries,
            self._stagings[0].tiles[-1],
            self._stagings[1].tiles,
        )
        if self.keeps_queries:
            Feed(group, self.arithmetic.factors[0], queries, at, top).fill()
        result = self.weighing.start(group, False, values.is_transposed)
        softmax = self.softmax(group)
        scoring = Pipeline(group, self._stagings[0], at, volume(found.dot.axes))
        weighing = Pipeline(group, self._stagings[1], at, block)
        blocks = ceildiv(volume(found.keys), block)
        for _ in group.when(in_bounds([(0, volume(found.keys))])):  # or there is none to ask for
            scoring.begin((top, 0)[self.keeps_queries :])
            for number in group.loop("block", blocks):
                first, following = number * block, minimum(number + 1, blocks - 1) * block
                dots = self.scoring.start(group, queries.is_transposed, keys.is_transposed)
                for step, stage in scoring.steps((top, first)[self.keeps_queries :]):
                    where = (0, step * self.depths[0]) if self.keeps_queries else (stage, 0)
                    dots.add_product(Step(queries, *where), Step(keys, stage), self.depths[0])
                dots.store(group, scores)
                # The values, and the next keys, arrive during the softmax.
                weighing.begin((left,), first)
                scoring.begin((top, following)[self.keeps_queries :])
                group.barrier()
                self._softmax(group, at, top, first, softmax)
                group.barrier()
                result.scale_rows(self._row_buffers[0])
                for step, stage in weighing.steps((left,), first):
                    depth = self.depths[1]
                    result.add_product(Step(weights, 0, step * depth), Step(values, stage), depth)
        (total,) = self._teams.combine(group, "parts", SUM, (softmax.total,))
        self._publish(group, (softmax.largest, total))
        group.barrier()
        for row, column, sums in result.pieces():
            lanes = group.lanes(sums.lanes)
            by_row = [group.let("row", buffer.at(row)) for buffer in self._row_buffers]
            state = by_row[0], by_row[1], group.let("sums", sums)
            self.write_result(lanes, at, top + row, left + column + lanes.lane, state)

    def _publish(self, group: Workgroup, values: tuple[Scalar, ...]) -> None:
        row, member = self._teams.place(group.thread)
        for _ in group.when(in_bounds([(member, 1)])):
            for buffer, value in zip(self._row_buffers, values, strict=False):
                group.add(Write(buffer.at(row), value))

    def _softmax(
        self,
        group: Workgroup,
        at: dict[Axis, Index],
        top: Index,
        first: Index,
        softmax: OnlineSoftmax,
    ) -> None:
        """A team has a row. Each member sums its own weights, and only the maximum is shared."""
        (scores, weights), (row, member) = self._scores, self._teams.place(group.thread)
        own = self.scoring.columns // self._teams.span
        lanes = group.lanes(min(own, WIDEST_BYTES // weights.dtype.size))
        columns = [member * own + n + lanes.lane for n in range(0, own, lanes.count)]
        values: list[Scalar] = []
        for column in columns:
            score = self.score(scores.at(row, column), at, top + row, first + column)
            values.append(group.let("score", lanes.value(score), lanes.count))

        def folded(op: Callable[[Scalar, Scalar], Scalar], vectors: list[Scalar]) -> Scalar:
            vector = group.let("folded", reduce(op, vectors))
            return reduce(op, [lanes_of(vector, lane) for lane in range(lanes.count)])

        own_largest = group.let("largest", folded(larger, values))
        (largest,) = self._teams.combine(group, "parts", MAX, (own_largest,))
        factor = softmax.rebase(apply("max", softmax.largest, largest))
        values = list(map(softmax.weight, values))
        softmax.add(folded(Scalar.__add__, values))
        for column, value in zip(columns, values, strict=True):
            lanes.write(weights.at(row, column), self.arithmetic.staged(value))
        self._publish(group, (factor,))


def tiers(nest: Nest, target: GpuTarget) -> Iterator[Tier]:
    found = Attention.of(nest.body, nest.axes)
    factors = (
        Factor(found.query, found.rows, found.dot.axes),
        Factor(found.key, found.keys, found.dot.axes),
        Factor(found.value, found.columns, found.keys),
    )
    for arithmetic in arithmetics(factors, target):
        yield Tier(arithmetic.name, _candidates(nest, target, found, arithmetic))


def _candidates(
    nest: Nest, target: GpuTarget, found: Attention, arithmetic: Arithmetic
) -> Iterator[GpuPlan]:
    _, queries, keys, head, columns = found.sizes
    least = 16 if arithmetic.instruction else 8
    keeping = (False, True) if isinstance(volume(found.dot.axes), int) else (False,)
    for m, n, width, threads in product(
        tile_sizes(queries, least, 128),
        [2 * least, *tile_sizes(keys, 4 * least, 128)],
        tile_sizes(columns, least, 512)[-4:],
        powers_of_two(most_threads(target, 64), most_threads(target)),
    ):
        if m > threads or not 2 <= m * n // threads <= _MOST_SCORES:
            continue
        tilings = (arithmetic.tilings(m, size, threads, target) for size in (n, width))
        for scoring, weighing in product(*tilings):
            for choices in product(_depths(scoring, weighing, head), (1, 2), keeping):
                yield FlashPlan(nest, target, found, arithmetic, scoring, weighing, *choices)


def _depths(scoring: Tiling, weighing: Tiling, head: int) -> set[tuple[int, int]]:
    """Pairs whose staged tiles are about as large as each other."""
    first = [d for d in scoring.depths() if d < 2 * head] or scoring.depths()[:1]
    second = [d for d in weighing.depths() if d <= scoring.columns]
    return {
        (depth, min(second, key=lambda d: abs(d * weighing.columns - depth * scoring.columns)))
        for depth in first
        if second
    }
