"""The scalar ops, as inexact as Vulkan allows in "Precision and Operation of SPIR-V Instructions".

Each error is at or near its bound, up or down as a hash of the operands says.
"""

from __future__ import annotations

import numpy as np

from tilefit.ir import semantics
from tilefit.ir.dtypes import F32, F64, Array, DType

_KEEPING_SUBNORMALS = ("select", "bitcast")
_SINGLE = np.finfo(np.float32)


def _flushed(x: Array) -> Array:
    if x.dtype != np.float32:
        return x
    is_subnormal = (np.abs(x) < _SINGLE.tiny) & (x != 0)
    return np.where(is_subnormal, x * 0, x) if is_subnormal.any() else x


def _strayed(result: Array, ulps: Array | int, operands: list[Array]) -> Array:
    """By units in the last place of an f32, which is all that an f64 is promised."""
    words = (x.view(f"u{x.itemsize}").astype(np.uint64) for x in operands)
    mixed = np.zeros(result.shape, np.uint64)
    for word in words:
        mixed = (mixed ^ word ^ word >> 29) * 0x9E3779B97F4A7C15
    fraction, exponent = np.frexp(result)
    # Below a power of two the units are half as large.
    unit = np.ldexp(np.where(np.abs(fraction) == 0.5, 0.5, 1), exponent - 1 - _SINGLE.nmant)
    moved = (result + np.where(mixed >> 63, ulps, -ulps) * unit).astype(result.dtype)
    return np.where(np.isfinite(moved) & (result != 0), moved, result)


def apply(op: str, operands: list[Array], dtype: DType) -> Array:
    if op in _KEEPING_SUBNORMALS or operands[0].dtype.kind != "f":
        return semantics.apply(op, operands, dtype)
    with np.errstate(all="ignore"):
        operands = list(map(_flushed, operands))
        result, x, y = semantics.apply(op, operands, dtype), operands[0], operands[-1]
        if op == "div" and dtype in (F32, F64):
            # Within 2.5 units. Beyond 2**126 nothing is promised, as the reciprocal is subnormal.
            result = np.where(_flushed(1 / y) == 0, x * (0 * np.sign(y)), result)
            result = _strayed(result, 2, operands)
        elif op == "sqrt":  # as the reciprocal of an inverse root that is within 2 units
            result = _strayed(result, 4, operands)
        elif op == "exp2":
            result = _strayed(result, np.floor(2 + 2 * np.abs(x)), operands)
        return _flushed(result)
