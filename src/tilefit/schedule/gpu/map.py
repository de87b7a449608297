"""The map family: each thread computes one vector, and neighbours write neighbouring addresses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilefit.ir.address import points, typical_stride, unravel, volume
from tilefit.ir.evaluation import estimate
from tilefit.ir.index import Index, ceildiv
from tilefit.ir.kernel import Read
from tilefit.ir.rounding import ceil_div
from tilefit.ir.term import find, substitute
from tilefit.schedule.builder import in_bounds
from tilefit.schedule.gpu.cost import LOADS_IN_FLIGHT, Rounds, launch_cycles, moved_bytes
from tilefit.schedule.gpu.plan import BASE_REGISTERS, GpuPlan, Workgroup, most_threads
from tilefit.schedule.gpu.reducing import with_reductions_done
from tilefit.schedule.gpu.vectors import (
    divides,
    element_bytes,
    main_read,
    most_lanes,
    powers_of_two,
)
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Parameters
from tilefit.targets.gpu import GpuTarget


@dataclass(frozen=True)
class MapPlan(GpuPlan):
    family = "map"

    group_size: int
    width: int
    stands_in: bool = False  # for a plan of another family, or a wider one

    @property
    def threads(self) -> int:
        return self.group_size

    @property
    def registers(self) -> int:
        return BASE_REGISTERS + 3 * self.width

    @property
    def is_fallback(self) -> bool:
        return self.stands_in

    def parameters(self) -> Parameters:
        return {"threads": self.threads, "lanes": self.width}

    def describe(self) -> str:
        return f"map: {self.threads} threads, {self.width} elements each"

    def cycles(self) -> int:
        nest, elements = self.nest, self.threads * self.width
        read, taps = main_read(nest.body), sum(points(total.axes) for total in nest.reductions)
        size = 0.0
        if read is not None:
            is_spread = any(axis in read.free for axis in nest.axes[-1:])
            stride = typical_stride(read.address, nest.axes[-1]) if is_spread else 1
            size = read.dtype.size * min(stride, moved_bytes(read.dtype.size))
        operands = len(find(Read, nest.body))
        issue = (operands + 8) * self.threads / self.target.machine.multiplies
        work = (
            Rounds(taps, issue, 0, elements * size, lookahead=LOADS_IN_FLIGHT),
            Rounds(1, issue, 0, elements * (size * (not taps) + nest.store.dtype.size)),
        )
        groups = ceil_div(points(nest.axes), elements)
        return launch_cycles(self.target, self.footprint, groups, *work)

    def emit(self, group: Workgroup) -> None:
        size = volume(self.nest.axes)
        (block,) = group.parallel(ceildiv(size, self.threads * self.width))
        first = (block * self.threads + group.thread) * self.width
        whole = partial(self._vector, group, self.width, first)
        if divides(self.width, size):
            group.branch(in_bounds([(first, size)]), whole)
            return

        def tail() -> None:
            for position in group.loop("tail", size, first):
                self._vector(group, 1, position)

        group.branch(in_bounds([(first + self.width - 1, size)]), whole, tail)

    def _vector(self, group: Workgroup, width: int, first: Index) -> None:
        lanes = group.lanes(width)
        at = unravel(first + lanes.lane, self.nest.axes)
        body = with_reductions_done(lanes, substitute(self.nest.body, at))
        lanes.write(substitute(self.nest.store, at), body)


def candidates(nest: Nest, target: GpuTarget) -> Iterator[MapPlan]:
    """The widest vector is one full access to the narrowest of the main read and the result."""
    most = most_lanes(min(element_bytes(nest.body), nest.store.dtype.size))
    last = nest.axes[-1].extent if nest.axes else 1
    for width in powers_of_two(1, most):
        if divides(width, last) or (len(nest.axes) == 1 and estimate(last) > width):
            for threads in {most_threads(target, wanted) for wanted in (64, 128, 256)}:
                yield MapPlan(nest, target, threads, width)


def plain(nest: Nest, target: GpuTarget) -> MapPlan:
    """It runs any nest whose points are independent, with no shared memory."""
    return MapPlan(nest, target, most_threads(target, 64), 1, stands_in=True)
