"""PyTorch's ops in terms of the op library. Importing a module adds its ops to the table."""

from tilefit.frontends.aten import (
    complex_numbers,
    elementwise,
    fourier,
    indexing,
    matrix,
    movement,
    normalization,
    numbers,
    random,
    reductions,
    resize,
    values,
    windows,
)

__all__ = [
    "complex_numbers", "elementwise", "fourier", "indexing", "matrix", "movement",
    "normalization", "numbers", "random", "reductions", "resize", "values", "windows",
]  # fmt: skip
