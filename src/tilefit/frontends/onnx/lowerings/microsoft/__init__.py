"""The `com.microsoft` operators that ONNX Runtime's optimiser and quantiser leave in models."""

from tilefit.frontends.onnx.lowerings.microsoft import attention, layers, quantized

__all__ = ["attention", "layers", "quantized"]
