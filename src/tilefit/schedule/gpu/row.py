"""The row family: a team of threads for each row reduces it, then computes what follows on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilefit.ir.address import contiguous_run, points, unravel, volume
from tilefit.ir.index import Axis, Index, ceildiv, minimum
from tilefit.ir.kernel import Buffer
from tilefit.ir.reduction import Reduce
from tilefit.ir.rounding import ceil_div
from tilefit.ir.scalar import Scalar, within
from tilefit.ir.term import Term, rewrite, substitute
from tilefit.schedule.accumulating import accumulate, across_lanes, start_state
from tilefit.schedule.gpu.cost import LOADS_IN_FLIGHT, Rounds, launch_cycles, moved_bytes
from tilefit.schedule.gpu.plan import (
    BASE_REGISTERS,
    GpuPlan,
    Workgroup,
    most_threads,
    usable_subgroup,
)
from tilefit.schedule.gpu.reducing import InTeams, Teams, with_reductions_done
from tilefit.schedule.gpu.vectors import (
    ThreadLanes,
    element_bytes,
    main_read,
    most_lanes,
    powers_of_two,
    widest_vector,
)
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.schedule.vectorize import Bounds
from tilefit.targets.gpu import GpuTarget

# So few steps are written out. Later passes then repeat the first one's reads, which the emitter
# merges, so a short row stays in registers.
_WRITTEN_OUT = LOADS_IN_FLIGHT


@dataclass(frozen=True)
class RowPlan(InTeams, GpuPlan):
    family = "row"

    teams: Teams
    width: int
    stands_in: bool = False

    @property
    def registers(self) -> int:
        return BASE_REGISTERS + self.width * (2 + _WRITTEN_OUT) * (not self.stands_in)

    @property
    def is_fallback(self) -> bool:
        return self.stands_in

    def scratch(self) -> tuple[Buffer, ...]:
        return tuple(
            buffer
            for number, total in enumerate(self.nest.reductions)
            for buffer in self.teams.scratch(f"parts{number}", [x.dtype for x in total.identities])
        )

    def parameters(self) -> Parameters:
        return {"rows": self.teams.count, "row_threads": self.teams.span, "lanes": self.width}

    def describe(self) -> str:
        teams = f"{self.teams.count} rows of {self.teams.span} threads"
        return f"row: {len(self.nest.reductions)} reductions, {teams}, vectors of {self.width}"

    def cycles(self) -> int:
        size, step = element_bytes(self.nest.body), self._step
        issue = 12 * self.threads / self.target.machine.multiplies
        work = [Rounds(len(self.nest.reductions), stall=self.teams.stall)]
        passes = [(main_read(total), total.axes) for total in self.nest.reductions]
        for read, axes in (*passes, (self.nest.store, self.nest.axes_in_row)):
            address = 0 if read is None else read.address
            run = min(step, points(contiguous_run(address, axes))) * size
            moved = self.teams.count * min(step, points(axes)) * size * moved_bytes(run)
            steps = ceil_div(points(axes), step)
            work.append(Rounds(steps, issue, 0, moved, lookahead=min(steps, _WRITTEN_OUT)))
        groups = ceil_div(points(self.nest.row_axes), self.teams.count)
        return launch_cycles(self.target, self.footprint, groups, *work)

    @property
    def _step(self) -> int:
        return self.teams.span * self.width

    def emit(self, group: Workgroup) -> None:
        rows, span = volume(self.nest.row_axes), self.teams.span
        (block,) = group.parallel(ceildiv(rows, self.teams.count))
        row = block * self.teams.count + group.thread // span
        # Teams beyond the last row repeat it, since they must still reach each barrier.
        at = unravel(minimum(row, rows - 1), self.nest.row_axes)
        known: dict[Term, Scalar] = {}
        for number, total in enumerate(self.nest.reductions):
            known[total] = self._reduce(group, f"parts{number}", total, at, known)
        for store, value in self.nest.statistics:
            value, is_first = substitute(rewrite(value, known.get), at), (group.thread % span, 1)
            group.lanes(1).write(substitute(store, at), value, ((row, rows), is_first))
        if not (rest := self.nest.along_row):
            return
        store, body = substitute(rest.store, at), rewrite(rest.body, known.get)
        lanes = group.lanes(self.width)
        for place, bounds in self._sweep(group, lanes, self.nest.axes_in_row):
            value = substitute(body, at | place)
            lanes.write(substitute(store, place), value, ((row, rows), *bounds))

    def _sweep(
        self, group: Workgroup, lanes: ThreadLanes, axes: tuple[Axis, ...]
    ) -> Iterator[tuple[dict[Axis, Index], Bounds]]:
        size, span = volume(axes), self.teams.span
        count = ceildiv(size, span * lanes.count)
        is_short = isinstance(count, int) and count <= _WRITTEN_OUT and not self.stands_in
        for step in range(count) if isinstance(count, int) and is_short else group.loop("v", count):
            position = (step * span + group.thread % span) * lanes.count + lanes.lane
            yield unravel(position, axes), ((position, size),)

    def _reduce(
        self,
        group: Workgroup,
        name: str,
        total: Reduce,
        at: dict[Axis, Index],
        known: dict[Term, Scalar],
    ) -> Scalar:
        values = [substitute(rewrite(value, known.get), at) for value in total.values]
        if total.reducer.in_order:
            return with_reductions_done(group.lanes(), total.rebuild(values))
        lanes = group.lanes(self.width)
        state = start_state(lanes, total)
        for place, bounds in self._sweep(group, lanes, total.axes):
            terms = (substitute(value, place) for value in values)
            masked = map(within, [bounds] * len(state), terms, total.identities)
            accumulate(lanes, total, state, tuple(map(lanes.value, masked)))
        own = across_lanes(group, total, state)
        return self.teams.combine(group, name, total.reducer, own)[total.pick]


def candidates(nest: Nest, target: GpuTarget) -> Iterator[RowPlan]:
    first = nest.reductions[0]
    most = most_lanes(element_bytes(first))
    for width in powers_of_two(1, widest_vector(first.values[0], first.axes, most)):
        for threads in {most_threads(target, wanted) for wanted in (64, 128, 256, 1024)}:
            widest = 1 if any(total.reducer.in_order for total in nest.reductions) else threads
            for span in powers_of_two(1 if threads <= 256 else threads, widest):
                teams = Teams(threads, span, usable_subgroup(threads, target))
                yield RowPlan(nest, target, teams, width)


def plain(nest: Nest, target: GpuTarget) -> RowPlan:
    return RowPlan(nest, target, Teams(most_threads(target, 64), 1, 1), 1, stands_in=True)
