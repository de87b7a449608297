"""A rewrite or an approximation may change last bits, and nothing more, on any target."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import tilefit
from support.edge_values import assert_same, pairs_of
from support.gpu import lavapipe
from support.models import Net, kernels, onnx_runtime
from tilefit.ir.dtypes import F64
from tilefit.schedule.gpu import legalize

WITH_F64 = ["cpu", "vulkan:lavapipe", "vulkan:rdna3", "cuda:sm_80"]
everywhere = pytest.mark.parametrize("target", [*WITH_F64, "vulkan:baseline"])
in_both_types = pytest.mark.parametrize(
    ("target", "dtype"),
    [(target, dtype) for target in WITH_F64 for dtype in ("f4", "f8")]
    + [("vulkan:baseline", "f4")],
)


def loaded(source, target, plan=""):
    module = tilefit.compile(source, target)
    assert any(plan in kernel.plan for kernel in kernels(module))
    if target == "cpu":
        return tilefit.load(module)
    return tilefit.load(module, lavapipe() if "lavapipe" in target else "simulator")


def run(build, target, *arrays, opset=17):
    net = Net(opset)
    results = build(net, *(net.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)))
    return loaded(net.model(*[results] if isinstance(results, str) else results), target)(*arrays)


def power(net, x, y):
    return net.Pow(x, y)


def ulps(actual, expected):
    return (abs(actual - expected) / np.spacing(abs(expected).astype(actual.dtype))).max()


def of_any_size(dtype, count, share=1, seed=0):
    rng, top = np.random.default_rng(seed), np.finfo(dtype).maxexp * share - 3
    return (rng.choice([-1, 1], count) * 2 ** rng.uniform(-top, top, count)).astype(dtype)


@everywhere
@pytest.mark.parametrize("divides", ["the sum", "a factor"])
def test_a_product_of_bytes_is_divided_and_not_multiplied(target, divides):
    def mean(net, x):
        x = net.Cast(x, to=TensorProto.FLOAT)
        ones = net.Cast(np.eye(41, 4, dtype=np.int8), to=TensorProto.FLOAT)
        if divides == "the sum":
            return net.Floor(net.Div(net.MatMul(x, ones), 41.0))
        return net.Floor(net.MatMul(net.Div(x, 41.0), ones))

    x = np.arange(256, dtype=np.uint8).repeat(41).reshape(256, 41)
    np.testing.assert_array_equal(run(mean, target, x), x[:, :4] // 41)


def test_exact_ties_round_to_even_in_a_quantisation():
    def quantized(net, x):
        y = net.MatMul(net.DequantizeLinear(x, 1.0), net.DequantizeLinear(weights, 1.0))
        return net.QuantizeLinear(y, 52.0)

    weights = np.arange(32, dtype=np.int8).reshape(2, 16)
    x = np.arange(256, dtype=np.uint8).repeat(2).reshape(256, 2)
    expected = np.rint(np.float64(x) @ weights / 52).clip(max=255).astype(np.uint8)
    np.testing.assert_array_equal(run(quantized, "cpu", x), expected)


def test_a_pool_of_bytes_gives_one_of_its_elements():
    def pooled(net, x):
        scaled = net.Mul(net.Div(net.Cast(x, to=TensorProto.FLOAT), 41.0), 0.3)
        return net.MaxPool(scaled, kernel_shape=[2])

    x = np.arange(256, dtype=np.uint8).reshape(1, 1, 256)
    expected = x[..., 1:] / np.float32(41) * np.float32(0.3)
    np.testing.assert_array_equal(run(pooled, "cpu", x), expected)


@in_both_types
def test_powers_are_exact_where_the_type_holds_them(target, dtype):
    most = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-40, 200) for y in range(34) if abs(x**y) < most]
    cases += [(x * x, y / 2, x**y) for x in range(1, 99) for y in (1, 3) if x**y < most]
    cases += [(2, y, 2.0**y) for y in range(np.finfo(dtype).minexp + 1, np.finfo(dtype).maxexp)]
    x, y, expected = np.array(cases, dtype).T
    np.testing.assert_array_equal(run(power, target, x, y), expected)


@pytest.mark.parametrize("target", WITH_F64)
def test_powers_of_f64_are_within_a_unit(target):
    rng = np.random.default_rng(0)
    x = np.concatenate([abs(of_any_size("f8", 2000)), rng.uniform(0.5, 2, 2000)])
    y = rng.uniform(-660, 700, len(x)) / np.log(x)
    assert ulps(run(power, target, x, y), np.array(list(map(math.pow, x, y)))) <= 1
    x, y = pairs_of(F64)
    with np.errstate(all="ignore"):
        expected = np.power(x, y)
    is_special = ~np.isfinite(expected) | (expected == 0)
    assert_same(run(power, target, x, y)[is_special], expected[is_special], "special values")


@in_both_types
def test_sines_of_large_values(target, dtype):
    x = np.append(of_any_size(dtype, 3000, 0.9), [16367173 * 2.0**72, 1e22, 2.0**20 + 1])
    x = np.append(x, [np.finfo(dtype).max, np.inf, np.nan]).astype(dtype)
    x = x[~(abs(x) < 1e-30)]
    results = run(lambda net, x: [net.Sin(x), net.Cos(x), net.Tan(x)], target, x)
    functions = {math.sin: 3, math.cos: 3, math.tan: 6}
    for result, (function, most) in zip(results, functions.items(), strict=True):
        assert np.isnan(result[-2:]).all()
        assert ulps(result[:-2], np.array(list(map(function, x[:-2])))) <= most


def test_the_cosine_of_the_f64_nearest_to_a_right_angle():
    result = run(lambda net, x: net.Cos(x), "cpu", np.array([6381956970095103 * 2.0**797]))
    assert ulps(result, np.array([-4.687165924254628e-19])) <= 1  # from mpmath


@everywhere
def test_sines_inside_products_and_reductions(target):
    def build(net, x, w):
        return net.ReduceSum(net.Cos(net.MatMul(net.Sin(x), w)), [1])

    x, w = of_any_size("f4", 37 * 40, 0.4).reshape(37, 40), np.eye(40, 24, dtype="f4")
    expected = np.cos(np.sin(np.float64(x)) @ w).sum(1, keepdims=True)
    np.testing.assert_allclose(run(build, target, x, w), expected, rtol=1e-6)


WHOLE = np.arange(1.0, 200)
EXACT = {
    "cbrt": (np.append(WHOLE**3, -(WHOLE**3)), np.append(WHOLE, -WHOLE)),
    "sqrt": (WHOLE**2, WHOLE),
    "rsqrt": (4.0 ** np.arange(-30, 30), 0.5 ** np.arange(-30, 30)),
    "log2": (2.0 ** np.arange(-99, 99), np.arange(-99, 99)),
    "exp2": (np.arange(-99, 99), 2.0 ** np.arange(-99, 99)),
    "log10": ([10**n for n in range(11)], range(11)),
    "exp": ([0, 1e-20, -1e-20, -np.inf], [1, 1, 1, 0]),
    "log": ([1], [0]),
    "cos": ([0], [1]),
    "acos": ([1], [0]),
    "cosh": ([0, 1e-15, -3e-16], [1, 1, 1]),
    "tanh": ([0, 30, -30], [0, 1, -1]),
    "erf": ([0, 30, -30], [0, 1, -1]),
    "erfc": ([0, 30, -30], [1, 0, 2]),
}


@in_both_types
def test_exact_results_are_exact(target, dtype, tmp_path):
    types = {op: f"tensor<{len(x)}xf{8 * int(dtype[1])}>" for op, (x, _) in EXACT.items()}
    lines = [
        f"func.func @main({', '.join(f'%{op}: {type_}' for op, type_ in types.items())})",
        f"-> ({', '.join(types.values())}) {{",
        *(f"%of_{op} = math.{op} %{op} : {type_}" for op, type_ in types.items()),
        f"return {', '.join(f'%of_{op}' for op in types)} : {', '.join(types.values())} }}",
    ]
    (path := tmp_path / "functions.mlir").write_text("\n".join(lines))
    results = loaded(path, target)(*(np.array(x, dtype) for x, _ in EXACT.values()))
    for result, (op, (_, expected)) in zip(results, EXACT.items(), strict=True):
        np.testing.assert_array_equal(result, np.array(expected, dtype), op)


@everywhere
def test_whole_lengths_are_exact(target):
    sides = [(m * m - n * n, 2 * m * n, m * m + n * n) for m in range(2, 30) for n in range(1, m)]
    x = np.float32(sides)[None]
    lengths = run(lambda net, x: net.GlobalLpPool(x), target, x[..., :2].copy())
    np.testing.assert_array_equal(lengths, x[..., 2:])


@in_both_types
def test_quotients_and_roots_are_the_nearest(target, dtype):
    whole, top = np.arange(1, 1001).astype(dtype), np.finfo(dtype).max * 0.99
    x, y = (of_any_size(dtype, 4000, seed=seed) for seed in (1, 2))
    x = np.concatenate([whole, whole * 7, whole * whole, x, x, [top, top]])
    y = np.concatenate([whole, 0 * whole + 7, whole, y, x[3000:7000], [top, 3]])
    special = np.meshgrid(*[[0.0, -0.0, 1, -3, np.inf, -np.inf, np.nan]] * 2)
    x, y = (np.append(a, b).astype(dtype) for a, b in zip((x, y), special, strict=True))

    def build(net, x, y):
        return net.Div(x, y), net.Div(x, np.array(7, dtype)), net.Sqrt(x)

    results = run(build, target, x, y)
    with np.errstate(all="ignore"):
        for result, expected in zip(results, (x / y, x / 7, np.sqrt(x)), strict=True):
            is_tiny = (abs(expected) > 0) & (abs(expected) < np.finfo(dtype).tiny * 2**53)
            assert_same(result[~is_tiny], expected[~is_tiny], target)


@in_both_types
def test_remainders_are_exact(target, dtype):
    x, y = (of_any_size(dtype, 2000, 0.5, seed) for seed in (1, 2))
    result = run(lambda net, x, y: net.Mod(x, y, fmod=1), target, x, y)
    np.testing.assert_array_equal(result, np.fmod(x, y))


def test_a_range_has_its_length_on_vulkan():
    net = Net()
    model = loaded(net.model(net.Range(*(net.input(name, ()) for name in "abc"))), "vulkan:rdna3")
    for step in range(1, 30):
        assert len(model(*np.float32([0, 3 * step, step]))) == 3


def test_the_simulator_shows_what_vulkan_does_to_a_bare_division(monkeypatch):
    monkeypatch.setattr(legalize, "quotient", lambda x, y: x / y)
    x = np.arange(1, 1001, dtype=np.float32)
    for target, strays in ("vulkan:rdna3", True), ("cuda:sm_80", False):
        result = run(lambda net, x, y: net.Div(x, y), target, x, x)
        assert (result.min() < 1 < result.max()) == strays
        assert abs(result - 1).max() <= 2.5 * 2**-24


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("ConvTranspose", {}),
        ("ConvTranspose", {"strides": [2, 3], "output_padding": [1, 2], "pads": [1, 0, 0, 1]}),
        ("ConvTranspose", {"strides": [2, 2], "dilations": [2, 3], "group": 2}),
        ("Conv", {"pads": [1, 2, 0, 1]}),
    ],
)
def test_an_infinite_weight_at_the_border(target, is_constant, op, attributes):
    net = Net()
    x, w = net.rng.uniform(1, 2, (1, 8, 5, 6)), net.rng.uniform(1, 2, (8, 8, 3, 3))
    w[0, 0, 0, 0], w[1, 1, 2, 1], w[5, 2, 1, 2] = np.inf, -np.inf, np.nan
    arrays = [np.float32(x), np.float32(w)][: 2 - is_constant]
    operands = [net.input(name, array.shape) for name, array in zip("xw", arrays, strict=False)]
    model = net.model(getattr(net, op)(*[*operands, np.float32(w)][:2], **attributes))
    (expected,) = onnx_runtime(model, arrays)
    np.testing.assert_allclose(loaded(model, target)(*arrays), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "keys"),
    [("cpu", 255), ("cpu", "keys"), ("vulkan:lavapipe", "keys"), ("cuda:sm_80", 255)],
)
def test_attention_over_huge_and_tiny_values(target, keys):
    net = Net()
    q, k, v = (
        net.input(name, (2, n, 16)) for name, n in zip("qkv", ("n", keys, keys), strict=True)
    )
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    model = loaded(net.model(net.Abs(y)), target, plan="attention")
    for queries, scale in (1, 3e38), (20, 3e38), (20, 1e-30):
        q, k, v = net.feed(n=queries, keys=255)
        q, v = q / 16, np.float32(net.rng.uniform(0.5, 1, v.shape) * scale)
        weights = np.exp(np.float64(q) @ k.mT)
        expected = weights / weights.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(model(q, k, v), expected, rtol=1e-5)


def test_exponentials_reach_the_subnormal_numbers_on_cuda(fake_cuda):
    net, x = Net(), np.float32([-88, -95, -100, 0])
    module = tilefit.compile(net.model(net.Exp(net.input("x", (4,)))), "cuda:sm_80")
    result = tilefit.load(module, fake_cuda.device("sm_80"))(x)
    np.testing.assert_allclose(result, np.exp(x), rtol=1e-5, atol=2e-45)


@everywhere
def test_a_sine_in_the_step_of_a_fold(target, tmp_path):
    (path := tmp_path / "fold.mlir").write_text("""
    func.func @main(%x: tensor<19x5xf32>) -> tensor<19xf32> {
      %zeros = arith.constant dense<0.0> : tensor<19xf32>
      %y = linalg.reduce ins(%x : tensor<19x5xf32>) outs(%zeros : tensor<19xf32>) dimensions = [1]
        (%new: f32, %old: f32) {
          %a = math.sin %new : f32
          %b = math.cos %old : f32
          %c = arith.addf %a, %b : f32
          linalg.yield %c : f32
        }
      return %y : tensor<19xf32>
    }""")
    x, expected = of_any_size("f4", 95, 0.5).reshape(19, 5), 0
    for column in np.float64(x).T:
        expected = np.sin(column) + np.cos(expected)
    np.testing.assert_allclose(loaded(path, target)(x), expected, atol=2e-6)


def test_a_large_odd_power_keeps_its_sign():
    net = Net()
    y = net.Pow(net.input("x", (6,)), net.input("n", (6,), np.int64))
    model = tilefit.load(tilefit.compile(net.model(y)))
    y = model([-1, -1, -2, -0.0, -np.inf, 2], [2**24 + 1, 2**24 + 2, -3, -1, 3, 20])
    assert y.tolist() == [-1, 1, -0.125, -np.inf, -np.inf, 2**20]
