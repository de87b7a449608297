"""Resize, and Upsample before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from tilefit.frontends.known_values import nearest_fraction
from tilefit.frontends.onnx.attributes import choice
from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.dtypes import F32, F64, I64
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, at_most, ceildiv, clamp, maximum
from tilefit.ir.scalar import Scalar, apply, cast, const, select
from tilefit.ops import resample as ops
from tilefit.ops.builder import compute, fail, normalize_axes
from tilefit.ops.control import measure, measure_all
from tilefit.ops.elementwise import convert, elementwise, number
from tilefit.ops.resample import Grid, Positions
from tilefit.ops.shapes import require_shape
from tilefit.ops.taps import LINEAR, Filter, cubic

_CROP = "tf_crop_and_resize"
_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", _CROP,
)  # fmt: skip
_ROUNDS_UP: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda beyond: beyond > 0.5,
    "round_prefer_ceil": lambda beyond: beyond >= 0.5,
    "floor": lambda beyond: beyond > 1,
    "ceil": lambda beyond: beyond > 0,
}


@dataclass(frozen=True)
class _Target:
    """What becomes of an axis. `ratio` is the scale as a fraction, unless that comes from data."""

    count: Index
    scale: Scalar
    ratio: tuple[Index, Index] | None = None

    @staticmethod
    def exact(count: Index, grown: Index, given: Index) -> _Target:
        return _Target(count, number(grown, F32) / number(given, F32), (grown, given))


def _from_scale(extent: Index, scale: float) -> _Target:
    if not 0 < scale < math.inf:
        fail(f"a scale must be positive, not {scale}")
    grown, given = nearest_fraction(scale).as_integer_ratio()
    if isinstance(extent, int):
        return _Target.exact(int(np.float32(extent) * np.float32(scale)), grown, given)
    return _Target.exact(extent * grown // given, grown, given)


def _from_data(extents: Sequence[Index], scales: Sequence[Scalar], shift: float) -> list[_Target]:
    pairs = zip(extents, scales, strict=True)
    counts = [select(scale > 0, number(n, F32) * scale + shift, -1) for n, scale in pairs]
    return list(map(_Target, measure_all(counts), scales))


def _from_sizes(node: Node, extents: list[Index], sizes: list[Index]) -> list[_Target]:
    policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    targets = list(map(_Target.exact, sizes, sizes, extents))
    if policy == "stretch":
        return targets
    pairs = zip(sizes, extents, strict=True)
    ratios = [Fraction(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int) and b]
    if len(ratios) == len(extents):
        grown, given = (min if policy == "not_larger" else max)(ratios).as_integer_ratio()
        return [
            _Target.exact((2 * n * grown + given) // (2 * given), grown, given) for n in extents
        ]
    pick = partial(apply, "min" if policy == "not_larger" else "max")
    return _from_data(extents, [reduce(pick, (each.scale for each in targets))] * len(extents), 0.5)


def _targets(node: Node, extents: list[Index]) -> list[_Target]:
    sizes, scales = node.extents(3, "sizes"), node.get("scales")
    if not sizes and scales is None:
        given = node.optional(1 if node.opset < 11 else 2) or fail("it needs sizes or scales")
        require_shape(given, [len(extents)], "scales")
        scales = node.known.array(given)
        if scales is None:
            return _from_data(extents, [given[n] for n in range(len(extents))], 0)
    if len(sizes or scales) != len(extents):
        fail(f"it needs {len(extents)} sizes or scales")
    if sizes:
        return _from_sizes(node, extents, sizes)
    return list(map(_from_scale, extents, map(float, scales)))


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
    return Grid(count, 2 * given, given, 2 * grown)


def _position(mode: str, extent: Index, target: _Target, sample: Scalar) -> Scalar:
    """As `_grid`, for a scale that comes from data."""
    length, count, scale = number(extent, F32), number(target.count, F32), target.scale
    centred = (sample + 0.5) / scale
    match mode:
        case "asymmetric":
            return sample / scale
        case "align_corners":
            return sample * (length - 1) / apply("max", count - 1, 1)
        case "half_pixel":
            return centred - 0.5
        case "pytorch_half_pixel":
            return select(count > 1, centred - 0.5, 0)
        case "half_pixel_symmetric":
            return length / 2 * (1 - count / (scale * length)) + centred - 0.5
    return select(apply("eq", scale, 1), sample, centred)


def _cropped(start: Scalar, end: Scalar, extent: Index, count: Index, sample: Scalar) -> Scalar:
    last, steps = number(extent - 1, F32), number(count - 1, F32)
    spread = start * last + sample * (end - start) * last / steps
    return select(steps > 0, spread, 0.5 * (start + end) * last)


def _rounded(grid: Grid, mode: str) -> Grid:
    """The grid whose floor is this grid's nearest sample."""
    if mode in ("floor", "ceil"):
        shift = 0 if mode == "floor" else grid.unit - 1
        return Grid(grid.count, grid.step, grid.offset + shift, grid.unit)
    shift = grid.unit - (mode == "round_prefer_floor")
    return Grid(grid.count, 2 * grid.step, 2 * grid.offset + shift, 2 * grid.unit)


