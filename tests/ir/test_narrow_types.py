"""Storage types of 2 to 16 bits: in kernels, in ONNX and MLIR files, and on the command line."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilefit
from support.mlir import check_body, f32, function, refusal
from support.models import Net, fenced, interpret
from tilefit.cli import main as cli
from tilefit.ir.dtypes import BY_NAME, NARROW

FLOATS = [dtype.name for dtype in NARROW if dtype.is_float and dtype.width <= 8]
PACKED = ["INT2", "UINT2", "INT4", "UINT4", "FLOAT4E2M1", "FLOAT6E2M3", "FLOAT6E3M2"]


def every_value(name):
    return np.arange(1 << BY_NAME[name].width, dtype=np.uint8).view(BY_NAME[name].numpy)


def assert_same(actual, expected):
    """Down to the sign of zero."""
    assert actual.dtype == expected.dtype
    actual, expected = f32(actual), f32(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", FLOATS)
def test_every_value_and_every_tie(name):
    narrow = every_value(name)
    steps = np.unique(np.abs(f32(narrow)[np.isfinite(f32(narrow))])).astype(np.float64)
    steps = np.concatenate([[0], steps, [2 * steps[-1] - steps[-2]]])
    ties = f32((steps[1:] + steps[:-1]) / 2)
    sizes = [f32(steps[:-1]), ties, np.nextafter(ties, f32(0)), np.nextafter(ties, f32(np.inf))]
    x = np.concatenate([*sizes, f32([1e-44, 1e-30, 3.4e38, np.inf])])
    x = np.concatenate([x, -x, f32([np.nan] * (BY_NAME[name].width == 8))])
    with np.errstate(all="ignore"):
        stored = x.astype(narrow.dtype)
    results = {"wide": f32(narrow), "stored": stored, "rounded": f32(stored)}
    body = """%wide = arith.extf %narrow : $narrow to $wide
      %stored = arith.truncf %x : $x to $stored
      %rounded = arith.extf %stored : $stored to $rounded"""
    model = tilefit.load(tilefit.compile(function(body, {"narrow": narrow, "x": x}, results)))
    for actual, expected in zip(model(fenced(narrow), fenced(x)), results.values(), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("bits", [2, 4])
def test_small_integers(bits):
    x, whole = every_value(f"i{bits}"), np.arange(1 << bits, dtype=np.int32)
    body = """%signed = arith.extsi %x : $x to $signed
      %unsigned = arith.extui %x : $x to $unsigned
      %square = arith.muli %x, %x : $x"""
    results = {
        "signed": x.astype(np.int32),
        "unsigned": whole,
        "square": (whole**2).astype(x.dtype),
    }
    check_body(body, {"x": x}, results)


def test_mlir_constants_and_bitcasts():
    body = """%a = arith.constant dense<[0x7E, 0.5, -3.0]> : $a
      %b = arith.constant dense<"0x7E30C4"> : $a
      %c = arith.bitcast %x : $x to $a
      %d = arith.constant dense<"0x0F0807"> : $d"""
    floats = f32([448, 0.5, -3]).astype(ml_dtypes.float8_e4m3fn)
    results = dict.fromkeys("abc", floats) | {"d": np.array([-1, -8, 7], ml_dtypes.int4)}
    check_body(body, {"x": np.int8([0x7E, 0x30, -0x3C])}, results)
    assert "i3" in refusal("func.func @f(%x: tensor<2xi3>) { return }")


@pytest.mark.parametrize("form", ["proto", "file", "external"])
def test_packed_initializers(form, tmp_path):
    net, expected = Net(28), []
    for name in PACKED:
        dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
        expected.append((3 * net.rng.standard_normal((3, 7))).astype(dtype))
    model = net.model(*(net.Cast(x, to=TensorProto.FLOAT) for x in expected))
    path = tmp_path / "m.onnx"
    if form != "proto":
        onnx.save(model, path, save_as_external_data=form == "external", size_threshold=0)
    results = tilefit.load(tilefit.compile(model if form == "proto" else path))()
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, f32(wanted))


def cast(x, **attributes):
    net = Net(25)
    model = net.model(net.Cast(net.input("x", x.shape, x.dtype), **attributes))
    result = tilefit.load(tilefit.compile(model))(x)
    assert_same(interpret(model, [x])[0], result)
    return f32(result)


def test_saturation():
    x, nan, inf = f32([1e9, -np.inf, np.nan, 1.3]), np.nan, np.inf
    assert_same(cast(x, to=TensorProto.FLOAT8E4M3FNUZ), f32([240, -240, nan, 1.25]))
    assert_same(cast(x, to=TensorProto.FLOAT8E5M2), f32([57344, -57344, nan, 1.25]))
    assert_same(cast(x, to=TensorProto.FLOAT8E5M2, saturate=0), f32([inf, -inf, nan, 1.25]))
    assert_same(cast(x, to=TensorProto.FLOAT8E4M3FN, saturate=0), f32([nan, nan, nan, 1.25]))


@pytest.mark.parametrize("mode", ["up", "nearest", "down"])
def test_rounding_to_powers_of_two(mode):
    x = f32(np.outer([1, 1.01, 1.49, 1.5, 1.99], 2.0 ** np.array([-127, -126, 0, 127])))
    for saturate in (0, 1):
        expected = f32(numpy_helper.to_float8e8m0(x, saturate, mode))
        assert_same(
            cast(x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate), expected
        )


@pytest.mark.parametrize("name", ["i4", "ui2", "f8E5M2", "f6E3M2FN", "f4E2M1FN"])
def test_command_line_values(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = np.array([1, 3, 0, 2, 1], BY_NAME[name].numpy)
    Path("m.mlir").write_text(function("", {"x": x}, {"x": x}))
    value = f"5x{name}=1,3,0,2,1"
    for file, given in (("y.npy", "@y.npy"), ("y.bin", f"5x{name}=@y.bin")):
        assert cli.main(["run", "m.mlir", "--input", value, "--output", f"@{file}"]) == 0
        assert cli.main(["run", "m.mlir", "--input", given, "--expect", value]) == 0
    assert Path("y.bin").read_bytes() == numpy_helper.from_array(x).raw_data
    assert cli.main(["run", "m.mlir", "--input", value, "--expect", f"5x{name}=1"]) == 1
    assert cli.main(["compile", "m.mlir", "-o", "m.tfit"]) == 0
    run = ["iree", "run-module", "--module=m.tfit", f"--input=5x{name}=@y.bin"]
    assert cli.main([*run, f"--expected_output={value}"]) == 0
    assert cli.main([*run, f"--expected_output=5x{name}=1"]) == 1
    capsys.readouterr()
    assert cli.main(run) == 0
    assert f"5x{name}=1 3 0 2 1" in capsys.readouterr().out


def test_ml_dtypes_is_imported_only_when_needed():
    code = "import sys, tilefit.cli.main, tilefit.schedule.math.elementary; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"tilefit.schedule.math.elementary" in loaded
    assert b"ml_dtypes" not in loaded
