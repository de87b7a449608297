"""Operators at the edges of their types and attributes."""

from fractions import Fraction

import numpy as np
import pytest

import tilefit
from support.models import Net, interpret, onnx_runtime
from support.onnx_cases import DEVICE, TARGET


def results(net, result, *inputs):
    """From compiled code and from the interpreter, which also folds constants."""
    model = net.model(result)
    function = tilefit.load(tilefit.compile(model, TARGET), DEVICE)
    return function(*inputs), *interpret(model, inputs)


def single(op, *inputs, opset=21, **attributes):
    net = Net(opset)
    names = [net.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(inputs)]
    return net, getattr(net, op)(*names, **attributes)


def compare(op, *inputs, **options):
    net, result = single(op, *inputs, **options)
    (expected,) = onnx_runtime(net.model(result), inputs)
    for actual in results(net, result, *inputs):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "opset"), [(np.float32, 7), (np.float16, 13), (np.float32, 13), (np.float64, 13)]
)
def test_the_default_limits_of_clip_are_finite(dtype, opset):
    x = np.array([-np.inf, -2, 3, np.inf, np.nan], dtype)
    compare("Clip", x, opset=opset)
    if opset >= 11:
        compare("Clip", x, np.array(0, dtype), opset=opset)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_the_mean_of_large_integers(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[most, most - 1, most - 3], [least, least + 1, least + 3], [least, most, 0], [1, 2, 2]]
    rows += [[-7, 2, 1], [-3, -3, -3]] if least else []
    net, x = Net(21), np.array(rows, dtype)
    mean = net.ReduceMean(net.input("x", ("n", "m"), dtype), [1], keepdims=0)
    for actual in results(net, mean, x):
        assert actual.dtype == dtype
        assert actual.tolist() == [int(Fraction(sum(row), 3)) for row in rows]


def test_half_floats_may_overflow_inside_an_operator():
    large = np.float16([[60000]])
    compare("Mean", large, large)
    compare("Sum", large, large, -large)
    compare("Gemm", large, large, alpha=2.0**-20)
    compare("Gemm", large, np.float16([[2]]), large, beta=-1.5)


@pytest.mark.parametrize(
    "call", [(1 - 2**63, 2**63 - 1, 2**62), (0, 2**63 - 1, 2**62), (2**62, -(2**62), -(2**61))]
)
def test_a_range_over_most_of_i64(call):
    compare("Range", *map(np.array, call))


def test_a_negative_base_in_local_response_normalization():
    compare("LRN", np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1), size=3, bias=-3.0, beta=1.0)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_valid_windows_have_no_padding(op):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    compare(op, x, kernel_shape=[2, 2], auto_pad="VALID", pads=[1, 1, 1, 1])
