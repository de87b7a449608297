"""Steps on which a last bit decides much: narrow floats, floats in shapes, zeros and outliers."""

import ml_dtypes
import numpy as np

from support.random_graphs.arrays import BOOL, F16, F32, F64, FLOATS, HALVES, I32, I64, code_of
from support.random_graphs.builder import need
from support.random_graphs.elementwise import as_float, partner
from support.random_graphs.layers import image, matmul, swapped
from support.random_graphs.movement import reshape, slice_, transpose


def _largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def _reader(g, a):
    form = g.pick("extreme", "extreme", "copy", "copy", "widen", "test", "step", "position", "sum")
    if form == "extreme":
        extreme = g.pick(g.ReduceMax, g.ReduceMin)(a, [g.axis(a)])
        return g.pick(g.Equal, g.Sub)(a, extreme)
    if form == "copy":  # an input that holds the rounded values
        return g.pick(g.Equal, g.Less, g.GreaterOrEqual)(a, g.given(a.arrays))
    if form == "widen":
        return g.Cast(a, to=code_of(g.pick(F32, F32, F64, I32, *HALVES)))
    if form == "test":
        return g.Where(g.IsInf(a), g.number(0, a.dtype), a) if g.chance(0.5) else g.IsInf(a)
    if form == "step":
        return g.pick(g.Floor, g.Ceil, g.Round, g.Sign)(a)
    if form == "position":
        axis = g.axis(a)
        need(g.least(a.shape[axis]))
        return g.pick(g.ArgMax, g.ArgMin)(a, axis=axis)
    return g.Sub(a, g.given(a.arrays))


def narrow_readers(g, x):
    """An inexact f16 or bf16 result, perhaps behind a view, with up to three readers."""
    x = x if x.dtype in HALVES else g.Cast(x, to=code_of(g.pick(*HALVES)))
    form = g.pick("Mul", "Mul", "Add", "Div", "product", "overflow")
    if form == "product":
        a = matmul(g, x)
    elif form == "overflow":
        a = g.Mul(x, g.number(0.7 * _largest(x.dtype), x.dtype))
    else:
        a = getattr(g, form)(x, partner(g, x))
    views = [a, g.pick(transpose, reshape, slice_)(g, a)] if g.chance(0.4) else [a]
    return [_reader(g, g.pick(*views)) for _ in range(g.pick(1, 2, 2, 3))]


def _scaled_extent(g, x, axis):
    """A float that is computed from an extent. At some call it is within a rounding of a whole."""
    dtype, extent = g.pick(F32, F32, F32, F64, F16), max(g.pick(*g.spread(x.shape[axis])), 1)
    wholes, length = (
        np.arange(1, extent + 1),
        g.Cast(g.Gather(g.Shape(x), [axis]), to=code_of(dtype)),
    )
    if g.chance(0.3):
        op, factors = g.Div, (extent / wholes).astype(dtype)
        misses = factors[dtype.type(extent) / factors != wholes]
    else:
        op, factors = g.Mul, (wholes / extent).astype(dtype)
        misses = factors[dtype.type(extent) * factors != wholes]
    return op(length, g.number(g.pick(*misses if misses.size else factors), dtype))


def float_extent(g, x):
    """Slices, counts, ranges and resizings whose sizes come from float arithmetic."""
    form = g.pick("slice", "slice", "top", "range", "steps", "resize")
    if g.call_count > 1 and g.chance(0.6):  # few small extents miss a whole number
        x = g.input([1, 2, 3, tuple(g.random.sample(range(10, 100), g.call_count))], x.dtype)
    axis = g.pick(*[n for n, size in enumerate(x.shape) if isinstance(size, tuple)] or [g.axis(x)])
    if form == "resize":
        x = image(g, as_float(g, x))
        need(x.rank == 4 and x.dtype != F64)  # which ONNX Runtime cannot resize
        width = g.pick(*g.spread(x.shape[3]))
        scale = g.pick(0.7, 1.15, 2.3, *[g.random.randint(width, 3 * width) / width] * 3)
        need(g.least(x.shape[3]) * scale >= 1)
        return g.Resize(x, "", g.constant(np.array([1, 1, 1, scale], F32)), mode="nearest")
    size = _scaled_extent(g, x, axis)
    if form == "steps":
        dtype = g.pick(F32, F32, F64)
        stop = g.Squeeze(g.Cast(size, to=code_of(dtype)))
        return g.Range(g.number(0, dtype), stop, g.number(g.pick(0.1, 0.3, 0.7, 1), dtype))
    count = g.Cast(g.pick(g.Ceil, g.Ceil, g.Floor, g.Round, g.Identity)(size), to=code_of(I64))
    if form == "range":
        return g.Range(0, g.Squeeze(count), 1)
    if form == "top":
        need(x.dtype != BOOL)
        return g.TopK(x, count, axis=axis, outputs=2)
    return g.Slice(x, *g.pick(([0], count), (count, [2**62])), [axis])


