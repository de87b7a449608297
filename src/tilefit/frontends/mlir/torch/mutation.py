"""`!torch.tensor`, whose contents `torch.overwrite.tensor.contents` replaces."""

from __future__ import annotations

from typing import Any

from tilefit.frontends.mlir.table import Op, lowers
from tilefit.frontends.mlir.variables import OVERWRITE, Variable, value_of
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import compute, fail, require_equal


@lowers("torch.copy.to_tensor", takes="tensor")
def to_tensor(op: Op) -> Any:
    return op.scope.module.mutable(op[0])


@lowers(OVERWRITE, takes="any any")
def overwrite(op: Op) -> None:
    new, variable = value_of(op[0]), op[1]
    if not isinstance(new, Tensor) or not isinstance(variable, Variable):
        fail("only an argument or a copy can be overwritten, and only by a tensor")
    if op.scope.loop is not None:
        fail("a tensor cannot be overwritten inside an op's body")
    old = variable.value
    if (old.dtype, old.rank) != (new.dtype, new.rank):
        fail(f"{new} cannot overwrite {old}")
    for extents in zip(old.shape, new.shape, strict=True):
        require_equal(*extents, "the new contents differ in an extent")
    variable.value = (
        new if new.shape == old.shape else compute(old.shape, lambda *at: new[at], new.dtype)
    )
