"""A product with weights of 2, 4 or 8 bits, which are decoded in registers as they are read."""

from __future__ import annotations

import operator
from functools import reduce

from tilefit.ir.dtypes import F32, I32, U8
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, cast, within
from tilefit.ops.builder import compute, over
from tilefit.ops.quantization import bit_field


def _in_planes(weights: Tensor, width: int) -> Tensor:
    """Byte `j` of a block of `n` bytes gets its elements `j`, `j + n` and so on.

    The fields of neighbouring bytes then meet neighbouring activations, so vectors need no shuffle.
    """
    each, length = 8 // width, weights.shape[-1]

    def octet(column: Index, block: Index, byte: Index) -> Scalar:
        places = (byte + plane * length for plane in range(each))
        fields = (bit_field(weights[column, block, n // each], n % each, width) for n in places)
        return cast(reduce(operator.or_, (x << n * width for n, x in enumerate(fields))), U8)

    return weights if each == 1 else compute(weights.shape, octet)


def packed_matmul(x: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, width: int) -> Tensor:
    """`weights` is (column, block, byte), and `scales` and `zeros` are (column, block).

    The sum is no plain contraction on purpose: the weights of one are laid out anew, in f32.
    """
    planes, (columns, blocks, length) = _in_planes(weights, width), weights.shape
    each, depth = 8 // width, x.shape[-1]

    def element(*at: Index) -> Scalar:
        *row, column = at

        def term(block: Index, byte: Index) -> Scalar:
            octet, zero = cast(planes[column, block, byte], I32), cast(zeros[column, block], F32)

            def product(plane: int) -> Scalar:
                k = (block * each + plane) * length + byte
                level = cast(bit_field(octet, plane, width), F32)
                return within([(k, depth)], x[*row, k], 0) * (level - zero)

            return reduce(operator.add, map(product, range(each))) * scales[column, block]

        return over(SUM, (blocks, length), term)

    return compute((*x.shape[:-1], columns), element)
