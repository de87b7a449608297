"""linalg's named products, convolutions, pools and elementwise ops. Names spell the maps."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from tilefit.frontends.mlir.dialects.arith import FORMULAS
from tilefit.frontends.mlir.dialects.linalg import (
    converted,
    indexing_maps,
    ins_and_outs,
    output_type,
    picking,
)
from tilefit.frontends.mlir.dialects.math import ON_FLOATS
from tilefit.frontends.mlir.table import Op, lowers
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index
from tilefit.ir.scalar import Scalar, select
from tilefit.ops.builder import fail
from tilefit.ops.scalars.formulas import Formula
from tilefit.ops.structured import IndexMap, structured
from tilefit.wording import quote

_PRODUCTS = {
    "dot": "k k ",
    "matvec": "mk k m",
    "vecmat": "k kn n",
    "matmul": "mk kn mn",
    "matmul_unsigned": "mk kn mn",
    "matmul_transpose_a": "km kn mn",
    "matmul_transpose_b": "mk nk mn",
    "quantized_matmul": "mk kn mn",
    "batch_matvec": "bmk bk bm",
    "batch_vecmat": "bk bkn bn",
    "batch_matmul": "bmk bkn bmn",
    "batch_matmul_transpose_a": "bkm bkn bmn",
    "batch_matmul_transpose_b": "bmk bnk bmn",
    "batch_reduce_matmul": "bmk bkn mn",
    "quantized_batch_matmul": "bmk bkn bmn",
    "mmt4d": "mkiq nkjq mnij",
    "batch_mmt4d": "bmkiq bnkjq bmnij",
    "contract": "",
}
_CONVOLUTIONS = """
    conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf
    conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_nhwgc_gfhwc conv_3d_ncdhw_fcdhw
    conv_3d_ndhwc_dhwcf depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc depthwise_conv_1d_nwc_wcm
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm
    depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ndhwc_dhwcm
"""
_SPATIAL = "dhw"


def _arithmetic(op: Op, kind: str) -> Formula:
    """The arith op that does `add`, `max_unsigned` and the like on the output's type."""
    name, type_ = kind.partition("_")[0], output_type(op)
    sign = "u" if kind.endswith("unsigned") else "s"
    if type_.bits == 1 and name in ("add", "mul"):
        return FORMULAS["arith.ori" if name == "add" else "arith.andi"](type_)
    suffix = "f" if type_.dtype.is_float else "i" if name in ("add", "sub", "mul") else sign + "i"
    if f"arith.{name}{suffix}" not in FORMULAS:
        fail(f"it does not work on {type_.element}")
    return FORMULAS[f"arith.{name}{suffix}"](type_)


def _sum_of_products(op: Op, rank: int, maps: Sequence[IndexMap]) -> tuple[Tensor, ...]:
    """Two scalars after the operands are their zero points."""

    def body(_: Sequence[Index], values: list[Scalar]) -> list[Scalar]:
        lhs, rhs, *zeros = converted(op, values)
        if zeros:
            lhs, rhs = lhs - zeros[0], rhs - zeros[1]
        return [_arithmetic(op, "add")(values[-1], _arithmetic(op, "mul")(lhs, rhs))]

    scalars = [picking([])] * (len(op.operands) - len(maps))
    return structured(rank, [*maps[:-1], *scalars, maps[-1]], *ins_and_outs(op), body)


def _product(layout: str, op: Op) -> tuple[Tensor, ...]:
    if op.get("indexing_maps") or not layout:
        return _sum_of_products(op, *indexing_maps(op))
    loops = list(dict.fromkeys(layout.replace(" ", "")))
    maps = [picking([loops.index(letter) for letter in operand]) for operand in layout.split(" ")]
    return _sum_of_products(op, len(loops), maps)


