"""ONNX operators in terms of the op library. Importing a module adds its operators to the table."""

from tilefit.frontends.onnx.lowerings import (
    casts,
    elementwise,
    layers,
    movement,
    reductions,
    resize,
)

__all__ = ["casts", "elementwise", "layers", "movement", "reductions", "resize"]
