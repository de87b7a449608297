"""Products of quantised tensors, summed in i32.

Each is a sum of `cast(a, i32) * cast(b, i32)` over i8 values, as matrix instructions need. The zero
points leave the sum: `Σ(a - p)(b - q) = Σab - qΣa - pΣ(b - q)`. That holds even if the sums wrap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilefit.ir.dtypes import I8, I32, U8
from tilefit.ir.graph import Tensor, constant
from tilefit.ir.index import Index, at_most, floordiv, maximum, product
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, cast, const, index_value
from tilefit.ops.builder import compute, fail, replaced
from tilefit.ops.elementwise import broadcast_to, elementwise, full
from tilefit.ops.matrix import matmul
from tilefit.ops.movement import pad, reshape, squeeze, unsqueeze
from tilefit.ops.reductions import reduce
from tilefit.ops.windows import Window, convolve

_MOST_DEPTHWISE = 3  # output channels in a group


@dataclass(frozen=True, eq=False)
class _Widened(Tensor):
    """Reads `source` as i32 in place. A node that did so would be folded into i32 weights."""

    source: Tensor = field(kw_only=True)

    def __getitem__(self, indices: Index | Sequence[Index]) -> Scalar:
        return cast(self.source[indices], I32)


def _widened(x: Tensor) -> Tensor:
    return _Widened(I32, x.shape, source=x)


def _flipped(x: Tensor) -> Tensor:
    """`x - 128` as i8."""
    if x.data is not None:
        return constant(np.asarray(x.data ^ 128).view(np.int8))
    return elementwise(lambda value: cast(value ^ 128, I8), x)


def _signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The same differences from i8 values, in which a zero point of 0 is None."""
    if x.dtype is U8:
        x, zero = _flipped(x), _flipped(zero or constant(np.zeros((), np.uint8)))
    return x, None if zero and zero.data is not None and not zero.data.any() else zero


def _less(total: Tensor, *factors: Tensor) -> Tensor:
    spread = (broadcast_to(factor, total.shape) for factor in factors)
    return elementwise(lambda value, x, y: value - cast(x, I32) * y, total, *spread)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    zero = zero or full((), 0, I32)
    return elementwise(lambda value, zero: cast(value, I32) - cast(zero, I32), x, zero)


def _centred_sums(x: Tensor, zero: Tensor | None, axes: Sequence[int]) -> Tensor:
    sums = reduce(SUM, _widened(x), axes)
    count = compute((), lambda: cast(index_value(product(x.shape[axis] for axis in axes)), I32))
    return _less(sums, zero, count) if zero else sums


def integer_matmul(
    lhs: Tensor, lhs_zero: Tensor | None, rhs: Tensor, rhs_zero: Tensor | None
) -> Tensor:
    """As `matmul`. A zero point broadcasts to its operand, and is the same all along the depth."""
    if lhs.rank == 0 or rhs.rank == 0:
        fail(f"a scalar is no matrix: {lhs} and {rhs}")
    if rhs.rank == 1:
        return squeeze(integer_matmul(lhs, lhs_zero, unsqueeze(rhs, [1]), rhs_zero), [-1])
    if lhs.rank == 1:
        return squeeze(integer_matmul(unsqueeze(lhs, [0]), lhs_zero, rhs, rhs_zero), [-2])
    (lhs, lhs_zero), (rhs, rhs_zero) = _signed(lhs, lhs_zero), _signed(rhs, rhs_zero)
    terms = [(rhs_zero, reduce(SUM, _widened(lhs), [-1]))] if rhs_zero else []
    terms += [(lhs_zero, _centred_sums(rhs, rhs_zero, [-2]))] if lhs_zero else []
    total = matmul(_widened(lhs), _widened(rhs))  # last, so that it is what the epilogue fuses
    for factors in terms:
        total = _less(total, *factors)
    return total


def integer_convolve(
    x: Tensor,
    zero: Tensor | None,
    weights: Tensor,
    weight_zero: Tensor | None,
    windows: Sequence[Window],
    groups: int,
) -> Tensor:
    """As `convolve`. `zero` is one value, and `weight_zero` one or one for each output channel."""
    outputs, trailing = weights.shape[0], (1,) * len(windows)
    if at_most(outputs, groups * _MOST_DEPTHWISE):  # no matrix instruction would help
        each = weight_zero and reshape(weight_zero, (weight_zero.size, 1, *trailing))
        return convolve(_centred(x, zero), _centred(weights, each), windows, groups)
    (x, zero), (weights, weight_zero) = _signed(x, zero), _signed(weights, weight_zero)
    fill = zero[(0,) * zero.rank] if zero else const(0, I8)
    before, after = [0, 0, *(w.before for w in windows)], [0, 0, *(w.after for w in windows)]
    x = pad(x, before, after, "constant", fill)
    windows = [replace(window, before=0, after=0) for window in windows]
    terms = []
    if weight_zero:
        ones = full((groups, *weights.shape[1:]), 1, I32)
        sums, run = convolve(_widened(x), ones, windows, groups), floordiv(outputs, groups)
        shared = compute(
            replaced(sums.shape, 1, outputs),
            lambda *at: sums[replaced(at, 1, floordiv(at[1], maximum(run, 1)))],
        )
        terms.append((reshape(weight_zero, (weight_zero.size, *trailing)), shared))
    if zero:
        each = weight_zero and reshape(weight_zero, (weight_zero.size, 1, *trailing))
        sums = _centred_sums(weights, each, range(1, weights.rank))
        terms.append((zero, reshape(sums, (outputs, *trailing))))
    total = convolve(_widened(x), _widened(weights), windows, groups)
    for factors in terms:
        total = _less(total, *factors)
    return total
