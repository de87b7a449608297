"""Steps on each element. A step takes the builder and a tensor, and gives one or several."""

import numpy as np

from support.random_graphs import arrays
from support.random_graphs.arrays import BOOL, F32, FLOAT8S, FLOATS, I8, I32, NIBBLES, U8, code_of

_SMOOTH = ["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "HardSwish"]
_OF_FLOATS = [
    *_SMOOTH * 2, "Exp", "Exp", "Log", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "Sign",
    "Sin", "Cos", "Softplus", "Softsign", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "Gelu",
    "IsNaN", "IsInf", "Atan", "Asinh", "Sinh", "Cosh", "ThresholdedRelu", "Identity",
]  # fmt: skip
_ARITHMETIC = ["Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"]
_COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]


def partner(g, x, dtype=None):
    """An earlier tensor, or a new one, that broadcasts with `x`."""
    dtype = dtype or x.dtype

    def fits(y):
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        return y.dtype == dtype and all(a == b or 1 in (a, b) for a, b in pairs)

    if (earlier := list(filter(fits, g.pool))) and g.chance(0.45):
        return g.pick(*earlier)
    if g.chance(0.2) and not g.is_tame:  # what a simplifier looks for
        special = [0.5, -0.0, np.inf, -np.inf, np.nan] if dtype in FLOATS and g.edge_chance else []
        return g.number(g.pick(0, 1, 1, -1, 2, 3, 8, *special), dtype)
    shape = [n if g.chance(0.65) else 1 for n in x.shape[g.random.randint(0, x.rank) :]]
    if g.chance(0.1):
        shape = [g.extent() if n == 1 else n for n in (1, *x.shape)[g.pick(0, 1) :]]
    elif g.chance(0.1) and g.call_count > 1 and not g.is_tame:  # 1 at some calls only
        shape = [g.each(lambda n: g.pick(n, 1), n) for n in x.shape]
    return g.operand(shape, dtype)


def as_float(g, x):
    return x if x.dtype in FLOATS else g.Cast(x, to=code_of(g.pick(F32, F32, *FLOATS)))


def unary(g, x):
    if x.dtype in FLOATS:
        op = g.pick(*_SMOOTH if g.is_tame else _OF_FLOATS)
        x = g.Abs(x) if op in ("Log", "Sqrt") and g.chance(0.7) else x
    else:
        op = "Not" if x.dtype == BOOL else g.pick("Abs", "Neg", "Sign", "BitwiseNot", "Relu")
    return getattr(g, op)(x)


def binary(g, x):
    pair = g.random.sample([x, partner(g, x)], 2)
    if g.is_tame:
        op = g.pick("Add", "Sub", "Mul", "Max")
    elif x.dtype == BOOL:
        op = g.pick("And", "Or", "Xor", "Equal")
    elif x.dtype in FLOATS:
        op = g.pick(*_ARITHMETIC * 2, "Mod", "Pow", "Sum", "PRelu")
    else:
        op = g.pick(*_ARITHMETIC, "Div", "Mod", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
    if op == "Mod":
        return g.Mod(*pair, fmod=int(x.dtype in FLOATS or g.chance(0.5)))
    if op == "PRelu":
        return g.PRelu(x, g.operand(x.shape[-1:], x.dtype))
    more = [partner(g, x)] if op in ("Sum", "Max", "Min") and g.chance(0.2) else []
    return getattr(g, op)(*pair, *more)


def power(g, x):
    if x.dtype in FLOATS:
        return g.Pow(x, g.number(g.pick(0, 1, 2, 2, 3, 0.5, -1, -0.5, -2), x.dtype))
    if x.dtype.kind == "u":
        bits = 8 * x.dtype.itemsize
        counts = g.made(x.shape[-1:], lambda s: g.rng.integers(0, bits + 1, s, x.dtype))
        return g.BitShift(x, counts, direction=g.pick("LEFT", "RIGHT"))
    return g.Pow(x, g.made(x.shape[-1:], lambda s: g.rng.integers(0, 4, s, I32)))


def compare(g, x):
    return getattr(g, g.pick(*_COMPARISONS))(*g.random.sample([x, partner(g, x)], 2))


def where(g, x):
    if x.dtype == BOOL and g.chance(0.8):
        dtype = g.pick(*arrays.COMMON)
        return g.Where(x, partner(g, x, dtype), partner(g, x, dtype))
    condition = compare(g, x) if g.chance(0.5) else partner(g, x, BOOL)
    return g.Where(condition, *g.random.sample([x, partner(g, x)], 2))


def clip(g, x):
    low, high = (g.operand((), x.dtype) if g.chance(0.75) else "" for _ in "lh")
    return g.Clip(x, low, high)


def cast(g, x):
    if g.chance(0.85):
        return g.Cast(x, to=code_of(g.pick(*arrays.COMMON)))
    narrow = g.pick(*FLOAT8S, *NIBBLES)
    options = {"saturate": g.pick(0, 1)} if narrow in FLOAT8S else {}
    small = g.Cast(x, to=code_of(narrow), **options)
    return [small, g.Cast(small, to=code_of(g.pick(x.dtype, F32)))]


def quantize(g, x):
    x, dtype = as_float(g, x), g.pick(I8, U8, I8, U8, np.dtype("i2"), *NIBBLES, *FLOAT8S[::2])
    shape, options = (), {}
    if x.rank and g.chance(0.4):
        options = {"axis": g.axis(x)}
        shape = (x.shape[options["axis"]],)
    scale = g.made(shape, lambda s: np.asarray(g.rng.uniform(0.02, 0.5, s)).astype(x.dtype), 0.8)
    zero = g.made(shape, lambda s: arrays.random_array(g.rng, s, dtype), 0.8)
    if dtype in FLOAT8S:
        zero = g.made(shape, lambda s: np.zeros(s, dtype), 1)
    levels = g.QuantizeLinear(x, scale, zero, **options)
    return [levels, g.DequantizeLinear(levels, scale, zero, **options)]
