"""ONNX operators in terms of the op library. Importing a module adds its operators to the table."""

from tilefit.frontends.onnx.lowerings import (
    casts,
    control,
    elementwise,
    generators,
    indexing,
    layers,
    movement,
    ngrams,
    reductions,
    resize,
    sequences,
)

__all__ = [
    "casts",
    "control",
    "elementwise",
    "generators",
    "indexing",
    "layers",
    "movement",
    "ngrams",
    "reductions",
    "resize",
    "sequences",
]
