"""A vectorised, unrolled loop over one axis, with a masked tail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilefit.ir.index import Index, ceildiv
from tilefit.ir.scalar import Scalar
from tilefit.ir.term import find
from tilefit.schedule.builder import TRUE, less
from tilefit.schedule.nest import Nest
from tilefit.schedule.vectorize import Bounds, Lanes
from tilefit.targets.cpu import CpuTarget


@dataclass(frozen=True)
class Vector:
    """Positions along an axis, in terms of the lane. A tail has bounds that mask its excess."""

    position: Index
    bounds: Bounds = ()


def vector_loop(
    lanes: Lanes,
    extent: Index,
    unroll: int,
    body: Callable[[Sequence[Vector]], None],
    chunk: tuple[Index, int] | None = None,
) -> None:
    """Call `body` on up to `unroll` vectors at a time, to cover `range(extent)`.

    `chunk` is (which, size), to cover one chunk only. The size is a multiple of a whole step.
    """
    builder, width, step = lanes.builder, lanes.count, lanes.count * unroll
    whole = extent // step
    which, size = chunk or (0, 0)
    steps = builder.block_of("v", whole, which, size // step) if chunk else builder.loop("v", whole)
    for index in steps:
        body([Vector(index * step + n * width + lanes.lane) for n in range(unroll)])

    def masked(vector: Index) -> Vector:
        position = whole * step + vector * width + lanes.lane
        return Vector(position, ((position, extent),))

    def tail() -> None:
        vectors = ceildiv(extent % step, width)
        if isinstance(vectors, int):
            body([masked(vector) for vector in range(vectors)])
            return
        for vector in builder.loop("tail", unroll, stop=vectors):
            body([masked(vector)])

    if extent % step != 0:
        builder.branch(less(extent - 1, (which + 1) * size) if chunk else TRUE, tail)


def lane_count(nest: Nest, target: CpuTarget) -> int:
    """As many lanes as a register holds of the narrowest type that the nest computes in."""
    return max(target.lanes(term.dtype) for term in find(Scalar, nest.body, nest.store))
