"""Steps that combine many elements: reductions, scans, sorts, products and windows."""

import numpy as np

from support.random_graphs.arrays import BOOL, F32, FLOATS, I8, I32, I64, U8, code_of, is_finite
from support.random_graphs.builder import AWKWARD, SMALL, need
from support.random_graphs.elementwise import as_float

_STEADY = ["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"]
_EXACT = ["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd"]
_EXACT += ["ReduceL1", "ReduceSumSquare"]
_WIDTHS = [*SMALL, 16, 16, 17, 24, 32, 33, 48, 64, 67]


def reduce(g, x):
    ops = _STEADY if g.is_tame else _EXACT
    if x.dtype in FLOATS and not g.is_tame:
        ops = [*_EXACT, *_STEADY, "ReduceL2", "ReduceLogSum"]
    op = getattr(g, g.pick(*ops))
    axes = [n - g.pick(0, x.rank) for n in g.random.sample(range(x.rank), x.rank)]
    axes = axes[: g.pick(1, 1, 1, 2, 3)]
    if g.chance(0.35) and x.dtype != BOOL:
        return g.Sub(x, op(x, axes))
    return op(x, *[axes] * g.chance(0.9), keepdims=g.pick(0, 1))


def position(g, x):
    axis, form = g.axis(x), g.pick("ArgMax", "ArgMin", "TopK")
    least = g.least(x.shape[axis])
    if form == "TopK":
        count = g.pick(min(least, 1), g.random.randint(0, least), x.shape[axis])
        return g.TopK(x, g.vector([count]), axis=axis, largest=g.pick(0, 1), outputs=2)
    need(least)
    keeps = g.pick(0, 1)
    found = getattr(g, form)(x, axis=axis, keepdims=keeps, select_last_index=g.pick(0, 0, 1))
    return g.GatherElements(x, found, axis=axis) if keeps and g.chance(0.3) else found


def cumsum(g, x):
    return g.CumSum(x, g.axis(x), exclusive=g.pick(0, 0, 1), reverse=g.pick(0, 0, 1))


def softmax(g, x):
    return g.pick(g.Softmax, g.Softmax, g.LogSoftmax)(as_float(g, x), axis=g.axis(x))


def normalize(g, x):
    # A large epsilon keeps rounding errors from growing where a row is nearly constant.
    x, epsilon = as_float(g, x), 0.5 if g.is_tame else g.pick(0.5, 1e-5)
    if x.rank > 2 and g.chance(0.5):
        scale, shift, mean = (g.operand(x.shape[1:2], x.dtype) for _ in range(3))
        if g.chance(0.5):
            return g.InstanceNormalization(x, scale, shift, epsilon=epsilon)
        return g.BatchNormalization(x, scale, shift, mean, g.Abs(scale), epsilon=epsilon)
    axis = g.pick(-1, g.axis(x))
    need(g.least(g.size(x.shape[axis:])))
    factors = [g.operand(x.shape[axis:], x.dtype) for _ in range(g.pick(1, 2))]
    return g.LayerNormalization(x, *factors, axis=axis, epsilon=epsilon)


def swapped(g, x):
    return g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def weights(g, shape, dtype, depth):
    """As they are, or widened from a narrow type."""
    scale = max(*g.spread(depth), 1) ** -0.5
    if dtype == F32 and not g.is_tame and g.chance(0.15):
        levels = g.operand(shape, g.pick(I8, U8), constant_chance=0.8)
        return g.DequantizeLinear(levels, g.number(scale / 8, F32), g.operand((), levels.dtype))
    return g.operand(shape, dtype, scale, 0.6)


def _scaled(g, product, depth):
    """`Net.feed` knows nothing of the scale of an input."""
    return g.Mul(product, g.number(max(g.spread(depth)) ** -0.5, F32)) if g.is_tame else product


def matmul(g, x):
    need(x.rank)
    depth, columns = x.shape[-1], g.extent(g.pick(_WIDTHS, AWKWARD))
    if x.dtype in (I8, U8):
        other = g.operand([depth, columns], g.pick(I8, U8))
        if g.chance(0.5):
            return g.MatMulInteger(x, other, g.operand((), x.dtype), g.operand((), other.dtype))
        scale = g.number(0.05, F32)
        return g.MatMul(*(g.DequantizeLinear(y, scale, g.operand((), y.dtype)) for y in (x, other)))
    x = x if x.dtype.itemsize > 2 or x.dtype in FLOATS else g.Cast(x, to=code_of(I32))
    alike = [y for y in g.pool if y.rank > 1 and (y.dtype, y.shape[-1]) == (x.dtype, depth)]
    if alike and g.chance(0.25):
        product = _scaled(g, g.MatMul(x, swapped(g, g.pick(*alike))), depth)
        return g.Tanh(product) if g.is_tame else product
    if x.rank == 2 and x.dtype in FLOATS and g.chance(0.25):
        other = weights(g, [columns, depth], x.dtype, depth)
        bias = g.operand(g.pick([], [columns], [x.shape[0], 1]), x.dtype)
        product = g.Gemm(x, other, bias, transB=1, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, -2.0))
        return _scaled(g, product, depth)
    if x.rank > 1 and g.chance(0.15):
        rows = x.shape[-2]
        return _scaled(g, g.MatMul(weights(g, [columns, rows], x.dtype, rows), x), rows)
    batch = [g.pick(n, n, 1) for n in x.shape[:-2]] if g.chance(0.3) else []
    shape = [depth] if g.chance(0.08) else [*batch, depth, columns]
    return _scaled(g, g.MatMul(x, weights(g, shape, x.dtype, depth)), depth)


