"""The attention op of tm_tensor and iree_linalg_ext."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilefit.frontends.mlir.affine import affine_map
from tilefit.frontends.mlir.dialects.linalg import ins_and_outs
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.mlir.types import parse_type
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, product
from tilefit.ir.scalar import Scalar, cast
from tilefit.ir.serial import Argument
from tilefit.ops import movement
from tilefit.ops.attention import attention
from tilefit.ops.builder import compute, fail
from tilefit.ops.elementwise import convert
from tilefit.ops.matrix import transpose_matrices


def _arranged(
    x: Tensor, own: Sequence[Any], groups: Sequence[Sequence[Any]], extents: dict[Any, Index]
) -> Tensor:
    """`x`, whose axes are the loops `own`, with one axis for each group of loops."""
    loops = [loop for group in groups for loop in group]
    shape, axes = [extents[loop] for loop in loops], [loops.index(loop) for loop in own]
    spread = compute(shape, lambda *at: x[[at[axis] for axis in axes]], x.dtype)
    return movement.reshape(spread, [product(extents[loop] for loop in group) for group in groups])


@lowers("tm_tensor.attention", "iree_linalg_ext.attention")
def attention_(op: Op) -> Tensor:
    (query, key, value, *rest), (output,) = ins_and_outs(op)
    scale = next((cast(x, query.dtype.compute) for x in rest if isinstance(x, Scalar)), None)
    mask = next((x for x in rest if isinstance(x, Tensor)), None)
    if op.syntax.regions:
        score = Argument(0, parse_type(op.syntax.regions[0].arguments[0][1]).dtype.compute)
        if op.run(0, [score], loop=()) != [score]:
            fail("a body that changes the scores is not supported")
    if not op.get("indexing_maps"):
        value = transpose_matrices(value) if op.get("transpose_v") else value
        return attention(query, key, value, mask, scale, is_causal=bool(op.get("is_causal")))
    tensors = [n for n, operand in enumerate(op.operands) if isinstance(operand, Tensor)]
    maps = [affine_map(text).results for text in op.attribute("indexing_maps")]
    q, k, v, *masked, out = (maps[n] for n in tensors)
    extents = {loop: n for at in tensors for loop, n in zip(maps[at], op[at].shape, strict=True)}
    # The operands that a loop indexes tell its part.
    batch = [loop for loop in out if loop in k]
    rows = [loop for loop in out if loop in q and loop not in k]
    columns = [loop for loop in out if loop not in q and loop not in k]
    depth = [loop for loop in k if loop in q and loop not in out]
    keys = [loop for loop in k if loop not in q and loop not in out]
    result = attention(
        _arranged(query, q, (batch, rows, depth), extents),
        _arranged(key, k, (batch, keys, depth), extents),
        _arranged(value, v, (batch, keys, columns), extents),
        mask and _arranged(mask, masked[0], (batch, rows, keys), extents),
        scale,
    )
    loops = [*batch, *rows, *columns]
    apart = movement.reshape(result, [extents[loop] for loop in loops])
    return convert(movement.transpose(apart, [loops.index(loop) for loop in out]), output.dtype)