def _nearest(node: Node, x: Tensor, axis: int, grid: Grid | Positions, target: _Target) -> Tensor:
    mode, is_old = choice(node, "nearest_mode", *_ROUNDS_UP), node.opset < 11
    if isinstance(grid, Positions) and is_old:  # which rounds up when it shrinks, else down
        return ops.sample_nearest(x, axis, grid, lambda beyond: (target.scale < 1) & (beyond > 0))
    if isinstance(grid, Positions):
        return ops.sample_nearest(x, axis, grid, _ROUNDS_UP[mode])
    if is_old:
        mode = "floor" if at_most(grid.step, grid.unit) else "ceil"
    return ops.sample_floor(x, axis, _rounded(grid, mode))


def _widened(kernel: Filter, target: _Target) -> tuple[Scalar, Index] | None:
    scale = apply("min", target.scale, 1)
    if target.ratio is None:
        reach = select(number(target.count, I64) > 0, apply("ceil", kernel.reach / scale), 0)
        return scale, measure(reach)
    grown, given = target.ratio
    reach_index = maximum(ceildiv(kernel.reach * given, grown), kernel.reach)
    return None if at_most(given, grown) else (scale, reach_index)


def _filtered(node: Node, x: Tensor, axis: int, grid: Grid | Positions, target: _Target) -> Tensor:
    kernel = cubic(node.get("cubic_coeff_a", -0.75)) if node.get("mode") == "cubic" else LINEAR
    widened = _widened(kernel, target) if node.get("antialias") else None
    if kernel is LINEAR and isinstance(grid, Grid) and not widened:
        return ops.sample_linear(x, axis, grid)
    exclude = bool(node.get("exclude_outside"))
    return ops.sample_filtered(x, axis, grid, kernel, widened, exclude_outside=exclude)


def _crops(node: Node, axes: list[int], targets: list[_Target]) -> dict[int, Positions]:
    """The samples of the axes that do not take the whole of the input."""
    roi, crops = node[1], {}
    require_shape(roi, [2 * len(axes)], "roi")
    for n, (axis, target) in enumerate(zip(axes, targets, strict=True)):
        start, end = cast(roi[n], F32), cast(roi[n + len(axes)], F32)
        extent = node[0].shape[axis]
        if not (
            node.known.is_zero(start) and node.known.is_zero(end - 1) and extent == target.count
        ):
            crops[axis] = Positions(
                target.count, partial(_cropped, start, end, extent, target.count)
            )
    return crops


def _extrapolated(node: Node, x: Tensor, crops: dict[int, Positions]) -> Tensor:
    fill = cast(const(node.get("extrapolation_value", 0.0), F32), x.dtype.compute)

    def element(*at: Index) -> Scalar:
        value = x[at]
        for axis, crop in crops.items():
            position, last = crop.position(number(at[axis], F32)), node[0].shape[axis] - 1
            value = select((position < 0) | (position > number(last, F32)), fill, value)
        return value

    return compute(x.shape, element, x.dtype)


@lowers("Resize", "Upsample")
def resize(node: Node) -> Tensor:
    x, dtype = node[0], node[0].dtype
    is_nearest = choice(node, "mode", "nearest", "linear", "bilinear", "cubic") == "nearest"
    mode = choice(node, "coordinate_transformation_mode", *_COORDINATES)
    mode = "asymmetric" if node.opset < 11 else mode
    axes = normalize_axes(node.get("axes") or range(x.rank), x.rank)
    targets = _targets(node, [x.shape[axis] for axis in axes])
    crops = _crops(node, axes, targets) if mode == _CROP else {}
    if not is_nearest and not dtype.is_float:
        x = convert(x, F32 if dtype.size < 4 else F64)
    for axis, target in zip(axes, targets, strict=True):
        grid: Grid | Positions | None = crops.get(axis)
        if mode != _CROP and target.ratio is None:
            grid = Positions(target.count, partial(_position, mode, x.shape[axis], target))
        elif mode != _CROP and target.ratio and target.ratio[0] != target.ratio[1]:
            grid = _grid(mode, x.shape[axis], target.count, *target.ratio)
        if grid:
            x = (_nearest if is_nearest else _filtered)(node, x, axis, grid, target)
    if crops:
        x = _extrapolated(node, x, crops)
    if x.dtype is not dtype:
        x = elementwise(lambda value: cast(apply("round", value), dtype), x)
    return x
