"""aten ops on edge arguments, types and values. The expected values are from PyTorch on a CPU."""

import math
import re

import numpy as np
import pytest

import tilefit
from support.gpu import lavapipe
from support.mlir import aten_text, check, f32, refusal
from support.models import as_list, assert_close


def ramp(*shape, dtype=np.float32):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def u8(values):
    return np.array(values, np.uint8)


BYTES, IMAGE, ONE = u8([[[[0, 255, 3], [200, 7, 90]]]]), ramp(1, 1, 2, 3) ** 2, f32(2.5)
KERNEL, LINE = f32([[[1, 10]]]), ramp(1, 1, 5)
LEFT, RIGHT = f32([1, -1, 7, 0, 5, np.inf]), f32([0.1, 0.1, -np.inf, -2, 0, 3])
CASES = [
    ("upsample_bilinear2d", [BYTES, [3, 5], False, None, None],
     u8([[[[0, 102, 255, 104, 3], [100, 113, 131, 81, 47], [200, 123, 7, 57, 90]]]])),
    ("upsample_bicubic2d", [BYTES, [2, 7], True, None, None],
     u8([[[[0, 94, 203, 255, 204, 96, 3], [200, 135, 59, 7, 12, 53, 90]]]])),
    ("_upsample_bilinear2d_aa", [BYTES, [1, 2], False, None, None], u8([[[[112, 79]]]])),
    ("_upsample_bicubic2d_aa", [ramp(1, 1, 1, 9) ** 2, [1, 3], False, None, None],
     f32([[[[1.413332, 16.60241, 48.34666]]]])),
    ("upsample_bicubic2d", [IMAGE, [1, 4], False, None, None],
     f32([[[[4.212891, 6.399414, 11.10156, 14.93066]]]])),
    ("upsample_linear1d.vec", [LINE, None, False, [1.15]], f32([[[0, 1, 2, 3, 4]]])),
    ("upsample_linear1d.vec", [LINE, None, False, [1.5]],
     f32([[[0, 0.5, 1.166667, 1.833333, 2.5, 3.166667, 3.833333]]])),
    ("upsample_nearest1d.vec", [ramp(1, 1, 26), [22], None],
     f32([[[0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12, 14, 15, 16, 17, 18, 20, 21, 22, 23, 24]]])),
    ("upsample_nearest1d.vec", [ramp(1, 1, 4), None, [2.2]], f32([[[0, 0, 0, 1, 1, 2, 2, 3]]])),
    ("upsample_nearest2d.vec", [ramp(1, 1, 1, 4), None, [1.0, 2.2]],
     f32([[[[0, 0, 1, 1, 2, 2, 3, 3]]]])),
    ("_upsample_nearest_exact1d", [LINE, [3], None], f32([[[0, 2, 4]]])),
    ("floor_divide", [LEFT, RIGHT], f32([9, -10, -1, -0, np.inf, np.nan])),
    ("div.Tensor_mode", [LEFT, RIGHT, "floor"], f32([9, -10, -1, -0, np.inf, np.nan])),
    ("div.Tensor_mode", [np.float16([3, 1]), np.float16([0.3, 0.1]), "trunc"],
     np.float16([10, 10])),
    ("remainder.Scalar", [np.float16([7, 41]), 0.1], np.float16([0.001708984, 0.01000977])),
    ("pad", [LINE, [3, -2], "reflect", None], f32([[[3, 2, 1, 0, 1, 2]]])),
    ("pad", [LINE, [-5, 2], "replicate", None], f32([[[4, 4]]])),
    ("pad", [LINE, [2, -1], "circular", None], f32([[[2, 3, 0, 1, 2, 3]]])),
    ("conv1d", [LINE[0], KERNEL, None, [1], [0], [1], 1], f32([[10, 21, 32, 43]])),
    ("conv1d.padding", [LINE, KERNEL, None, [1], "same", [3], 1], f32([[[20, 30, 41, 2, 3]]])),
    ("conv1d.padding", [LINE[0], KERNEL, None, [2], "valid", [1], 1], f32([[10, 32]])),
    ("conv_transpose1d", [LINE[0], KERNEL, None, [2], [1], [1], 1, [1]],
     f32([[0, 1, 10, 2, 20, 3, 30, 4, 40]])),
    ("avg_pool2d", [IMAGE[0], [2, 2], [1, 1], [0, 0], False, True, 3],
     f32([[[8.666667, 15.33333]]])),
    ("instance_norm", [IMAGE, f32([2]), f32([1]), None, None, True, 0.1, 0.5, False],
     f32([[[[-1.054371, -0.8302577, -0.1579182], [0.9626477, 2.53144, 4.548459]]]])),
    ("batch_norm", [ramp(2, 2) ** 2, None, None, None, None, True, 0.1, 0.5, False],
     f32([[-0.942809, -0.9847319], [0.942809, 0.984732]])),
    ("softmax.int", [ONE, 0, None], f32(1)),
    ("log_softmax.int", [ONE, -1, None], f32(0)),
    ("cumsum", [ONE, 0, None], f32(2.5)),
    ("argmax", [ONE, 0, True], np.array(0)),
    ("sort", [ONE, -1, False], (f32(2.5), np.array(0))),
    ("transpose.int", [ONE, 0, -1], f32(2.5)),
    ("flip", [ONE, [0]], f32(2.5)),
    ("gather", [ONE, 0, np.array([0, 0]), False], f32([2.5, 2.5])),
    ("scatter.value", [ONE, 0, np.array(0), 4], f32(4)),
    ("unfold", [ONE, 0, 1, 1], f32([2.5])),
    ("any.dims", [u8([0, 3]), [], False], u8([0, 1])),
    ("logsumexp", [np.array([1, 2]), [0], False], f32(2.313262)),
    ("maximum", [np.array([True, False]), np.array([False, False])], np.array([True, False])),
    ("eq.Tensor", [np.array([2049]), np.float16([2048])], np.array([True])),
    ("sub.Scalar", [np.float16([2048]), 2049, 1], np.float16([0])),
    ("pow.Tensor_Scalar", [f32([-np.inf, 4]), 0.5], f32([np.nan, 2])),
    ("to.dtype", [f32([-1, 300]), 0, False, False, None], u8([255, 44])),
    ("addmm", [f32([[1]]), f32([[np.nan]]), f32([[1]]), 2, 0], f32([[2]])),
    ("scatter_reduce.two",
     [np.array([1, 5]), 0, np.array([0, 0]), np.array([-2, -3]), "mean", True],
     np.array([-2, 5])),
    ("arange.start_step", [-0.9, 2.1, 2.0, 4, None, None, None], np.array([0])),]  # fmt: skip
