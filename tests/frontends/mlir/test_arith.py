"""arith, math and affine, against Python's integers and NumPy's floats."""

import itertools
import math
import operator

import numpy as np
import pytest

import tilefit
from support.mlir import check, check_body, f32, function, i32, sample
from tilefit.ir.dtypes import BY_NAME


def wrap(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


ON_SIGNED = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_,
    "ori": operator.or_, "xori": operator.xor, "minsi": min, "maxsi": max, "divsi": truncated,
    "remsi": lambda x, y: x - truncated(x, y) * y, "floordivsi": operator.floordiv,
    "ceildivsi": lambda x, y: -(-x // y), "shli": operator.lshift, "shrsi": operator.rshift,
}  # fmt: skip
ON_UNSIGNED = {
    "minui": min, "maxui": max, "divui": operator.floordiv, "remui": operator.mod,
    "ceildivui": lambda x, y: -(-x // y), "shrui": operator.rshift,
}  # fmt: skip
ORDERS = ("lt", "le", "gt", "ge")


@pytest.mark.parametrize("bits", [1, 3, 4, 8, 16, 24, 32, 48, 64])
def test_integers_of_each_width(bits):
    edges = {wrap(n, bits) for n in (0, 1, 2, 3, -1, -2, -7, 1 << bits - 1, (1 << bits - 1) - 1)}
    pairs = list(itertools.product(sorted(edges), repeat=2))
    # Division by zero, division that overflows and long shifts are undefined.
    divisors = [y if y and (x, y) != (-(1 << bits - 1), -1) else 1 for x, y in pairs]
    columns = {"x": [x for x, _ in pairs], "y": [y for _, y in pairs], "d": divisors}
    columns["s"] = [y % bits for y in columns["y"]]
    narrow, results = f"tensor<{len(pairs)}xi{bits}>", {}
    lines = [
        f"%n{name} = arith.{'trunci' if bits < 64 else 'bitcast'} %{name} : $x to {narrow}"
        for name in columns
    ]
    for op, formula in (ON_SIGNED | ON_UNSIGNED).items():
        right = "s" if op[:2] == "sh" else "d" if "div" in op or "rem" in op else "y"
        operands = zip(columns["x"], columns[right], strict=True)
        if op in ON_UNSIGNED:
            operands = [(x % (1 << bits), y % (1 << bits)) for x, y in operands]
        results[op] = np.array([wrap(formula(x, y), bits) for x, y in operands], np.int64)
        lines.append(f"%n{op} = arith.{op} %nx, %n{right} : {narrow}")
        widen = "extsi" if bits < 64 else "bitcast"
        lines.append(f"%{op} = arith.{widen} %n{op} : {narrow} to $x")
    for test in ("eq", "ne", *(sign + order for sign in "su" for order in ORDERS)):
        read = (lambda n: n % (1 << bits)) if test[0] == "u" else int
        results[test] = np.array([getattr(operator, test[-2:])(*map(read, p)) for p in pairs])
        lines.append(f"%{test} = arith.cmpi {test}, %nx, %ny : {narrow}")
    results["signed"] = f32(columns["x"])
    results["unsigned"] = f32([x % (1 << bits) for x in columns["x"]])
    lines.append(f"%signed = arith.sitofp %nx : {narrow} to $signed")
    lines.append(f"%unsigned = arith.uitofp %nx : {narrow} to $signed")
    inputs = {name: np.array(column, np.int64) for name, column in columns.items()}
    check_body("\n".join(lines), inputs, results, tolerance=0)


BINARY = {
    "arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply,
    "arith.divf": np.divide, "arith.remf": np.fmod, "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum, "arith.maxf": np.maximum, "arith.minf": np.minimum,
    "arith.maxnumf": np.fmax, "arith.minnumf": np.fmin, "math.copysign": np.copysign,
    "math.atan2": np.arctan2, "math.powf": np.power,
}  # fmt: skip
SAME_NAME = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil"
UNARY = {
    **{f"math.{name}": getattr(np, name) for name in SAME_NAME.split()},
    **{f"math.a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"math.a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "arith.negf": np.negative, "math.absf": np.abs, "math.roundeven": np.round,
    "math.trunc": np.trunc, "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "math.erf": np.vectorize(math.erf), "math.erfc": np.vectorize(math.erfc),
}  # fmt: skip
FLOATS = {"f16": 1e-3, "bf16": 8e-3, "f32": 2e-6, "f64": 1e-13}
SPECIAL = [0.0, -0.0, 0.5, -0.75, 1.0, -1.0, 2.5, -1.5, 3.0, 1e-3, np.inf, -np.inf, np.nan]


def float_pairs(element):
    return (x.ravel().astype(BY_NAME[element].numpy) for x in np.meshgrid(SPECIAL, SPECIAL))


@pytest.mark.slow
@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
def test_float_functions(element, table):
    x, y = float_pairs(element)
    operands = {"x": x} if table is UNARY else {"x": x, "y": y}
    with np.errstate(all="ignore"):
        wide = [array.astype(np.float64) for array in operands.values()]
        results = {op.replace(".", "_"): f(*wide).astype(x.dtype) for op, f in table.items()}
    listed = ", ".join(f"%{name}" for name in operands)
    body = "\n".join(f"%{op.replace('.', '_')} = {op} {listed} fastmath<none> : $x" for op in table)
    check_body(body, operands, results, tolerance=FLOATS[element])


@pytest.mark.parametrize("element", FLOATS)
def test_float_comparisons(element):
    x, y = float_pairs(element)
    a, b = x.astype(np.float64), y.astype(np.float64)
    nan = np.isnan(a) | np.isnan(b)
    results = {"ord": ~nan, "uno": nan, "true": nan | True, "false": nan & False}
    for order in ("eq", "ne", *ORDERS):
        holds = getattr(operator, order)(a, b)
        results |= {f"o{order}": holds & ~nan, f"u{order}": holds | nan}
    lines = [f"%{test} = arith.cmpf {test}, %x, %y : $x" for test in results]
    for test in ("isnan", "isinf", "isfinite"):
        results[test] = getattr(np, test)(a)
        lines.append(f"%{test} = math.{test} %x : $x")
    check_body("\n".join(lines), {"x": x, "y": y}, results)


def test_conversions_and_mixed_operands():
    x, n = f32([0.3, 1.7, 2.5, 100.9]), i32([-2, 0, 3, 1])
    half = x.astype(np.float16)
    body = """
      %h = arith.truncf %x : $x to $h
      %bits = arith.bitcast %h : $h to $bits
      %back = arith.bitcast %bits : $bits to $h
      %twice = arith.addf %x, %x : $x
      %u = arith.fptoui %twice : $x to $u
      %minus = arith.negf %x : $x
      %s = arith.fptosi %minus : $x to $s
      %z = arith.extui %u : $u to $z
      %i = arith.index_cast %n : $n to tensor<4xindex>
      %w = arith.index_cast %i : tensor<4xindex> to $w
      %p = math.fpowi %x, %n : $x, $n
      %a = math.absi %n : $n
      %q = math.ipowi %n, %a : $n
      %f = math.fma %x, %x, %minus : $x
      %c = arith.select %flag, %x, %minus : $x"""
    unsigned = (2 * x).astype(np.uint8)
    results = {
        "h": half, "bits": half.view(np.int16), "back": half, "u": unsigned.view(np.int8),
        "s": i32(-x), "z": i32(unsigned), "w": n.astype(np.int64), "p": f32(x**n), "a": abs(n),
        "q": n ** abs(n), "f": x * x - x, "c": -x,
    }  # fmt: skip
    check_body(body, {"x": x, "n": n, "flag": np.False_}, results)


def test_an_integer_power_is_exact():
    x, n = np.array([3, -7, 5, -1, 2]), np.array([39, 21, 40, -3, -1])
    expected = np.array([3**39, (-7) ** 21, wrap(5**40, 64), -1, 0])
    check_body("%r = math.ipowi %x, %n : $x", {"x": x, "n": n}, {"r": expected})


@pytest.mark.parametrize(
    ("op", "values", "exact"),
    [
        ("log2", 2.0 ** np.arange(-120, 120), np.log2),
        ("exp2", np.arange(-120, 120), np.exp2),
        ("sinh", [1e-20, 89, -89], np.sinh),
        ("cosh", [89, -89], np.cosh),
        ("asinh", [1e-20, -1e30], np.arcsinh),
        ("acosh", [1.0001, 1e30], np.arccosh),
    ],
)
def test_float_functions_keep_their_digits_at_the_ends(op, values, exact):
    x = f32(values)
    text = function(f"%r = math.{op} %x : $x", {"x": x}, {"r": x})
    tolerance = 0 if op.endswith("2") else 1e-6  # powers of two are often rounded to integers
    result = tilefit.load(tilefit.compile(text))(x)
    np.testing.assert_allclose(result, exact(x.astype(np.float64)), rtol=tolerance)


def test_a_narrowing_cast_of_a_size_wraps():
    text = """func.func @main(%x: tensor<?xf32>) -> f32 {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %low = arith.index_cast %n : index to i2
      %at = arith.index_castui %low : i2 to index
      %r = tensor.extract %x[%at] : tensor<?xf32>
      return %r : f32
    }"""
    check(text, ([sample(7)], [sample(7)[3]]))


def test_affine_ops():
    text = """
    #map = affine_map<(d0)[s0] -> (-d0 * 2 + (s0 - 1) floordiv 3 + d0 mod 4 - s0 ceildiv 2)>
    func.func @main(%a: index, %b: index) -> (index, index, index) {
      %0 = affine.apply #map(%a)[%b]
      %1 = affine.min affine_map<(d0)[s0] -> (d0, s0 -1, 4)>(%a)[%b]
      %2 = affine.max affine_map<()[s0, s1] -> (s0, s1 * -2)>()[%a, %b]
      return %0, %1, %2 : index, index, index
    }"""
    calls = [
        ([a, b], [-a * 2 + (b - 1) // 3 + a % 4 + (-b // 2), min(a, b - 1, 4), max(a, -2 * b)])
        for a, b in itertools.product((-5, 0, 7), (-7, 0, 9))
    ]
    check(text, *calls)
