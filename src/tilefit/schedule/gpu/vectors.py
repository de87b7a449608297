"""Vectors within one thread. A GPU moves them whole only if they are aligned and share a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tilefit.ir.address import stride_along, unravel, volume
from tilefit.ir.index import Axis, Index, exact_quotient
from tilefit.ir.kernel import Read, Shuffle, Stack, Write
from tilefit.ir.patterns.accesses import main_access
from tilefit.ir.scalar import Apply, Bound, IndexValue, Scalar, Within
from tilefit.ir.term import find, free, substitute
from tilefit.schedule.builder import in_bounds
from tilefit.schedule.vectorize import Bounds, Lanes, Lowering

WIDEST_BYTES = 16
_MOST_LANES = 8


def powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(max(most, 0).bit_length()) if 1 << n >= least]


def most_lanes(element_bytes: int) -> int:
    return min(WIDEST_BYTES // element_bytes, _MOST_LANES)


def divides(divisor: int, index: Index) -> bool:
    return exact_quotient(index, divisor) is not None


def lanes_of(vector: Scalar, start: int, count: int = 1) -> Scalar:
    if vector.lanes in (1, count):
        return vector
    if isinstance(vector, Stack):
        return stack(vector.values[start : start + count])
    return Shuffle(vector, tuple(range(start, start + count)))


def stack(values: Sequence[Scalar]) -> Scalar:
    return values[0] if len(values) == 1 else Stack(tuple(values))


def _for_all_lanes(bound: Bound, lane: Index) -> Bound:
    """The bound without the lane, if no vector can lie across its ends."""
    index, extent = bound
    if isinstance(lane, Axis) and isinstance(lane.extent, int) and stride_along(index, lane) == 1:
        first = index - lane
        if divides(lane.extent, first) and divides(lane.extent, extent):
            return first, extent
    return bound


def main_read(value: Scalar) -> Read | None:
    return main_access(find(Read, value))


def element_bytes(value: Scalar) -> int:
    """Those of the main read, or else of the value."""
    read = main_read(value)
    return (value if read is None else read).dtype.size


def widest_vector(value: Scalar, axes: Sequence[Axis], most: int) -> int:
    """How many steps through the flattened `axes` the main read of `value` can take at once."""
    for width in reversed(powers_of_two(2, most)):
        count = exact_quotient(volume(axes), width)
        if count is None:
            continue
        lane = Axis("lane", width)
        moved = substitute(value, unravel(Axis("vector", count) * width + lane, axes))
        read = main_read(moved)
        guards = [_for_all_lanes(b, lane) for guard in find(Within, moved) for b in guard.bounds]
        if read is None or any(lane in free(index) for index, _ in guards):
            continue
        if stride_along(read.address, lane) == 1 and divides(width, read.address - lane):
            return width
    return 1


class ThreadLanes(Lanes):
    def lowering(self, bounds: Sequence[Bound]) -> Lowering:
        return _AlignedLowering(self, [_for_all_lanes(bound, self.lane) for bound in bounds])

    def write(self, place: Read, scalar: Scalar, bounds: Bounds = ()) -> None:
        for rest in self.where(bounds):
            super().write(place, scalar, rest)

    def where(self, bounds: Bounds) -> Iterator[Bounds]:
        """Branches on the bounds that all lanes share. Gives the others."""
        bounds = tuple(_for_all_lanes(bound, self.lane) for bound in bounds)
        own = tuple(bound for bound in bounds if self.lane in free(bound[0]))
        for _ in self.builder.when(in_bounds([bound for bound in bounds if bound not in own])):
            yield own


class _AlignedLowering(Lowering):
    def _piece(self, place: Read) -> int:
        """The most lanes that one access to `place` can serve."""
        if self.stride(place.address) != 1 or any(self.varies(i) for i, _ in self.bounds or ()):
            return 1
        first = place.address - self.lanes.lane
        most = min(self.count, WIDEST_BYTES // place.dtype.size)
        return max(width for width in powers_of_two(1, most) if divides(width, first))

    def lower(self, scalar: Scalar) -> Scalar:
        match scalar:
            case Apply(_, operands):  # functions are expanded later, once types are settled
                return scalar.rebuild([self.value(operand) for operand in operands])
            case IndexValue() if self.varies(scalar):
                return self.lane_by_lane(scalar)
            case Read() if self.varies(scalar):
                return self._read(scalar)
            case Within(bounds, value, fill):
                shared = tuple(_for_all_lanes(bound, self.lanes.lane) for bound in bounds)
                if any(self.varies(index) for index, _ in shared):
                    return self.lane_by_lane(scalar)
                return super().lower(Within(shared, value, fill))
        return super().lower(scalar)

    def _read(self, read: Read) -> Scalar:
        width = self._piece(read)
        if width == 1:
            return self.lane_by_lane(read)
        first, mask = self.index(read.address), self.optional_mask()
        parts = [Read(read.buffer, first + at, width, mask) for at in range(0, self.count, width)]
        if len(parts) == 1:
            return parts[0]
        return stack([lanes_of(part, lane) for part in parts for lane in range(width)])

    def write(self, place: Read, scalar: Scalar) -> None:
        if self.bounds is None:
            return
        value, width = self.value(scalar), self._piece(place)
        if width < self.count:
            value = self.builder.let("value", value, self.count)
        for at in range(0, self.count, width):
            lane = self.single_lane(at)
            address = lane.index(substitute(place.address, {self.lanes.lane: at}))
            write = Write(Read(place.buffer, address, width, None), lanes_of(value, at, width))
            self.builder.branch(lane.mask(lane.bounds), partial(self.builder.add, write))