def _window_maps(op: Op, image: str, window: str, result: str) -> tuple[int, list[IndexMap]]:
    """In the window's layout a spatial letter is a tap, which gets a capital here."""
    spatial = [letter for letter in image if letter in _SPATIAL]
    window = "".join(letter.upper() if letter in spatial else letter for letter in window)
    loops = list(dict.fromkeys(result + window + image))

    def steps(name: str) -> dict[str, int]:
        numbers = op.integers(name) if op.get(name) else [1] * len(spatial)
        if len(numbers) != len(spatial):
            fail(f"`{name}` must have {len(spatial)} numbers")
        return dict(zip(spatial, numbers, strict=True))

    strides, dilations = steps("strides"), steps("dilations")

    def image_map(indices: Sequence[Index]) -> list[Index]:
        at = dict(zip(loops, indices, strict=True))
        return [
            at[x] * strides[x] + at[x.upper()] * dilations[x] if x in spatial else at[x]
            for x in image
        ]

    return len(loops), [image_map, *(picking(list(map(loops.index, x))) for x in (window, result))]


def _convolution(image: str, window: str, op: Op) -> tuple[Tensor, ...]:
    result = image.replace("c", "f") if "f" in window else image + "m" * ("m" in window)
    return _sum_of_products(op, *_window_maps(op, image, window, result))


def _pool(image: str, combine: str, op: Op) -> tuple[Tensor, ...]:
    def body(_: Sequence[Index], values: list[Scalar]) -> list[Scalar]:
        return [_arithmetic(op, combine)(values[-1], converted(op, values[:1])[0])]

    window = "".join(letter for letter in image if letter in _SPATIAL)
    return structured(*_window_maps(op, image, window, image), *ins_and_outs(op), body)


_FROM_MATH = "exp log abs ceil floor round sqrt rsqrt tanh erf sin cos tan powf"
_UNARY: dict[str, Formula] = {
    **{name: ON_FLOATS[name] for name in _FROM_MATH.split()},
    "negf": Scalar.__neg__,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
}
_BINARY = (
    *("add", "sub", "mul", "div", "div_unsigned"),
    *(name + sign for name in ("max", "min") for sign in ("", "_signed", "_unsigned")),
)


def _elementwise(op: Op) -> tuple[Tensor, ...]:
    *_, kind = "", *re.findall(r"\w+", str(op.get("kind") or op.get("fun") or op.syntax.name))
    if kind not in (*_UNARY, *_BINARY, "select"):
        fail(f"the function {quote(kind)} is not supported")
    count = 3 if kind == "select" else 2 if kind in (*_BINARY, "powf") else 1
    if len(op.operands) != count + 1:
        op.refuse_operands(f"it takes {count} in `ins` and 1 in `outs`")

    def body(_: Sequence[Index], values: list[Scalar]) -> list[Scalar]:
        if kind == "select":
            return [select(*values[:3])]
        formula = _UNARY.get(kind) or _arithmetic(op, kind)
        return [formula(*converted(op, values))]

    ranks = [operand.rank if isinstance(operand, Tensor) else 0 for operand in op.operands]
    maps = (
        indexing_maps(op)
        if op.get("indexing_maps")
        else (ranks[-1], [picking(range(n)) for n in ranks])
    )
    return structured(*maps, *ins_and_outs(op), body)


_OPERANDS, _WITH_ZEROS = "tensor tensor tensor", "tensor tensor value value tensor"
for _name, _layout in _PRODUCTS.items():
    lowers(f"linalg.{_name}", takes=_WITH_ZEROS if "quantized" in _name else _OPERANDS)(
        partial(_product, _layout)
    )
for _name in _CONVOLUTIONS.split():
    *_, _image, _window = _name.split("_")
    lowers(f"linalg.{_name}", takes=_OPERANDS)(partial(_convolution, _image, _window))
    lowers(f"linalg.{_name}_q", takes=_WITH_ZEROS)(partial(_convolution, _image, _window))
for _rank in (1, 2, 3):
    lowers(f"linalg.conv_{_rank}d", takes=_OPERANDS)(
        partial(_convolution, _SPATIAL[-_rank:], _SPATIAL[-_rank:])
    )
for _image in ("nwc", "ncw", "nhwc", "nchw", "ndhwc"):
    for _kind in ("sum", "max", "min", "max_unsigned", "min_unsigned"):
        _combine = "add" if _kind == "sum" else _kind
        lowers(f"linalg.pooling_{_image}_{_kind}", takes=_OPERANDS)(
            partial(_pool, _image, _combine)
        )
lowers(
    *(f"linalg.{name}" for name in (*_UNARY, *_BINARY, "select")),
    *("linalg.elementwise", "linalg.elemwise_unary", "linalg.elemwise_binary"),
)(_elementwise)
