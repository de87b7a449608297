"""What `gpu.py` times: single operators, and the benchmark models."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from models import MODELS, Example
from torch.nn import functional


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def _matmul(m: int, n: int, k: int) -> Example:
    return _Call(torch.matmul), {"a": torch.randn(m, k), "b": torch.randn(k, n)}


def _convolution(batch: int, channels: int, size: int, filters: int, window: int) -> Example:
    layer = torch.nn.Conv2d(channels, filters, window, padding=window // 2)
    return layer, {"x": torch.randn(batch, channels, size, size)}


def _attention(batch: int, heads: int, length: int, width: int) -> Example:
    inputs = {name: torch.randn(batch, heads, length, width) for name in "qkv"}
    return _Call(functional.scaled_dot_product_attention), inputs


_SIZES = {
    _matmul: [(4096, 4096, 4096), (16384, 512, 512), (1000, 3072, 768)],
    _convolution: [(32, 64, 56, 64, 3), (32, 1024, 14, 256, 1), (1, 512, 128, 512, 3)],
    _attention: [(8, 16, 2048, 64), (4, 16, 2048, 128), (1, 1, 4096, 512)],
}
_TINY_SIZES = {
    _matmul: [(40, 24, 32)],
    _convolution: [(1, 8, 6, 16, 3)],
    _attention: [(1, 2, 24, 16)],
}


def cases(*, tiny: bool) -> dict[str, Callable[[], Example]]:
    operators = {
        f"{build.__name__[1:]} {'x'.join(map(str, sizes))}": partial(build, *sizes)
        for build, listed in (_TINY_SIZES if tiny else _SIZES).items()
        for sizes in listed
    }
    return operators if tiny else operators | MODELS


def use_fused_attention(model: torch.nn.Module) -> None:
    """The models spell attention out for export, which is not how PyTorch runs them best."""
    inner = getattr(model, "model", None)
    if hasattr(inner, "set_attn_processor"):
        from diffusers.models.attention_processor import AttnProcessor2_0

        inner.set_attn_processor(AttnProcessor2_0())
    elif getattr(inner, "_supports_sdpa", False):
        inner.set_attn_implementation("sdpa")
