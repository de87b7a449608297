"""The operators that ONNX Runtime's optimisers and quantisers leave in models."""

from tilefit.frontends.onnx.lowerings.microsoft import (
    attention,
    blockwise,
    experts,
    layers,
    nchwc,
    nhwc,
    ordered,
    packed,
    positions,
    quantized,
)

__all__ = [
    "attention",
    "blockwise",
    "experts",
    "layers",
    "nchwc",
    "nhwc",
    "ordered",
    "packed",
    "positions",
    "quantized",
]
