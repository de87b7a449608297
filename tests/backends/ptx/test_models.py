"""Whole models on CUDA targets: their PTX in the interpreter, and their IR on the simulator."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilefit
from support.models import Net, as_list, assert_close, kernels, onnx_runtime
from tilefit.backends.ptx import ptxas
from tilefit.ir.dtypes import type_text
from tilefit.targets.gpu import TARGETS, WITH_RELATIVES

CHIPS = ["sm_70", "sm_75", "sm_80", "sm_90"]
F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
# Half a step of the type for the result, and as much again for what is stored on the way.
TOLERANCES = {F16: 2**-10, BF16: 2**-7, F32: 2e-5}


@pytest.fixture(autouse=True)
def _no_ptxas(monkeypatch):
    monkeypatch.setattr(ptxas, "installed", tuple)


def code_of(module):
    return b"".join(module._contents.objects.values()).decode()


def check(fake_cuda, chip, build, dtype=F32, limits=None, **extents):
    """ONNX Runtime gets the same values in f32. Gives the plans and all the PTX."""
    net, wide = Net(22), Net(22)
    model, oracle = net.model(build(net, dtype)), wide.model(build(wide, F32))
    inputs = net.feed(**extents)
    [expected] = onnx_runtime(oracle, [x.astype(F32) if x.dtype == dtype else x for x in inputs])
    module = tilefit.compile(model, f"cuda:{chip}", limits=limits)
    for device in fake_cuda.device(chip.removesuffix("+tf32")), "simulator":
        [result] = as_list(tilefit.load(module, device)(*inputs))
        result = result.astype(F32) if result.dtype == dtype else result
        assert_close([result], [expected], TOLERANCES[F16 if "tf32" in chip else dtype])
    return " ".join(kernel.plan for kernel in kernels(module)), code_of(module)


def matmul(net, dtype):
    x, w = net.input("x", (72, 96), dtype), net.input("w", (96, 40), dtype)
    return net.Relu(net.Add(net.MatMul(x, w), net.input("b", (40,), dtype)))


def ragged_matmul(net, dtype):
    x, w = net.input("x", (2, "n", 43), dtype), net.input("w", (2, 35, 43), dtype)
    return net.MatMul(x, net.Transpose(w, perm=[0, 2, 1]))


def convolution(net, dtype):
    x, w = net.input("x", (1, 16, 9, 10), dtype), net.input("w", (24, 16, 3, 3), dtype)
    return net.Conv(x, w, pads=[1, 1, 1, 1])


def attention(net, dtype):
    q, k, v = (net.input(x, (2, n, 32), dtype) for x, n in zip("qkv", (40, 70, 70), strict=True))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), np.array(0.125, dtype))
    return net.MatMul(net.Softmax(scores), v)


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("sm_70", F16), ("sm_75", F16), ("sm_75", BF16), ("sm_80", F16), ("sm_90", BF16)],
)
@pytest.mark.parametrize("build", [matmul, ragged_matmul, convolution, attention])
def test_narrow_floats_use_matrix_instructions(fake_cuda, build, dtype, chip):
    plans, code = check(fake_cuda, chip, build, dtype, n=37)
    assert ("attention" if build is attention else "contraction") in plans
    assert ("mma.sync" in code) == (dtype is F16 or chip >= "sm_80")


BYTE_PRODUCT = """
func.func @main(%x: {x}, %w: {w}) -> {y} {{
  %zeros = arith.constant dense<0> : {y}
  %y = linalg.{op} ins(%x, %w : {x}, {w}) outs(%zeros : {y}) -> {y}
  return %y : {y}
}}
"""


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("op", ["matmul", "conv_2d_nchw_fchw"])
def test_bytes_use_matrix_instructions(fake_cuda, op, chip):
    rng = np.random.default_rng(0)
    shapes = [(72, 96), (96, 40)] if op == "matmul" else [(1, 32, 9, 10), (24, 32, 3, 3)]
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in shapes)
    if op == "matmul":
        y = x.astype(np.int32) @ w
    else:
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
        y = np.einsum("nchwij,kcij->nkhw", windows, w, dtype=np.int32)
    types = {
        name: f"tensor<{type_text(a.shape, a.dtype)}>"
        for name, a in zip("xwy", (x, w, y), strict=True)
    }
    module = tilefit.compile(BYTE_PRODUCT.format(op=op, **types), f"cuda:{chip}")
    for device in fake_cuda.device(chip), "simulator":
        assert_close([tilefit.load(module, device)(x, w)], [y])
    assert (".s8.s8.s32" in code_of(module)) == (chip != "sm_70")


def test_tf32_is_used_only_when_asked_for(fake_cuda):
    assert "mma" not in check(fake_cuda, "sm_80", matmul)[1]
    assert ".tf32.tf32" in check(fake_cuda, "sm_80+tf32", matmul)[1]


def _unary(op, shape, *constants, **attributes):
    return lambda net, dtype: getattr(net, op)(
        net.input("x", shape, dtype), *constants, **attributes
    )


def _gather(net, dtype):
    return net.Tanh(net.Gather(net.input("x", (7, 24), dtype), net.input("i", ("n",), np.int64)))


def _top_k(net, dtype):
    return net.TopK(net.input("x", (5, 67), dtype), [9], outputs=2)[0]


FAMILIES = {
    "map": _gather,
    "transpose": _unary("Transpose", (70, 45)),
    "row": _unary("Softmax", (5, 1030)),
    "ordered": _unary("CumSum", (19, 35), np.int64(0)),
    "sort": _top_k,
    "contraction": convolution,
    "attention": attention,
}


@pytest.mark.parametrize(
    ("chip", "dtype", "limits"),
    [("sm_70", F32, None), ("sm_90", F16, None), ("sm_80", F32, {"shared": 0})],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(fake_cuda, family, chip, dtype, limits):
    plans, code = check(fake_cuda, chip, FAMILIES[family], dtype, limits, n=33)
    assert ".shared" not in code if limits else family in plans


def large_matmul(net, dtype):
    return net.MatMul(net.input("x", (256, 256), dtype), net.input("w", (256, 256), dtype))


def test_the_tiles_of_large_problems(fake_cuda, monkeypatch):
    """A card with one multiprocessor gets them for a problem that is small enough to interpret."""
    target = TARGETS["cuda:sm_80"]
    small = replace(target, machine=target.machine._replace(units=1))
    monkeypatch.setitem(WITH_RELATIVES, target.name, small)
    _, code = check(fake_cuda, "sm_80", large_matmul, F16)
    assert all(word in code for word in (".extern .shared", "cp.async.cg", "ldmatrix", ".trans"))
