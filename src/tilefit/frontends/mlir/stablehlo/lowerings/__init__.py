"""Their ops in terms of the op library. Importing a module adds its ops to the table."""

from tilefit.frontends.mlir.stablehlo.lowerings import (
    control,
    elementwise,
    indexing,
    matrices,
    movement,
    products,
    random,
    reductions,
)

__all__ = [
    "control", "elementwise", "indexing", "matrices", "movement", "products", "random",
    "reductions",
]  # fmt: skip
