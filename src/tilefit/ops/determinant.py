"""Determinants, by Gaussian elimination with row exchanges."""

from __future__ import annotations

from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import ARGMAX
from tilefit.ir.scalar import Scalar, apply, dynamic, index_value, select
from tilefit.ops.builder import compute, fail, over, require_equal
from tilefit.ops.elementwise import convert, full
from tilefit.ops.flow.loops import recur


def _eliminate(done: Index, matrix: Tensor, product: Tensor) -> list[Tensor]:
    """Clears column `done` below the diagonal. Earlier rows and columns are never read again."""
    size = matrix.shape[-1]

    def largest(*batch: Index) -> Scalar:
        def candidate(row: Index) -> tuple[Scalar, Scalar]:
            weight = select(index_value(row - done) < 0, -1, abs(matrix[*batch, row, done]))
            return weight, index_value(row)

        return over(ARGMAX, [size], candidate, pick=1)

    chosen = compute(product.shape, largest)

    def pivot_row(batch: tuple[Index, ...], column: Index) -> Scalar:
        return matrix[*batch, dynamic(chosen[batch], size), column]

    def reduced(*at: Index) -> Scalar:
        batch, (row, column) = at[:-2], at[-2:]
        is_exchanged = apply("eq", index_value(row), chosen[batch])
        lead, own = (
            select(is_exchanged, matrix[*batch, done, each], matrix[*batch, row, each])
            for each in (done, column)
        )
        pivot = pivot_row(batch, done)
        return own - select(apply("eq", pivot, 0), 0, lead / pivot) * pivot_row(batch, column)

    def multiplied(*batch: Index) -> Scalar:
        pivot, stays = pivot_row(batch, done), apply("eq", chosen[batch], index_value(done))
        return product[batch] * select(stays, pivot, -pivot)

    return [compute(matrix.shape, reduced), compute(product.shape, multiplied)]


def determinant(x: Tensor) -> Tensor:
    if x.rank < 2:
        fail(f"{x} is no matrix")
    require_equal(x.shape[-2], x.shape[-1], "the matrix is not square")
    initial = [convert(x, x.dtype.compute), full(x.shape[:-2], 1, x.dtype.compute)]
    return convert(recur(x.shape[-1], initial, _eliminate)[1], x.dtype)
