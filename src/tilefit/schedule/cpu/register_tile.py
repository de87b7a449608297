"""The innermost loop of a product whose operands are at hand: scalars broadcast against vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilefit.ir.index import Index
from tilefit.ir.kernel import Register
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
) -> None:
    """`sums[i][j] += left(i, k) * right(j, k)` for each k below `depth`, at most `most`."""
    lanes = sums[0][0].lanes

    def step(k: Index) -> None:
        vectors = [builder.let("right", right(j, k), lanes) for j in range(len(sums[0]))]
        for i, row in enumerate(sums):
            factor = builder.let("left", left(i, k), lanes)
            for total, vector in zip(row, vectors, strict=True):
                builder.assign(total, apply("fma", factor, vector, total))

    unroll = UNROLL if lanes > 1 else 1
    for group in builder.loop("k", most // unroll, stop=depth // unroll):
        each_group(group)
        for n in range(unroll):
            step(group * unroll + n)
    for rest in builder.loop("k", most, depth // unroll * unroll, depth):
        step(rest)
