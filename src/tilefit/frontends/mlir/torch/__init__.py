"""The torch dialect. Importing a module adds its ops to the table; `onnx_ops` loads on demand."""

from tilefit.frontends.mlir.torch import (
    elementwise,
    fourier,
    indexing,
    matrix,
    movement,
    mutation,
    normalization,
    numbers,
    random,
    reductions,
    resize,
    values,
    windows,
)

__all__ = [
    "elementwise", "fourier", "indexing", "matrix", "movement", "mutation", "normalization",
    "numbers", "random", "reductions", "resize", "values", "windows",
]  # fmt: skip
