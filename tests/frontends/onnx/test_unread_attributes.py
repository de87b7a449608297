"""Nothing that an ONNX node gives is ignored."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilefit.frontends.onnx.lowerings  # noqa: F401  (fills the table first)
from support.mlir import f32, refusal, sample
from support.models import Net, assert_close, check, interpret
from tilefit.frontends.onnx.table import LOWERINGS

MLIR = """
func.func @main(%x: !torch.vtensor<[3],f32>) -> !torch.vtensor<[3],f32>
    attributes {torch.onnx_meta.opset_version = 17 : si64} {
  %0 = torch.operator "onnx.LeakyRelu"(%x) {torch.onnx.alpha = 0.5 : f32}
      : (!torch.vtensor<[3],f32>) -> !torch.vtensor<[3],f32>
  return %0 : !torch.vtensor<[3],f32>
}"""


def test_a_lowering_cannot_overlook_an_attribute(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "LeakyRelu", lambda node: node[0])
    net = Net()
    message = refusal(net.model(net.LeakyRelu(net.input("x", (3,)), alpha=0.5)))
    assert "LeakyRelu 'n0'" in message
    assert "'alpha'" in message
    assert "'alpha'" in refusal(MLIR)


def test_a_lowering_cannot_overlook_an_input(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Clip", lambda node: node[0])
    net = Net()
    assert "input 2" in refusal(net.model(net.Clip(net.input("x", (3,)), "", 1.0)))


def test_a_constant_has_one_value():
    net = Net()
    assert "'value_int'" in refusal(net.model(net.Constant(value_float=1.0, value_int=2)))


def test_a_function_takes_only_its_own_attributes():
    net = Net()
    model = net.model(net.Twice(net.input("x", (3,)), factor=3, domain="own"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("own", "Twice", "a", "b", body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert "'factor'" in refusal(model)


def test_what_cannot_change_a_result_is_taken():
    net = Net(19)
    x = net.input("x", (1, 2, 4, 4))
    unused = {"cubic_coeff_a": -0.5, "extrapolation_value": 3.0, "nearest_mode": "ceil"}
    results = [
        net.Resize(x, f32([0] * 4 + [1] * 4), f32([]), [1, 2, 8, 8], mode="linear", **unused),
        net.MaxPool(x, kernel_shape=[2, 2], storage_order=1),
        net.Dropout(x, 0.5, seed=3),
        net.TopK(x, [1], sorted=0, outputs=2)[0],
    ]
    check(net, *results)


def test_kernel_shape_must_be_that_of_the_weights():
    net = Net()
    result = net.Conv(net.input("x", (1, 1, 5, 5)), sample(1, 1, 3, 3), kernel_shape=[2, 2])
    assert "kernel_shape" in refusal(net.model(result))


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization", "GroupNormalization"])
def test_statistics_in_f64(op):
    """The squares overflow f32."""
    net, x = Net(23), f32([[3e30, -3e30, 3e30, -3e30]])
    rest = [np.zeros(4, np.float32)] * (op != "RMSNormalization")
    options = {"num_groups": 1} if op == "GroupNormalization" else {}
    operands = net.input("x", x.shape), np.ones(4, np.float32), *rest
    result = getattr(net, op)(*operands, stash_type=TensorProto.DOUBLE, **options)
    assert_close(interpret(net.model(result), [x]), [np.sign(x)])
