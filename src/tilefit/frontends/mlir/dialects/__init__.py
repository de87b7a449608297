"""MLIR ops in terms of the op library. Importing a module adds its ops to the table."""

from tilefit.frontends.mlir import torch
from tilefit.frontends.mlir.dialects import (
    arith,
    attention,
    check,
    dispatch,
    functions,
    globals,
    linalg,
    linalg_ext,
    linalg_named,
    math,
    packing,
    scf,
    slices,
    sorting,
    tensor,
)

__all__ = [
    "arith", "attention", "check", "dispatch", "functions", "globals", "linalg", "linalg_ext",
    "linalg_named", "math", "packing", "scf", "slices", "sorting", "tensor", "torch",
]  # fmt: skip
