"""The torch dialect. Importing a module adds its ops to the table; `onnx_ops` loads on demand."""

from tilefit.frontends.mlir.torch import elementwise, layers, movement, reductions, values

__all__ = ["elementwise", "layers", "movement", "reductions", "values"]
