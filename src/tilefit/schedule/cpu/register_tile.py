"""The innermost loop of a product whose operands are at hand: scalars broadcast against vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilefit.ir.index import Index
from tilefit.ir.kernel import Dot, Register
from tilefit.ir.scalar import Scalar, apply
from tilefit.schedule.builder import KernelBuilder

UNROLL = 4


def add_products(
    builder: KernelBuilder,
    sums: Sequence[Sequence[Register]],
    left: Callable[[int, Index], Scalar],
    right: Callable[[int, Index], Scalar],
    depth: Index,
    most: int,
    each_group: Callable[[Index], None] = lambda group: None,
    unroll: int = UNROLL,
) -> None:
    """`sums[i][j] += left(i, k) * right(j, k)` for each k below `depth`, at most `most`.

    Where `left` gives a group of narrow integers, `right` gives one for each lane.
    """
    lanes = sums[0][0].lanes
    for k in depth_steps(builder, depth, most, unroll if lanes > 1 else 1, each_group):
        values = (right(j, k) for j in range(len(sums[0])))
        vectors = [builder.let("right", value, max(value.lanes, lanes)) for value in values]
        for i, row in enumerate(sums):
            value = left(i, k)
            is_group = value.dtype is not row[0].dtype
            factor = builder.let("left", value, value.lanes if is_group else lanes)
            for total, vector in zip(row, vectors, strict=True):
                new = (
                    Dot(total, factor, vector) if is_group else apply("fma", factor, vector, total)
                )
                builder.assign(total, new)


def depth_steps(
    builder: KernelBuilder,
    depth: Index,
    most: int,
    unroll: int = UNROLL,
    each_group: Callable[[Index], None] = lambda group: None,
) -> Iterator[Index]:
    for group in builder.loop("k", most // unroll, stop=depth // unroll):
        each_group(group)
        yield from (group * unroll + n for n in range(unroll))
    if isinstance(depth, int):
        yield from range(depth - depth % unroll, depth)
    else:
        yield from builder.loop("k", most, depth // unroll * unroll, depth)
