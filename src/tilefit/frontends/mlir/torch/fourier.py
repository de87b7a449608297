"""aten's Fourier transforms, and the complex tensors that pass between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, floating
from tilefit.ir.graph import Tensor
from tilefit.ops.builder import compute, fail, normalize_axes, require_equal
from tilefit.ops.elementwise import convert
from tilefit.ops.fourier import dft
from tilefit.ops.movement import squeeze, unsqueeze

_FORWARD_SHRINK = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


@dataclass(frozen=True)
class Complex:
    """The last axis of `pairs` holds the real and the imaginary part."""

    pairs: Tensor


@aten("view_as_complex")
def view_as_complex(op: Op, x: Tensor) -> Complex:
    require_equal(x.shape[-1], 2, "the last axis must hold pairs")
    return Complex(compute((*x.shape[:-1], 2), lambda *at: x[at], x.dtype))


def _part(which: int, op: Op, x: Complex) -> Tensor:
    return compute(x.pairs.shape[:-1], lambda *at: x.pairs[*at, which], x.pairs.dtype)


aten("view_as_real")(lambda op, x: x.pairs)
aten("real")(lambda op, x: x if isinstance(x, Tensor) else _part(0, op, x))
aten("imag")(partial(_part, 1))


def _transform(
    kind: str, op: Op, x: Tensor | Complex, lengths: Any, axes: Any, norm: str | None
) -> Tensor | Complex:
    inverse, is_real = kind.startswith("i"), "r" in kind
    if norm not in _FORWARD_SHRINK:
        fail(f"unknown normalisation {str(norm)[:40]!r}")
    shrink = 1 - _FORWARD_SHRINK[norm] if inverse else _FORWARD_SHRINK[norm]
    y = x.pairs if isinstance(x, Complex) else unsqueeze(convert(x, floating(x.dtype)), [-1])
    rank = y.rank - 1
    axes = normalize_axes(range(-len(lengths or range(rank)), 0) if axes is None else axes, rank)
    counts = [None if n in (None, -1) else op.extent(n) for n in lengths or [None] * len(axes)]
    # Only the last axis is one-sided. It goes first, and comes back last.
    steps = list(zip(axes, counts, strict=True))
    for axis, count in steps if inverse else reversed(steps):
        onesided = is_real and axis == axes[-1]
        y = dft(y, axis, count, inverse=inverse, onesided=onesided, shrink=shrink)
    return squeeze(y, [-1]) if inverse and is_real else Complex(y)


def _along_one(kind: str, op: Op, x: Any, length: Any, axis: int, norm: Any) -> Tensor | Complex:
    return _transform(kind, op, x, [length], [axis], norm)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    aten(f"fft_{_kind}")(partial(_along_one, _kind))
    aten(f"fft_{_kind}2", f"fft_{_kind}n")(partial(_transform, _kind))
