"""Changes of element type."""

from __future__ import annotations

import math

from tilefit.frontends.onnx.table import Node, element_type, lowers
from tilefit.ir.dtypes import BOOL, F8E8M0, F32, U8, U32, DType
from tilefit.ir.graph import Tensor
from tilefit.ir.narrow_floats import from_bits
from tilefit.ir.scalar import Scalar, apply, bitcast, cast, is_nan, select
from tilefit.ops.builder import builder, fail
from tilefit.ops.elementwise import bit_cast, convert, elementwise
from tilefit.ops.scalars.formulas import clip

_TOWARDS_NEXT_POWER = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}
_LEAST_POWER = 0x400000  # the bits of 2**-127
_NEXT_POWER_FROM = {"up": _LEAST_POWER + 1, "nearest": 0x600000, "down": 0x800000}


def _power_of_two(x: Scalar, mode: str, *, saturate: bool) -> Scalar:
    bits = bitcast(abs(cast(x, F32)), U32)
    exponent = select(bits < _NEXT_POWER_FROM[mode], 0, bits + _TOWARDS_NEXT_POWER[mode] >> 23)
    if saturate:
        exponent = apply("min", exponent, 0xFE)
    is_lost = is_nan(x) if saturate else is_nan(x) | (bits < _LEAST_POWER)
    return select(is_lost, math.nan, from_bits(exponent, F8E8M0))


def _convert(node: Node, dtype: DType) -> Tensor:
    x, saturate = node[0], bool(node.get("saturate", 1))
    if x.dtype is dtype or not (dtype.is_float and dtype.width == 8):
        return convert(x, dtype)
    if dtype is F8E8M0:
        mode = node.get("round_mode", "up")
        if mode not in _TOWARDS_NEXT_POWER:
            fail(f"`round_mode` must be up, nearest or down, not {mode!r}")
        return elementwise(lambda v: _power_of_two(v, mode, saturate=saturate), x, dtype=dtype)
    most = dtype.largest if saturate else math.inf
    return elementwise(lambda v: cast(clip(cast(v, F32), -most, most), dtype), x, dtype=dtype)


@lowers("Cast", harmless={"round_mode"})  # only for f8E8M0
def cast_(node: Node) -> Tensor:
    return _convert(node, element_type(node.get("to"), builder().location))


@lowers("CastLike", harmless={"round_mode"})
def cast_like(node: Node) -> Tensor:
    return _convert(node, node[1].dtype)


@lowers("BitCast")
def bit_cast_(node: Node) -> Tensor:
    x, target = node[0], element_type(node.get("to"), builder().location)
    source, held = (U8 if dtype is BOOL else dtype for dtype in (x.dtype, target))
    if source.width != held.width:
        fail(f"{x.dtype} and {target} differ in width")
    return convert(bit_cast(convert(x, source), held), target)