def _spoilt(g, shape):
    """An image with windows of zeros, or with one value that is unlike the rest."""
    values, form = g.rng.standard_normal(shape), g.pick("mask", "hole", "one", "one", "plain")
    if form == "mask":
        values = np.broadcast_to(g.rng.random(shape[2:]) < 0.04, shape)
    elif form == "hole":
        top, left = (g.random.randrange(n) for n in shape[2:])
        values[:, :, top : top + g.pick(3, 4, 9), left : left + g.pick(3, 5, 9)] = 0
    elif form == "one":
        values.flat[g.random.randrange(values.size)] = g.pick(np.nan, -1e9, -1e9, np.inf, 1e4)
    return values.astype(F32)


def outlier_conv(g, x):
    """A convolution that is large enough for Winograd's method. `x` gives only the shape."""
    need(x.rank == 4 and isinstance(x.shape[1], int))
    x = g.given([_spoilt(g, shape) for shape in g.shapes(x.shape)])
    reader = g.pick(None, None, None, "Relu", "Relu", "Sqrt", "Greater")
    kernel = g.rng.standard_normal((g.pick(48, 63, 64), x.shape[1], 3, 3)) / 16
    kernel = np.ones_like(kernel) if g.chance(0.1) else kernel
    if reader == "Sqrt":
        x, kernel = g.Abs(x), abs(kernel)
    y = g.Conv(x, g.constant(kernel.astype(F32)), pads=[1] * 4)
    operands = [g.number(0, F32)] * (reader == "Greater")
    return getattr(g, reader)(y, *operands) if reader else y


def near_limits(g, x):
    """Ops whose results are in range, or overflow in any order, though their operands are huge."""
    dtype = x.dtype if x.dtype in FLOATS else F32
    form = g.pick("sum", "scale", "cast", "wave", "attention", "quotient", "power", "mean")

    def drawn(shape, make, dtype=dtype):
        return g.made(shape, lambda s: np.asarray(make(s)).astype(dtype), 0.2)

    def huge(shape, share=1.0):
        return drawn(shape, lambda s: g.rng.uniform(-1, 1, s) * (share * _largest(dtype)))

    def whole(low, high, dtype=dtype):
        return drawn(x.shape, lambda s: g.rng.integers(low, high, s), dtype)

    if form == "sum":
        return g.IsInf(g.pick(g.Add, g.Sub)(huge(x.shape), huge(x.shape)))
    if form == "scale":
        return g.Div(huge(x.shape), g.number(_largest(dtype) * g.pick(0.3, 0.9), dtype))
    if form == "cast":
        return g.Cast(huge(x.shape), to=code_of(g.pick(*HALVES, F32)))
    if form == "wave":
        return g.pick(g.Sin, g.Cos)(huge(x.shape, _largest(dtype) ** -g.random.random()))
    if form == "quotient":
        divisor = g.number(g.random.randint(3, 60), dtype) if g.chance(0.6) else whole(1, 60)
        return g.Cast(g.Div(g.Mul(whole(1, 5), divisor), divisor), to=code_of(I32))
    if form == "power":
        return g.Cast(g.Pow(whole(1, 9, F64), whole(0, 9, F64)), to=code_of(I64))
    if form == "mean":
        need(g.least(x.shape[axis := g.axis(x)]))
        return g.ReduceMean(whole(2**30, 2**31, I32), [axis])
    need(x.rank > 1 and x.dtype in FLOATS and g.least(x.shape[-2]))
    weights = g.Softmax(g.MatMul(x, swapped(g, g.operand(x.shape, dtype, 0.1))), axis=-1)
    return g.MatMul(weights, drawn(x.shape, lambda s: g.rng.uniform(0.2, 0.5, s) * _largest(dtype)))
