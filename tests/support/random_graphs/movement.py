"""Steps that move elements: views, joins, gathers, scatters, and arithmetic on shapes."""

import numpy as np

from support.random_graphs.arrays import BOOL, I32, I64, code_of
from support.random_graphs.builder import need
from support.random_graphs.elementwise import partner

_FAR = 2**63 - 1


def replaced(shape, axis, extent):
    shape = list(shape)
    shape[axis] = extent
    return shape


def transpose(g, x):
    need(x.rank > 1)
    return g.Transpose(x, perm=g.random.sample(range(x.rank), x.rank))


def reshape(g, x):
    """Regroups a run of axes. The extents are given, copied with 0, or left to -1."""
    start = g.random.randint(0, x.rank)
    stop = g.random.randint(start, x.rank)
    size = g.size(x.shape[start:stop])
    factor = g.pick(*(n for n in range(1, 33) if all(m % n == 0 for m in g.spread(size))))
    rest = g.each(lambda n: n // factor, size)
    parts = g.pick([size], [factor, rest], [rest, factor], list(x.shape[start:stop])[::-1])
    shape = [*x.shape[:start], *parts, *x.shape[stop:]]
    if shape and (open_axis := g.random.randrange(len(shape) + 1)) < len(shape):
        need(g.least(g.size(replaced(shape, open_axis, 1))))
        shape[open_axis] = -1
    if g.least(g.size(x.shape)) == 0 and -1 not in shape:
        return g.Reshape(x, g.vector(shape), allowzero=1)
    if g.chance(0.5):
        shape[:start] = [n if n == -1 else 0 for n in shape[:start]]
    return g.Reshape(x, g.vector(shape))


def squeeze(g, x):
    ones = [axis - g.pick(0, x.rank) for axis, n in enumerate(x.shape) if n == 1]
    if ones and g.chance(0.7):
        return g.Squeeze(x, g.random.sample(ones, g.random.randint(1, len(ones))))
    if g.chance(0.3):
        return g.Flatten(x, axis=g.random.randint(0, x.rank))
    return g.Unsqueeze(x, [g.random.randint(-x.rank - 1, x.rank)])


def expand(g, x):
    if x.rank and g.chance(0.4):
        return g.Tile(x, g.vector([g.fixed_extent([1, 1, 2, 3]) for _ in x.shape]))
    shape = [g.extent() if n == 1 else g.pick(1, n) for n in (1, *x.shape)[g.pick(0, 1) :]]
    return g.Expand(x, g.vector(shape))


def slice_(g, x):
    need(x.rank)
    axes, bounds = g.random.sample(range(x.rank), min(x.rank, g.pick(1, 1, 2))), []
    for axis in axes:
        step, reach = g.pick(1, 1, 1, 2, 3, -1, -1, -2, -3), max(g.spread(x.shape[axis])) + 1
        ends = sorted(g.random.randint(0, reach) for _ in "ab")
        low = g.pick(0, 0, 1, ends[0], ends[0] - reach, -_FAR - 1)
        high = g.pick(_FAR, _FAR, -1, ends[1], x.shape[axis], 2**31 - 1)
        bounds.append((low, high, step) if step > 0 else (g.pick(-1, high, -2), low, step))
    starts, stops, steps = map(list, zip(*bounds, strict=True))
    return g.Slice(x, g.vector(starts), g.vector(stops), axes, steps)


def pad(g, x):
    need(x.rank)
    mode = g.pick("constant", "constant", "edge", *["reflect", "wrap"] * (g.net.opset > 18))
    axes = g.random.sample(range(x.rank), min(x.rank, g.pick(1, 1, 2)))
    pads = []
    for axis in axes * 2:
        least = g.least(x.shape[axis])
        need(least or mode == "constant")
        most = {"reflect": least - 1, "wrap": least}.get(mode, 9)
        pads.append(g.random.randint(-(min(least // 2, 2)) * (mode == "constant"), min(most, 9)))
    fill = g.operand((), x.dtype) if mode == "constant" and g.chance(0.6) else ""
    return g.Pad(x, g.vector(pads), fill, axes, mode=mode)


def concat(g, x):
    axis, parts = g.axis(x), [x]
    for _ in range(g.pick(1, 1, 2, 3)):
        across = replaced(x.shape, axis, 0)
        alike = [y for y in g.pool if (y.dtype, y.rank) == (x.dtype, x.rank)]
        alike = [y for y in alike if replaced(y.shape, axis, 0) == across]
        is_new = not alike or g.chance(0.4)
        parts.append(
            g.operand(replaced(x.shape, axis, g.extent()), x.dtype) if is_new else g.pick(*alike)
        )
    return g.Concat(*g.random.sample(parts, len(parts)), axis=axis)


def split(g, x):
    axis = g.axis(x)
    if g.chance(0.4):
        need(g.least(x.shape[axis]) >= 2)
        return g.Split(x, axis=axis, num_outputs=2, outputs=2)
    first = g.random.randint(0, g.least(x.shape[axis]))
    sizes = g.random.sample([first, g.each(lambda n: n - first, x.shape[axis])], 2)
    return g.Split(x, g.vector(sizes), axis=axis, outputs=2)


def rearrange(g, x):
    need(x.rank > 1)
    if x.rank != 4 or g.chance(0.3):
        return g.Trilu(x, g.operand((), I64, constant_chance=0.7), upper=g.pick(0, 1))
    if all(n % 4 == 0 for n in g.spread(x.shape[1])):
        return g.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD"))
    need(all(n % 2 == 0 for extent in x.shape[2:] for n in g.spread(extent)))
    return g.SpaceToDepth(x, blocksize=2)


def indices(g, shape, extent, dtype=None):
    """Random ones, evenly spaced ones, or the remainders of an earlier tensor."""
    dtype, least = dtype or g.pick(I32, I64, I64), g.least(extent)
    need(least or not max(g.spread(g.size(shape))))
    if g.is_tame:  # `Net.feed` draws integers below 7
        need(all(isinstance(n, int) for n in shape))
        return g.made(shape, lambda s: g.rng.integers(-least, least, s, dtype), 0.5 + (least < 7))
    if least and g.chance(0.2):
        step, repeats = g.pick(1, 2, -1), g.pick(1, 1, 2)
        evenly = lambda s: np.arange(np.prod(s, dtype=int)).reshape(s) // repeats * step % least  # noqa: E731
        return g.made(shape, lambda s: np.asarray(evenly(s), dtype), 1)
    if least and g.chance(0.2):
        return g.Mod(g.operand(shape, dtype), g.number(least, dtype))
    return g.made(shape, lambda s: g.rng.integers(-least, max(least, 1), s, dtype))


def gather(g, x):
    axis, form = g.axis(x), g.pick("plain", "plain", "elements", "points", "table")
    if form == "table" and x.dtype.kind in "iu":
        rows = g.pick(1, 5, 16)
        positions = g.Mod(g.Cast(x, to=code_of(I64)), g.number(rows, I64))
        return g.Gather(g.operand([rows, *g.shape(g.pick(0, 1))], g.dtype()), positions)
    if form == "elements":
        shape = replaced(x.shape, axis, g.extent())
        return g.GatherElements(x, indices(g, shape, x.shape[axis]), axis=axis)
    if form == "points":
        batch = g.random.randrange(min(x.rank, 2))
        depth = g.random.randint(1, x.rank - batch)
        least = min(map(g.least, x.shape[batch : batch + depth]))
        shape = [*x.shape[:batch], g.extent(), depth]
        return g.GatherND(x, indices(g, shape, least, I64), batch_dims=batch)
    shape = [g.extent() for _ in range(g.pick(0, 1, 1, 1, 2))]
    return g.Gather(x, indices(g, shape, x.shape[axis]), axis=axis)


def scatter(g, x):
    """Without a reduction, ONNX leaves the order of updates to one element open."""
    reduction, is_whole = g.pick("none", "none", "add", "add", "mul", "max", "min"), g.chance(0.4)
    need(x.rank and (x.dtype != BOOL or reduction == "none"))
    axis = 0 if is_whole else g.axis(x)
    least = g.least(x.shape[axis])
    count = g.random.randint(min(least, 1), least) if reduction == "none" else g.extent()
    shape = replaced(x.shape, axis, count)
    at = [count, 1] if is_whole else shape
    if reduction == "none":
        order = lambda s: g.rng.random(replaced(s, axis, least)).argsort(axis)  # noqa: E731
        places = g.made(at, lambda s: order(s).take(range(count), axis))
    else:
        places = indices(g, at, least, I64)
    alike = [y for y in g.pool if (y.dtype, list(y.shape)) == (x.dtype, shape)]
    updates = g.pick(*alike) if alike else g.operand(shape, x.dtype)
    if is_whole:
        return g.ScatterND(x, places, updates, reduction=reduction)
    return g.ScatterElements(x, places, updates, axis=axis, reduction=reduction)


def select(g, x):
    """Sizes that come from data. The mask is an input, since rounding must not change a shape."""
    axis = g.axis(x)
    mask = g.input([x.shape[axis]], BOOL)
    if g.chance(0.5):
        return g.Compress(x, mask, axis=axis)
    return g.Gather(x, g.Squeeze(g.NonZero(mask), [0]), axis=axis)


def from_shape(g, x):
    """Positions, fills and slices whose sizes are computed from those of `x`."""
    axis, form = g.axis(x), g.pick("range", "range", "fill", "part", "data")
    length = g.Gather(g.Shape(x), axis)
    if form == "fill":
        value = g.net.tensor(np.array([g.pick(0, 1, 3)]).astype(x.dtype))
        return g.ConstantOfShape(g.Shape(x, start=axis), value=value)
    if form == "range" and g.chance(0.6):
        positions = g.Range(0, length, 1)
        positions = g.Reshape(positions, [-1] + [1] * (x.rank - 1 - axis % x.rank))
        if g.chance(0.5):
            return g.Where(g.Less(positions, g.Div(length, 2)), x, partner(g, x))
        return g.Add(x, g.Cast(positions, to=code_of(x.dtype)))
    for _ in range(g.pick(1, 2)):
        op = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        length = getattr(g, op)(length, g.pick(1, 2, 3, 5))
    if form == "range":
        step = g.pick(1, 2, 3, -1, -2)
        return g.Range(*(g.pick(0, 1, -2), length)[:: 1 if step > 0 else -1], step)
    if form == "part":
        ends = g.Unsqueeze(length, [0])
        return g.Slice(x, *g.pick(([0], ends), (ends, [_FAR])), [axis])
    return g.Mul(x, g.Cast(g.pick(length, g.Size(x)), to=code_of(x.dtype)))