RESIZINGS = [case for case in CASES if "upsample" in case[0]]


def cases(listed):
    return pytest.mark.parametrize(
        ("op", "operands", "expected"), listed, ids=[x[0] for x in listed]
    )


@cases(CASES)
def test_as_pytorch(op, operands, expected):
    text, inputs, results = aten_text(op, operands, expected)
    check(text, (inputs, results))


@cases(RESIZINGS)
def test_resizing_with_dynamic_extents(op, operands, expected):
    text, inputs, results = aten_text(op, operands, expected)
    check(re.sub(r"\d+\],", "?],", text), (inputs, results))


@cases([*RESIZINGS, *(case for case in CASES if case[0] == "floor_divide")])
def test_on_a_gpu(op, operands, expected):
    text, inputs, results = aten_text(op, operands, expected)
    model = tilefit.load(tilefit.compile(text, "vulkan:lavapipe"), lavapipe())
    assert_close(as_list(model(*inputs)), results)


def test_a_fractional_scale_gives_the_size_that_f64_does():
    x = np.ones((1, 1, 100), np.float32)
    text, *call = aten_text(
        "upsample_linear1d.vec", [x, None, False, [1.15]], x.repeat(2, 2)[..., :114]
    )
    check(text, call)
    check(re.sub(r"\d+\],", "?],", text), call)


@pytest.mark.parametrize(
    ("op", "operands", "problem"),
    [
        ("gelu", [LINE, "fast"], "approximation"),
        ("div.Scalar_mode", [LINE, 2, "round"], "rounding mode"),
        ("pad", [LINE, [0, 0], "reflect", 1.0], "takes no value"),
        ("layer_norm", [LINE, [4], None, None, 0.5, False], "not of the given shape"),
        ("index_select", [LINE, 0, u8([0])], "mask"),
        ("conv1d.padding", [LINE, KERNEL, None, [2], "same", [1], 1], "stride"),
        ("upsample_linear1d", [LINE.astype(np.int32), [5], False, None], "i32"),
        ("softmax.int", [LINE, "last", None], "`axis`"),
        ("relu", [LINE, LINE], "operands"),
        ("clone", [LINE, None, 1], "too many operands"),
    ],
)
def test_no_operand_is_passed_over(op, operands, problem):
    assert problem in refusal(aten_text(op, operands, LINE)[0])
