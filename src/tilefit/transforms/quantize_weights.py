"""Stores the weights of matrix products as small integers, with a scale for each block of K.

The products then have the form of a model's own quantised ones, which later passes recognise.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilefit.ir.address import points
from tilefit.ir.control import Unit
from tilefit.ir.dtypes import BF16, F32, I32, U8
from tilefit.ir.graph import Compute, Graph, Load
from tilefit.ir.index import Axis, Index
from tilefit.ir.patterns.contraction import Contraction, match_contraction
from tilefit.ir.reduction import MAX, MIN, Reduce
from tilefit.ir.scalar import Scalar, apply, cast, select
from tilefit.ir.term import rewrite, substitute
from tilefit.ops.quantized.affine import bit_field
from tilefit.ops.scalars.formulas import clip
from tilefit.transforms.fold import fold
from tilefit.transforms.inline_views import inline_views
from tilefit.transforms.outline import Outliner, rewrite_nodes

_BLOCK = 32
_FEWEST_WEIGHTS = 4096


def quantize_weights(unit: Unit, bits: int) -> Unit:
    def quantized(graph: Graph) -> Graph:
        return rewrite_nodes(inline_views(fold(graph)), partial(_quantize, bits))

    return replace(unit, graphs=list(map(quantized, unit.graphs)))


def _has_weights(product: Contraction) -> bool:
    """A table that is read many times over, as in a Fourier transform, is no matrix of weights."""
    weights, (k, *others) = product.rhs, product.k_axes
    if others or not isinstance(weights, Load) or not weights.tensor.is_constant:
        return False
    if not all(isinstance(axis.extent, int) for axis in (k, *product.batch, *product.columns)):
        return False
    count = points([k, *product.batch, *product.columns])
    is_matrix = _FEWEST_WEIGHTS <= count <= weights.tensor.size  # type: ignore[operator]
    is_wide = weights.dtype is F32 and weights.tensor.dtype.size > 1
    return is_matrix and is_wide and k.extent % _BLOCK == 0


def _quantize(bits: int, node: Compute, outliner: Outliner) -> Compute:
    product = match_contraction(node)
    if product is None or not _has_weights(product):
        return node
    (k,), outer = product.k_axes, (*product.batch, *product.columns)
    zero, each = 1 << bits - 1, 8 // bits
    block, position = Axis("block", k.extent // _BLOCK), Axis("position", _BLOCK)
    byte = Axis("byte", k.extent // each)

    # The weight of the largest magnitude gets the lowest code, which has no positive counterpart.
    weight = substitute(product.rhs, {k: block * _BLOCK + position})
    high, low = (Reduce(reducer, (position,), (weight,), 0) for reducer in (MAX, MIN))
    extreme = cast(select(high > -low, high, low) / -zero, BF16)
    scale = outliner.laid_out(extreme, [*outer, block], [*outer, k // _BLOCK], BF16)

    def code(at: Index) -> Scalar:
        steps = select(apply("eq", scale, 0), 0, apply("round", product.rhs / scale))
        return substitute(cast(clip(steps + zero, 0, 2 * zero - 1), I32), {k: at})

    packed = code(byte) if each == 1 else code(2 * byte) | code(2 * byte + 1) << bits
    octet = outliner.laid_out(cast(packed, U8), [*outer, byte], [*outer, k // each])
    decoded = (cast(bit_field(octet, k % each, bits), F32) - zero) * scale
    return replace(node, body=rewrite(node.body, {product.rhs: decoded}.get), allows_int8=True)
