"""The microkernel of a product: scalars of one operand, broadcast against vectors of the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from tilefit.ir.index import Index
from tilefit.ir.kernel import Dot, Register, Shuffle
from tilefit.ir.scalar import Scalar, apply
from tilefit.schedule.builder import KernelBuilder

UNROLL = 4
_LARGE_TILE = 16  # sums


def unrolling(sums: int) -> int:
    """A large tile needs little, which saves compile time."""
    return UNROLL if sums < _LARGE_TILE else UNROLL // 2


def add_products(
    builder: KernelBuilder,
    sums: Sequence[Sequence[Register]],
    left: Callable[[int, Index], Scalar],
    right: Callable[[int, Index], Scalar],
    k_size: Index,
    k_bound: int,
    before_unrolled: Callable[[Index], None] = lambda number: None,
    unroll: int = UNROLL,
) -> None:
    """`sums[i][j] += left(i, k) * right(j, k)` for each k below `k_size`, which is <= `k_bound`.

    Where `left` gives a group of narrow integers, `right` gives one for each lane.
    """
    lanes = sums[0][0].lanes
    for k in k_loop(builder, k_size, k_bound, unroll if lanes > 1 else 1, before_unrolled):
        values = (right(j, k) for j in range(len(sums[0])))
        vectors = [builder.let("right", value, max(value.lanes, lanes)) for value in values]
        for i, row in enumerate(sums):
            value = left(i, k)
            is_group = value.dtype is not row[0].dtype
            lhs = builder.let("left", value, value.lanes if is_group else lanes)
            for total, rhs in zip(row, vectors, strict=True):
                new = Dot(total, lhs, rhs) if is_group else apply("fma", lhs, rhs, total)
                builder.assign(total, new)


def add_pairs(
    builder: KernelBuilder, sums: Sequence[Sequence[Register]], pairs: Sequence[Sequence[Register]]
) -> None:
    """Adds two neighbouring lanes of `pairs` to each lane of `sums`."""
    for total, both in zip(chain(*sums), chain(*pairs), strict=True):
        even, odd = (Shuffle(both, tuple(range(n, both.lanes, 2))) for n in (0, 1))
        # `even + odd` would be a horizontal add, for which x86 has only 16 registers.
        builder.assign(total, total + even + odd)


def k_loop(
    builder: KernelBuilder,
    k_size: Index,
    k_bound: int,
    unroll: int = UNROLL,
    before_unrolled: Callable[[Index], None] = lambda number: None,
) -> Iterator[Index]:
    """An unrolled loop over K, and then its remainder."""
    if isinstance(k_size, int) and k_size < unroll:
        unroll = 1  # without a loop, LLVM finishes one sum after another, and spills the operands
    for number in builder.loop("k", k_bound // unroll, stop=k_size // unroll):
        before_unrolled(number)
        yield from (number * unroll + n for n in range(unroll))
    if isinstance(k_size, int):
        yield from range(k_size - k_size % unroll, k_size)
    elif unroll > 1:
        yield from builder.loop("k", k_bound, k_size // unroll * unroll, k_size)
