"""MLIR ops in terms of the op library. Importing a module adds its ops to the table."""

from tilefit.frontends.mlir import torch
from tilefit.frontends.mlir.dialects import (
    arith,
    dispatch,
    functions,
    linalg,
    linalg_ext,
    linalg_named,
    math,
    scf,
    tensor,
)

__all__ = [
    "arith", "dispatch", "functions", "linalg", "linalg_ext", "linalg_named", "math", "scf",
    "tensor", "torch",
]  # fmt: skip
