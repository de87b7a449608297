"""The contraction family: matrix products, and convolutions as implicit ones.

A workgroup has a tile of the result in registers. It steps along the depth through staged tiles of
both factors, and then applies the epilogue.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tilefit.ir.address import points, unravel, volume
from tilefit.ir.cached import cached_property
from tilefit.ir.index import Axis, Index, ceildiv
from tilefit.ir.kernel import Buffer
from tilefit.ir.patterns.contraction import Contraction, packed_contraction
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import cast
from tilefit.ir.term import rewrite, substitute
from tilefit.schedule.gpu.arithmetic import Arithmetic, arithmetics, tile_sizes
from tilefit.schedule.gpu.cost import Rounds, launch_cycles, least_cycles, moved_bytes, planned_size
from tilefit.schedule.gpu.plan import (
    BASE_REGISTERS,
    GpuPlan,
    Tier,
    Variants,
    Workgroup,
    most_threads,
)
from tilefit.schedule.gpu.product import RegisterTiling, Step, Tiling, Totals
from tilefit.schedule.gpu.staging import Pipeline, Staging
from tilefit.schedule.gpu.tiles import Factor
from tilefit.schedule.gpu.vectors import powers_of_two
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.targets.gpu import GpuTarget

_DIRECT_DEPTH = 4


@dataclass(frozen=True)
class _Problem:
    """The columns are the side that the result lies along in memory."""

    found: Contraction
    arithmetic: Arithmetic
    sizes: tuple[int, ...]  # that it is planned for: batch, rows, columns and depth


def _groups_and_stores(nest: Nest, problem: _Problem, tiling: Tiling) -> tuple[int, Rounds]:
    size, (batch, rows, columns, _) = nest.store.dtype.size, problem.sizes
    stored = tiling.rows * tiling.columns * size * moved_bytes(tiling.columns * size)
    groups = batch * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    return groups, Rounds(1, global_bytes=stored)


@dataclass(frozen=True)
class _TiledPlan(GpuPlan):
    family = "contraction"

    problem: _Problem
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def subgroup(self) -> int:
        return self.target.subgroup if self.problem.arithmetic.instruction else 1

    def parameters(self) -> Parameters:
        return {
            "rows": self.tiling.rows,
            "columns": self.tiling.columns,
            **self.tiling.parameters(),
        }

    def _launch_cycles(self, steps: Rounds) -> int:
        groups, stores = _groups_and_stores(self.nest, self.problem, self.tiling)
        return launch_cycles(self.target, self.footprint, groups, steps, stores)

    def emit(self, group: Workgroup) -> None:
        found, tiling = self.problem.found, self.tiling
        rows, columns = volume(found.rows), volume(found.columns)
        batch, down, across = group.parallel(
            volume(found.batch), ceildiv(rows, tiling.rows), ceildiv(columns, tiling.columns)
        )
        at, corner = unravel(batch, found.batch), (down * tiling.rows, across * tiling.columns)
        for row, column, values in self._multiply(group, at, corner).pieces():
            lanes = group.lanes(values.lanes)
            row, column = corner[0] + row, corner[1] + column + lanes.lane
            place = at | unravel(row, found.rows) | unravel(column, found.columns)
            total = group.let("total", cast(values, found.total.dtype))
            body = substitute(rewrite(self.nest.body, {found.total: total}.get), place)
            lanes.write(substitute(self.nest.store, place), body, ((row, rows), (column, columns)))

    @abstractmethod
    def _multiply(
        self, group: Workgroup, at: dict[Axis, Index], corner: tuple[Index, Index]
    ) -> Totals: ...


@dataclass(frozen=True)
class StagedPlan(_TiledPlan):
    depth: int
    stages: int

    @cached_property
    def _staging(self) -> Staging:
        tiling, (lhs, rhs) = self.tiling, self.problem.arithmetic.factors
        tiles = (
            tiling.laid_out(lhs.tile("lhs", tiling.rows, self.depth, self.stages)),
            tiling.laid_out(rhs.tile("rhs", tiling.columns, self.depth, self.stages)),
        )
        return Staging((lhs, rhs), tiles, self.target)

    def scratch(self) -> tuple[Buffer, ...]:
        return *self._staging.buffers, *self.tiling.scratch()

    @property
    def registers(self) -> int:
        return BASE_REGISTERS + self.tiling.registers + self._staging.registers(self.threads)

    def parameters(self) -> Parameters:
        return super().parameters() | {"depth": self.depth, "stages": self.stages}

    def describe(self) -> str:
        tile = f"{self.tiling.rows}x{self.tiling.columns}x{self.depth}"
        return f"contraction: {tile} tiles, {self._staging.describe()}, {self.tiling.describe()}"

    def cycles(self) -> int:
        steps = ceil_div(self.problem.sizes[3], self.depth)
        work = self.tiling.work(self.depth, self.target)
        return self._launch_cycles(self._staging.rounds(steps, work, self.threads))

    def _multiply(
        self, group: Workgroup, at: dict[Axis, Index], corner: tuple[Index, Index]
    ) -> Totals:
        staging = self._staging
        lhs, rhs = staging.tiles
        totals = self.tiling.start(group, lhs.is_transposed, rhs.is_transposed)
        pipeline = Pipeline(group, staging, at, volume(self.problem.found.total.axes))
        pipeline.begin(corner)
        for _, stage in pipeline.steps(corner):
            totals.add_product(Step(lhs, stage), Step(rhs, stage), self.depth)
        return totals


@dataclass(frozen=True)
class DirectPlan(_TiledPlan):
    """Each thread reads its own factors from global memory."""

    tiling: RegisterTiling

    @property
    def is_fallback(self) -> bool:
        return True

    @property
    def registers(self) -> int:
        return BASE_REGISTERS + 2 * self.tiling.registers

    def describe(self) -> str:
        tile = f"{self.tiling.rows}x{self.tiling.columns}"
        return f"contraction: {tile} tiles, not staged, {self.tiling.describe()}"

    def cycles(self) -> int:
        work = self.tiling.work(_DIRECT_DEPTH, self.target)
        steps = ceil_div(self.problem.sizes[3], _DIRECT_DEPTH)
        # The first cache takes the place of shared memory, and keeps less well.
        moved = (
            2 * (self.tiling.rows + self.tiling.columns) * _DIRECT_DEPTH * self.tiling.dtype.size
        )
        return self._launch_cycles(work._replace(times=steps, global_bytes=moved))

    def _multiply(
        self, group: Workgroup, at: dict[Axis, Index], corner: tuple[Index, Index]
    ) -> Totals:
        lhs, rhs = self.problem.arithmetic.factors
        totals = self.tiling.start(group, lhs.is_transposed, rhs.is_transposed)
        for step in group.loop("step", ceildiv(volume(lhs.depth), _DIRECT_DEPTH)):
            start = step * _DIRECT_DEPTH
            elements = lhs.from_corner(at, corner[0], start), rhs.from_corner(at, corner[1], start)
            totals.add_elements(*elements, _DIRECT_DEPTH)
        return totals


def _problems(nest: Nest, target: GpuTarget) -> list[_Problem]:
    found = packed_contraction(nest.body, nest.axes)
    sides = nest.most_rows or planned_size(found.rows), planned_size(found.columns)
    if nest.axes[-1] in found.rows:
        found, sides = Contraction.of(found.total, found.rhs, found.lhs, nest.axes), sides[::-1]
    depth = found.total.axes
    factors = Factor(found.lhs, found.rows, depth), Factor(found.rhs, found.columns, depth)
    sizes = points(found.batch), *sides, planned_size(depth)
    return [_Problem(found, arithmetic, sizes) for arithmetic in arithmetics(factors, target)]


def _tilings(problem: _Problem, target: GpuTarget) -> Iterator[Tiling]:
    instruction, (_, rows, columns, _) = problem.arithmetic.instruction, problem.sizes
    least = (16, 16) if instruction else (4, 4)
    threads = powers_of_two(most_threads(target, max(target.subgroup, 32)), most_threads(target))
    sizes = tile_sizes(rows, least[0], 256), tile_sizes(columns, least[1], 256)
    for m, n in product(*sizes):
        for count in threads:
            yield from problem.arithmetic.tilings(m, n, count, target)
    if not instruction:  # a product too small to give each thread one result
        yield from problem.arithmetic.tilings(8, 8, most_threads(target, 64), target)


def _staged(nest: Nest, target: GpuTarget, problem: _Problem) -> Iterator[Variants]:
    factors, whole = problem.arithmetic.factors, problem.sizes[3]
    stage_counts = Staging.stage_counts(factors, target)

    def variants(tiling: Tiling) -> Iterator[GpuPlan]:
        depths = tiling.depths()
        for depth in (d for d in depths if d < 2 * whole or d == depths[0]):
            for stages in stage_counts:
                yield StagedPlan(nest, target, problem, tiling, depth, stages)

    for tiling in _tilings(problem, target):
        # However the depth is cut into steps, each of its elements is staged and multiplied.
        sides = zip(factors, (tiling.rows, tiling.columns), strict=True)
        staged = sum(outer * factor.value.dtype.size for factor, outer in sides)
        each = tiling.work(1, target)
        steps = Rounds(whole, each.arithmetic, each.shared_bytes + staged, staged)
        groups, stores = _groups_and_stores(nest, problem, tiling)
        yield Variants(least_cycles(target, groups, steps, stores), variants(tiling))


def tiers(nest: Nest, target: GpuTarget) -> Iterator[Tier]:
    problems = _problems(nest, target)
    for problem in problems:
        yield Tier(problem.arithmetic.name, _staged(nest, target, problem))
    direct = (
        DirectPlan(nest, target, problems[-1], tiling)
        for tiling in _tilings(problems[-1], target)
        if isinstance(tiling, RegisterTiling) and max(tiling.each) <= 4
    )
    yield Tier("not staged", direct)
