"""MLIR ops in terms of the op library. Importing a module adds its ops to the table."""

from tilefit.frontends.mlir import torch
from tilefit.frontends.mlir.dialects import (
    arith,
    attention,
    cf,
    check,
    complex,
    dispatch,
    flow,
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
    transforms,
)

__all__ = [
    "arith", "attention", "cf", "check", "complex", "dispatch", "flow", "functions", "globals",
    "linalg", "linalg_ext", "linalg_named", "math", "packing", "scf", "slices", "sorting", "tensor",
    "torch", "transforms",
]  # fmt: skip
