"""aten's resizing of images."""

from __future__ import annotations

from typing import Any

from tilefit.frontends.mlir.table import Op
from tilefit.frontends.mlir.torch.aten import aten, number
from tilefit.ir import index as ix
from tilefit.ir.dtypes import F64, I64
from tilefit.ir.graph import Tensor
from tilefit.ir.scalar import cast
from tilefit.ops.builder import fail
from tilefit.ops.resample import Grid, nearest_fraction, sample_floor, sample_linear


@aten("__interpolate.size_list_scale_list")
def interpolate(
    op: Op,
    x: Tensor,
    sizes: Any,
    scales: Any,
    mode: str,
    align_corners: Any = None,
    recompute: Any = None,
    antialias: bool = False,
) -> Tensor:
    if mode not in ("nearest", "linear", "bilinear", "trilinear"):
        fail(f"mode {mode[:40]!r} is not supported")
    if antialias:
        fail("`antialias` is not supported")
    for axis, scale in enumerate(scales or [None] * len(sizes), 2):
        extent = x.shape[axis]
        grown, given = nearest_fraction(scale).as_integer_ratio() if scale else (0, 1)
        size = sizes[axis - 2] if sizes else cast(number(extent, F64) * number(scale, F64), I64)
        count = op.extent(size)
        step, unit = (given, grown) if scale and not recompute else (extent, count)
        if mode == "nearest":
            x = sample_floor(x, axis, Grid(count, step, 0, unit))
        elif align_corners:
            x = sample_linear(x, axis, Grid(count, extent - 1, 0, ix.maximum(count - 1, 1)))
        else:
            x = sample_linear(x, axis, Grid(count, 2 * step, step - unit, 2 * unit))
    return x


def _nearest(op: Op, x: Tensor, sizes: Any, scales: Any) -> Tensor:
    return interpolate(op, x, sizes, scales, "nearest")


def _linear(op: Op, x: Tensor, sizes: Any, align_corners: bool, scales: Any) -> Tensor:
    return interpolate(op, x, sizes, scales, "linear", align_corners)


# The `.vec` forms take a list of scales; the others take them one by one.
for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    aten(f"upsample_nearest{_rank}d.vec")(_nearest)
    aten(f"upsample_{_name}{_rank}d.vec")(_linear)
    aten(f"upsample_nearest{_rank}d")(lambda op, x, sizes, *scales: _nearest(op, x, sizes, scales))
    aten(f"upsample_{_name}{_rank}d")(
        lambda op, x, sizes, align, *scales: _linear(op, x, sizes, align, scales)
    )
