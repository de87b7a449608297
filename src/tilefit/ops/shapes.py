"""Checks of an operand's shape, which name it in their messages."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Shape
from tilefit.ir.scalar import Scalar
from tilefit.ops.builder import fail, require_equal


def extents_of(x: Tensor, rank: int, name: str) -> Shape:
    return x.shape if x.rank == rank else fail(f"`{name}` must have rank {rank}, but is {x}")


def require_shape(x: Tensor, shape: Sequence[Index], name: str) -> None:
    for axis, (extent, wanted) in enumerate(
        zip(extents_of(x, len(shape), name), shape, strict=True)
    ):
        require_equal(extent, wanted, f"axis {axis} of `{name}` has the wrong extent")


def only_value(x: Tensor, name: str) -> Scalar:
    require_equal(x.size, 1, f"`{name}` must be one value")
    return x[(0,) * x.rank]
