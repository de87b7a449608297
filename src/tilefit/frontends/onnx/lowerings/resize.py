"""Resize, and Upsample before it."""

from __future__ import annotations

import math

import numpy as np

from tilefit.frontends.known_values import nearest_fraction
from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, clamp, maximum
from tilefit.ops.builder import fail, normalize_axes
from tilefit.ops.resample import Grid, sample_floor, sample_linear


def _from_scale(extent: Index, scale: float) -> tuple[Index, Index, Index]:
    if not 0 < scale < math.inf:
        fail(f"a scale must be positive, not {scale}")
    grown, given = nearest_fraction(scale).as_integer_ratio()
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale)), grown, given
    return extent * grown // given, grown, given


def _targets(node: Node, extents: list[Index]) -> list[tuple[Index, Index, Index]]:
    """For each axis: the new extent, and the scale as a numerator and a denominator."""
    sizes = node.extents(3, "sizes")
    position = 1 if node.opset < 11 else 2
    scales = [] if sizes else node.get("scales") or list(node.array(position, "scales").flat)
    if len(sizes or scales) != len(extents):
        fail(f"it needs {len(extents)} sizes or scales")
    if sizes:
        return [(size, size, extent) for size, extent in zip(sizes, extents, strict=True)]
    return [_from_scale(n, float(scale)) for n, scale in zip(extents, scales, strict=True)]


def _grid(mode: str, extent: Index, count: Index, grown: Index, given: Index) -> Grid:
    match mode:
        case "asymmetric":
            return Grid(count, given, 0, grown)
        case "align_corners":
            return Grid(count, extent - 1, 0, maximum(count - 1, 1))
        case "half_pixel":
            return Grid(count, 2 * given, given - grown, 2 * grown)
        case "pytorch_half_pixel":
            return Grid(count, 2 * given, (given - grown) * clamp(count - 1, 0, 1), 2 * grown)
        case "half_pixel_symmetric":
            return Grid(count, 2 * given, (extent - 1) * grown - (count - 1) * given, 2 * grown)
        case "tf_half_pixel_for_nn":
            return Grid(count, 2 * given, given, 2 * grown)
    fail(f"coordinate transformation {mode!r} is not supported")


def _rounded(grid: Grid, mode: str) -> Grid:
    """The grid whose floor is this grid's nearest sample."""
    if mode in ("floor", "ceil"):
        shift = 0 if mode == "floor" else grid.unit - 1
        return Grid(grid.count, grid.step, grid.offset + shift, grid.unit)
    shift = grid.unit - (mode == "round_prefer_floor")
    return Grid(grid.count, 2 * grid.step, 2 * grid.offset + shift, 2 * grid.unit)


@lowers("Resize", "Upsample")
def resize(node: Node) -> Tensor:
    x, mode, is_old = node[0], node.get("mode", "nearest"), node.opset < 11
    if mode not in ("nearest", "linear") or (mode == "linear" and not x.dtype.is_float):
        fail(f"mode {mode!r} is not supported for {x}")
    if node.get("antialias") or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        fail("`antialias` and `keep_aspect_ratio_policy` are not supported")
    coordinates = node.get("coordinate_transformation_mode", "half_pixel")
    axes = normalize_axes(node.get("axes", range(x.rank)), x.rank)
    targets = _targets(node, [x.shape[axis] for axis in axes])
    for axis, (count, grown, given) in zip(axes, targets, strict=True):
        grid = _grid("asymmetric" if is_old else coordinates, x.shape[axis], count, grown, given)
        if grown == given:
            continue
        if mode == "linear":
            x = sample_linear(x, axis, grid)
        elif is_old:
            shrinks = isinstance(grown, int) and isinstance(given, int) and grown < given
            x = sample_floor(x, axis, _rounded(grid, "ceil" if shrinks else "floor"))
        else:
            x = sample_floor(
                x, axis, _rounded(grid, node.get("nearest_mode", "round_prefer_floor"))
            )
    return x