def einsum(g, x):
    need(x.rank)
    extents = dict(zip("abcdef", x.shape, strict=False))
    own = "".join(extents)
    extents["z"] = g.extent(_WIDTHS)
    other = "".join(g.random.sample(list(extents), g.random.randint(1, min(len(extents), 3))))
    letters = sorted(set(own + other))
    kept = "".join(g.random.sample(letters, g.random.randint(0, len(letters))))
    operand = g.operand([extents[letter] for letter in other], x.dtype)
    return g.Einsum(x, operand, equation=f"{own},{other}->{kept}")


def attention(g, x):
    need(x.rank > 1)
    x, keys = as_float(g, x), g.extent(_WIDTHS)
    *batch, queries, head = x.shape
    batch = [g.pick(n, n, n, 1) for n in batch]
    key = x if g.chance(0.2) else g.operand([*batch, keys, head], x.dtype)
    keys, form = key.shape[-2], g.pick("plain", "bias", "mask", "causal")
    scale = g.number(max(*g.spread(head), 1) ** -0.5, x.dtype)
    scores = g.Mul(g.MatMul(x, swapped(g, key)), scale)
    if form == "bias":
        scores = g.Add(scores, g.operand([g.pick(1, queries), keys], x.dtype))
    elif form != "plain":
        keep = g.operand([g.pick(1, queries), keys], BOOL)
        if form == "causal":
            rows, columns = (g.Range(0, g.Gather(g.Shape(scores), n), 1) for n in (-2, -1))
            keep = g.GreaterOrEqual(g.Unsqueeze(rows, [1]), columns)
        scores = g.Where(keep, scores, g.number(g.pick(-np.inf, -np.inf, -1e4), x.dtype))
    shares = g.Softmax(scores, axis=-1)
    value = key if g.chance(0.2) else g.operand([*batch, keys, g.pick(head, *_WIDTHS)], x.dtype)
    if form == "mask" and g.chance(0.6):  # as PyTorch exports it
        need(all(map(is_finite, value.arrays)))  # or attention gives 0, and not 0 times infinity
        shares = g.Where(g.IsNaN(shares), g.number(0, x.dtype), shares)
    return g.MatMul(shares, value)


def image(g, x):
    x = g.Unsqueeze(x, [0]) if x.rank == 2 or (x.rank == 3 and g.chance(0.5)) else x
    need(3 <= x.rank <= 5 and all(map(g.least, x.shape[1:])))
    return x


def window(g, x, dilates):
    """Attributes for a window that fits at every call."""
    if x.rank == 4 and g.chance(0.7 if g.least(x.shape[1]) >= 8 else 0.25):
        return {"kernel_shape": [3, 3], "pads": [1] * 4}
    sizes = [g.pick(1, 2, 3, 3, 5) for _ in x.shape[2:]]
    dilations = [g.pick(1, 1, 2) if dilates else 1 for _ in sizes]
    before, after = [], []
    for extent, size, dilation in zip(x.shape[2:], sizes, dilations, strict=True):
        reach = (size - 1) * dilation
        total = g.random.randint(max(reach + 1 - g.least(extent), 0), reach)
        before.append(g.random.randint(0, total))
        after.append(total - before[-1])
    strides = [g.pick(1, 1, 2, 3) for _ in sizes]
    attributes = {"kernel_shape": sizes, "strides": strides, "pads": before + after}
    return attributes | ({"dilations": dilations} if dilates else {})


def conv(g, x):
    if x.dtype == I8:
        x = g.DequantizeLinear(x, g.number(0.05, F32), g.operand((), I8))
    x = image(g, x if x.dtype == U8 else as_float(g, x))
    inputs, attributes = x.shape[1], window(g, x, dilates=True)
    need(isinstance(inputs, int))
    groups = g.pick(1, 1, 1, 1, inputs, *(n for n in (2, 4) if inputs % n == 0))
    outputs = groups * g.pick(*[1, 1, 2, 5, 8] if groups > 1 else _WIDTHS)
    taps = attributes["kernel_shape"]
    depth = inputs // groups * int(np.prod(taps))
    if x.dtype != U8 and g.chance(0.15):
        kernel = weights(g, [inputs, outputs // groups, *taps], x.dtype, depth)
        attributes["pads"] = [min(n, 1) for n in attributes["pads"]]
        return _scaled(g, g.ConvTranspose(x, kernel, group=groups, **attributes), depth)
    kernel = weights(g, [outputs, inputs // groups, *taps], x.dtype, depth)
    if x.dtype == U8:
        return g.ConvInteger(x, kernel, g.operand((), U8), group=groups, **attributes)
    bias = [g.operand([outputs], x.dtype)] if g.chance(0.6) else []
    return _scaled(g, g.Conv(x, kernel, *bias, group=groups, **attributes), depth)


def pool(g, x):
    x = image(g, x if x.dtype in (I8, U8) else as_float(g, x))
    if g.chance(0.15):
        return g.pick(g.GlobalAveragePool, g.GlobalMaxPool)(x)
    attributes = window(g, x, dilates=False)
    if x.dtype in FLOATS and g.chance(0.5):
        return g.AveragePool(x, count_include_pad=g.pick(0, 1), **attributes)
    return g.MaxPool(x, **attributes)


def resize(g, x):
    x = image(g, as_float(g, x))
    need(x.rank == 4)
    scales = g.constant(np.array([1, 1, g.pick(1, 2, 2, 4), 2], F32))
    return g.Resize(x, "", scales, mode=g.pick("nearest", "linear"))


def one_hot(g, x):
    need(x.rank and x.dtype in (I32, I64))
    values = g.operand([2], g.pick(F32, I64))
    return g.OneHot(x, g.pick(1, 3, 8), values, axis=g.random.randint(-1, x.rank))
