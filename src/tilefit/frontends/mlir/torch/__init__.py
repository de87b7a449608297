"""Reads the torch dialect. Its ops are lowered by `frontends/aten` and `frontends/onnx`.

Importing a module adds its ops to the table; `onnx_ops` loads on demand.
"""

from tilefit.frontends.mlir.torch import aten_ops, values

__all__ = ["aten_ops", "values"]
