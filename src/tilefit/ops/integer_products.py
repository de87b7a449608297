"""Products of quantised tensors, summed in i32. A graph pass makes them products of bytes."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.ir.dtypes import I32
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import cast
from tilefit.ops.elementwise import elementwise, full
from tilefit.ops.matrix import matmul
from tilefit.ops.movement import reshape
from tilefit.ops.windows import Window, convolve


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    zero = zero or full((), 0, I32)
    return elementwise(lambda value, zero: cast(value, I32) - cast(zero, I32), x, zero)


def integer_matmul(
    lhs: Tensor, lhs_zero: Tensor | None, rhs: Tensor, rhs_zero: Tensor | None
) -> Tensor:
    """As `matmul`. A zero point broadcasts to its operand."""
    return matmul(_centred(lhs, lhs_zero), _centred(rhs, rhs_zero))


def integer_convolve(
    x: Tensor,
    zero: Tensor | None,
    weights: Tensor,
    weight_zero: Tensor | None,
    windows: Sequence[Window],
    groups: int,
) -> Tensor:
    """As `convolve`. `zero` is one value, and `weight_zero` one or one for each output channel."""
    each = weight_zero and reshape(weight_zero, (weight_zero.size, *(1,) * (weights.rank - 1)))
    return convolve(_centred(x, zero), _centred(weights, each), windows, groups)
