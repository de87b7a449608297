"""The operators that ONNX Runtime's optimisers and quantisers leave in models."""

from tilefit.frontends.onnx.lowerings.microsoft import (
    attention,
    blockwise,
    experts,
    grouped_attention,
    layers,
    nchwc,
    nhwc,
    ordered,
    packed,
    positions,
    quantized,
    recurrent,
)

__all__ = [
    "attention",
    "blockwise",
    "experts",
    "grouped_attention",
    "layers",
    "nchwc",
    "nhwc",
    "ordered",
    "packed",
    "positions",
    "quantized",
    "recurrent",
]
