"""ONNX operators in terms of the op library. Importing a module adds its operators to the table."""

from tilefit.frontends.onnx.lowerings import elementwise, layers, movement, reductions, resize

__all__ = ["elementwise", "layers", "movement", "reductions", "resize"]
