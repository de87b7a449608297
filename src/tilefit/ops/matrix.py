"""Matrix products."""

from __future__ import annotations

from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar
from tilefit.ops.builder import compute, fail, over, require_equal
from tilefit.ops.elementwise import broadcast_indices, broadcast_shapes
from tilefit.ops.movement import squeeze, transpose, unsqueeze


def transpose_matrices(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank)[:-2], *range(x.rank)[:-3:-1]])


def matmul(lhs: Tensor, rhs: Tensor, dtype: DType | None = None) -> Tensor:
    """As `numpy.matmul`."""
    if lhs.rank == 0 or rhs.rank == 0:
        fail(f"a scalar is no matrix: {lhs} and {rhs}")
    if rhs.rank == 1:
        return squeeze(matmul(lhs, unsqueeze(rhs, [1]), dtype), [-1])
    if lhs.rank == 1:
        return squeeze(matmul(unsqueeze(lhs, [0]), rhs, dtype), [-2])
    require_equal(lhs.shape[-1], rhs.shape[-2], "inner dimensions differ")
    batch = broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])

    def element(*at: Index) -> Scalar:
        left, right = (broadcast_indices(x.shape[:-2], batch, at[:-2]) for x in (lhs, rhs))
        row, column = at[-2:]
        return over(SUM, lhs.shape[-1:], lambda k: lhs[*left, row, k] * rhs[*right, k, column])

    return compute((*batch, lhs.shape[-2], rhs.shape[-1]), element, dtype or lhs.dtype)
