"""A product with weights of 2, 4 or 8 bits, which are decoded as they are read."""

from __future__ import annotations

from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, cast
from tilefit.ops.builder import compute, over
from tilefit.ops.movement import reshape
from tilefit.ops.quantization import bit_field


def packed_matmul(x: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, width: int) -> Tensor:
    """`weights` is (column, block, byte), and `scales` and `zeros` are (column, block)."""
    (columns, blocks, length), each = weights.shape, 8 // width
    octets = reshape(weights, (columns, blocks * length))

    def element(*at: Index) -> Scalar:
        *row, column = at

        def term(k: Index) -> Scalar:
            level = cast(bit_field(octets[column, k // each], k % each, width), F32)
            block = column, k // (length * each)
            return x[*row, k] * ((level - cast(zeros[block], F32)) * scales[block])

        return over(SUM, x.shape[-1:], term)

    return compute((*x.shape[:-1], columns), element)
