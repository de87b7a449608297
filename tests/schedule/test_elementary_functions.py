"""Elementary functions, narrow floats, and the values at the edges of each type."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import tilefit
from support.models import SCHEDULE_TARGETS, Net, compile_for

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-40, -1e-40, 3e38, -3e38]
FUNCTIONS = {  # the oracle, the range that is tried, and the most error in units of the last place
    "Exp": (np.exp, 750, 2),
    "Log": (np.log, 1e38, 3),
    "Tanh": (np.tanh, 25, 6),
    "Erf": (np.vectorize(math.erf), 7, 7),
    "Sin": (np.sin, 1e38, 3),
    "Cos": (np.cos, 1e38, 3),
    "Sqrt": (np.sqrt, 1e38, 1),
}


def run(op, *arrays, target=None, **attributes):
    net = Net(21)
    inputs = [net.input(f"x{n}", array.shape, array.dtype) for n, array in enumerate(arrays)]
    model = net.model(getattr(net, op)(*inputs, **attributes))
    return tilefit.load(compile_for(model, target) if target else tilefit.compile(model))(*arrays)


def assert_ulps(actual, exact, most):
    with np.errstate(all="ignore"):
        expected = exact.astype(actual.dtype)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        errors = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(expected[finite]))
    assert errors.max() <= most


@pytest.mark.parametrize("target", SCHEDULE_TARGETS[:2], ids=["without FMA", "with FMA"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_elementary_functions(op, dtype, target):
    oracle, limit, ulps = FUNCTIONS[op]
    sizes = np.concatenate(
        [np.geomspace(1e-30, limit, 20_000), np.linspace(0, min(limit, 110), 40_000)]
    )
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_ulps(run(op, x, target=target), oracle(x.astype(np.float64)), ulps)


@pytest.mark.parametrize("target", SCHEDULE_TARGETS[:2], ids=["without FMA", "with FMA"])
def test_one_plus_an_exponential(target):
    net, sizes = (
        Net(),
        np.concatenate([np.geomspace(1e-30, 1e38, 999), np.linspace(0, 110, 40_000)]),
    )
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(np.float32)
    model = net.model(net.Add(1.0, net.Exp(net.input("x", x.shape))))
    with np.errstate(all="ignore"):
        assert_ulps(tilefit.load(compile_for(model, target))(x), 1 + np.exp(x.astype(float)), 3)


def test_power():
    values = np.array([*SPECIAL, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, 17.25, 0.999], np.float32)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        assert_ulps(run("Pow", x, y), np.power(x.astype(np.float64), y), 1)


@pytest.mark.parametrize(
    ("dtype", "code"),
    [(np.float16, TensorProto.FLOAT16), (ml_dtypes.bfloat16, TensorProto.BFLOAT16)],
)
def test_narrow_floats_convert_exactly(dtype, code):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(run("Cast", every, to=TensorProto.FLOAT), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        nearby = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *nearby, np.float32([65519.9, 65520, 1e30])])
        narrowed = run("Cast", x, to=code).astype(np.float32)
        np.testing.assert_array_equal(narrowed, x.astype(dtype).astype(np.float32))


def test_an_explicit_cast_rounds_even_when_fused():
    net = Net()
    narrow = net.Cast(net.input("x", (3,)), to=TensorProto.FLOAT16)
    model = tilefit.load(tilefit.compile(net.model(net.Cast(narrow, to=TensorProto.FLOAT))))
    np.testing.assert_array_equal(model(np.float32([1.0001, 1e6, 1e-9])), [1, np.inf, 0])


@pytest.mark.parametrize(("op", "oracle"), [("Max", np.maximum), ("Min", np.minimum)])
def test_extremes_keep_nan(op, oracle):
    x, y = np.meshgrid(np.float32(SPECIAL), np.float32(SPECIAL))
    np.testing.assert_array_equal(run(op, x, y), oracle(x, y))
    rows = np.where(np.eye(37), np.nan, 1).astype(np.float32)
    assert all(np.isnan(run("Reduce" + op, row)) for row in rows[::12])


def test_integer_division_never_traps():
    least = np.iinfo(np.int32).min
    x, y = np.int32([7, -7, least, 5, least]), np.int32([2, 2, -1, 0, 0])
    np.testing.assert_array_equal(run("Div", x, y), [3, -3, least, 0, 0])
    np.testing.assert_array_equal(run("Mod", x, y), [1, 1, 0, 0, 0])


def test_floats_saturate_as_integers():
    x = np.float32([1.9, -1.9, 3e9, -3e9, np.nan])
    np.testing.assert_array_equal(
        run("Cast", x, to=TensorProto.INT32), [1, -1, 2**31 - 1, -(2**31), 0]
    )


@pytest.mark.parametrize("divisor", [math.sqrt(2), 0.6, 1.9])
def test_erf_of_a_quotient_is_as_accurate(divisor):
    x = np.concatenate([np.linspace(-8, 8, 40_000), SPECIAL]).astype(np.float32)
    net = Net()
    model = net.model(net.Erf(net.Div(net.input("x", x.shape), divisor)))
    exact = np.vectorize(math.erf)(x.astype(np.float64) / np.float32(divisor))
    assert_ulps(tilefit.load(compile_for(model))(x), exact, FUNCTIONS["Erf"][2])
