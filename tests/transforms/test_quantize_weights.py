"""`quantize=`, against NumPy's own rounding of the weights."""

import ml_dtypes
import numpy as np
import pytest

import tilefit
from support.language_models import onnx_model
from support.mlir import sample
from support.models import assert_close
from tilefit.cli.main import main

WEIGHTS, X = sample(128, 48), sample(5, 128, seed=1)
WEIGHTS[:32, 0] = 0
LAYER = "layer (float[n, 128] x) => (float[n, 48] y) { y = MatMul(x, w) }"
WITH_PARAMETER = """
func.func @main(%x: tensor<5x128xf32>) -> tensor<5x48xf32> {
  %w = flow.tensor.constant #flow.parameter.named<"w"> : tensor<128x48xf32>
  %zero = arith.constant dense<0.0> : tensor<5x48xf32>
  %y = linalg.matmul ins(%x, %w : tensor<5x128xf32>, tensor<128x48xf32>)
    outs(%zero : tensor<5x48xf32>) -> tensor<5x48xf32>
  return %y : tensor<5x48xf32>
}"""


def rounded(weights, bits):
    blocks, zero = weights.reshape(-1, 32, weights.shape[1]), 2 ** (bits - 1)
    extreme = np.take_along_axis(blocks, abs(blocks).argmax(1, keepdims=True), 1)
    scale = (extreme / -zero).astype(ml_dtypes.bfloat16).astype(np.float32)
    codes = np.clip(np.round(blocks / np.where(scale, scale, 1)), -zero, zero - 1)
    return (codes * scale).reshape(weights.shape)


@pytest.mark.parametrize(
    ("bits", "target", "device"),
    [(4, "cpu", "cpu"), (8, "cpu", "cpu"), (4, "vulkan:rdna3", "simulator")],
)
def test_the_weights_are_rounded_in_blocks(bits, target, device):
    source = onnx_model(LAYER, w=WEIGHTS)
    module = tilefit.compile(source, target, quantize=f"int{bits}", precise=True)
    assert_close([tilefit.load(module, device)(X)], [X @ rounded(WEIGHTS, bits)])


def test_parameters_are_rounded_at_load():
    module = tilefit.compile(WITH_PARAMETER, quantize="int4", precise=True)
    model = tilefit.load(module, parameters={"w": WEIGHTS})
    assert_close([model(X)], [X @ rounded(WEIGHTS, 4)])


def test_a_cpu_multiplies_integers(tmp_path, capsys):
    path = tmp_path / "layer.onnx"
    path.write_bytes(onnx_model(LAYER, w=WEIGHTS).SerializeToString())
    assert main(["inspect", str(path), "--quantize", "int4", "--target", "cpu:x86-64-v3"]) == 0
    assert "block_contraction" in capsys.readouterr().out
    exact = X @ rounded(WEIGHTS, 4)
    assert abs(tilefit.load(path, quantize="int4")(X) - exact).max() < 0.02 * abs(exact).max()


def test_other_formats_are_refused():
    with pytest.raises(tilefit.Error, match="'int8' or 'int4', not 'int3'"):
        tilefit.compile(WITH_PARAMETER, quantize="int3")
