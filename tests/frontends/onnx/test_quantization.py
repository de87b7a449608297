"""ONNX's quantised operators. Integer results must equal ONNX Runtime's."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import tilefit
from support.mlir import f32, refusal, sample
from support.models import Net, as_list, assert_close, check, fenced, onnx_runtime, reference
from support.quantized import FullRangeNet, scales
from tilefit.ops.quantized import gguf


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_ties_go_to_even_before_the_zero_point_is_added(dtype):
    steps = f32(np.arange(-600, 600) / 2)
    x = np.concatenate([steps * 0.25, steps * f32(0.1), f32([1e30, -1e30, np.inf, -np.inf])])
    net = Net(21)
    given = net.input("x", x.shape)
    model = net.model(*(net.QuantizeLinear(given, scale, dtype(3)) for scale in (0.25, 0.1)))
    assert_close(as_list(tilefit.load(tilefit.compile(model))(x)), onnx_runtime(model, [x]))


@pytest.mark.parametrize(
    ("element", "shape", "attributes"),
    [
        ("i8", (), {}),
        ("ui8", (21,), {"axis": -1}),
        ("i4", (5,), {}),
        ("ui4", (2, 5, 3), {"axis": 2, "block_size": 8}),
        ("i16", (2, 3, 21), {"block_size": 2}),
    ],
)
def test_round_trip(element, shape, attributes):
    net = Net(21)
    scale, zero = scales(*shape, size=0.2), sample(*shape, element=element)
    levels = net.QuantizeLinear(net.input("x", (2, 5, 21)), scale, zero, **attributes)
    check(net, net.DequantizeLinear(levels, scale, zero, **attributes), tolerance=0)


def test_narrow_floats_and_precision():
    net = Net(25)
    x, powers = net.input("x", (3, 40)), f32([0.25, 2**-9, 4]).astype(ml_dtypes.float8_e8m0fnu)
    results = [
        net.QuantizeLinear(x, 0.003, output_dtype=TensorProto.FLOAT8E4M3FN, saturate=saturate)
        for saturate in (0, 1)
    ]
    results.append(net.QuantizeLinear(x, powers, axis=0, output_dtype=TensorProto.FLOAT4E2M1))
    results.append(net.DequantizeLinear(results[-1], powers, axis=0, output_dtype=1))
    results.append(net.QuantizeLinear(x, 0.001, np.int16(0), precision=TensorProto.FLOAT16))
    check(net, *results, oracle=reference, tolerance=0)


def test_dynamic_quantization():
    net = Net()
    x = net.input("x", ("n", 37))
    operands = (x, net.Abs(x), net.Neg(net.Abs(x)), net.Sub(x, x))
    results = [y for each in operands for y in net.DynamicQuantizeLinear(each, outputs=3)]
    check(net, *results, sizes=[{"n": 1}, {"n": 50}], tolerance=0)


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", ["ui8", "i8"])
def test_integer_products(left, right):
    net = FullRangeNet()
    x, zero = net.input("x", (2, "n", 37), left), net.input("zero", (), left)
    weights, zeros = sample(37, 19, element=right), sample(19, element=right)
    results = [
        net.MatMulInteger(x, weights),
        net.MatMulInteger(x, weights, zero, zeros),
        net.MatMulInteger(x, net.input("y", (2, 37, 5), weights.dtype), left(9), zeros[0]),
        net.MatMulInteger(x, weights[:, 0], zero, zeros[0]),
    ]
    check(net, *results, sizes=[{"n": 1}, {"n": 11}], oracle=reference)


def test_zero_points_for_each_row():
    net, weights, zeros = Net(), sample(5, 5, element="i8"), sample(5, element="ui8")
    model = net.model(net.MatMulInteger(net.input("x", (5, 5), np.uint8), weights, zeros))
    x = sample(5, 5, element="ui8", seed=1)
    expected = (x.astype(np.int32) - zeros[:, None]) @ weights
    assert_close([tilefit.load(tilefit.compile(model))(x)], [expected])


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((10, 6, 3, 3), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        ((6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((8, 3, 2, 3), {"group": 2, "pads": [2, 2, 2, 2], "dilations": [2, 1]}),
    ],
)
def test_convolutions(shape, attributes):
    net, channels = FullRangeNet(), shape[0]
    x, zero = net.input("x", (2, 6, 7, 9), np.uint8), net.input("zero", (), np.uint8)
    weights, bias = sample(*shape, element="ui8"), sample(channels, element="i16").astype(np.int32)
    rest = weights, scales(channels), np.full(channels, 120, np.uint8), 0.9, np.uint8(99), bias
    results = [
        net.ConvInteger(x, weights, zero, np.uint8(7), **attributes),
        net.ConvInteger(x, weights, **attributes),
        net.QLinearConv(x, 0.1, np.uint8(131), *rest, **attributes),
    ]
    check(net, *results)


def test_quantized_matmul():
    net = FullRangeNet(21)
    x, weights = net.input("x", (3, 7, 33), np.uint8), sample(33, 20, element="ui8")
    right = weights, scales(20), sample(20, element="ui8")
    check(net, net.QLinearMatMul(x, 0.05, np.uint8(125), *right, 1.3, np.uint8(127)))


@pytest.mark.parametrize("name", gguf.FORMATS)
def test_gguf_blocks(name):
    net, (elements, size, _) = Net(29), gguf.FORMATS[name]
    data = sample(24 * size, element="ui8")
    attributes = {"format": f"gguf:{name}", "shape": [12, 2 * elements], "output_dtype": 1}
    model = net.model(net.DequantizePacked(net.input("x", data.shape, np.uint8), **attributes))
    result, (expected,) = (
        tilefit.load(tilefit.compile(model))(fenced(data)),
        reference(model, [data]),
    )
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=0, strict=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.QuantizeLinear(x, scales(3)), "axis 0 of `scale`"),
        (lambda net, x: net.QuantizeLinear(x, scales(2, 3), block_size=2), "axis 1 of `scale`"),
        (lambda net, x: net.QuantizeLinear(x, 1.0, output_dtype=1), "no quantised type"),
        (lambda net, x: net.QuantizeLinear(x, 1.0, np.int8(0), output_dtype=2), "zero point is i8"),
    ],
)
def test_refusals(build, message):
    net = Net(21)
    assert message in refusal(net.model(build(net, net.input("x", (2, 4)))))
