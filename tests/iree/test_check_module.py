"""`tilefit iree check-module`, and the ops that IREE's tests are made of."""

import random
import runpy

import pytest

import tilefit
from support.iree_tools import ours
from support.messages import assert_mentions
from support.paths import ROOT, SHARED
from tilefit.cli.main import main

SUITE = SHARED / "suites" / "iree_e2e"
T = "tensor<2xf32>"
# Whether each passes follows from the definitions of IREE's check dialect.
CHECKS = {
    "pass_equal": f"check.expect_eq_const(%x, dense<[0.0, 2.0]> : {T}) : {T}",
    "fail_zero_sign": f"check.expect_eq_const(%x, dense<[-0.0, 2.0]> : {T}) : {T}",
    "pass_near": f"check.expect_almost_eq_const(%x, dense<[0.00009, 2.0]> : {T}) : {T}",
    "fail_near": f"check.expect_almost_eq_const(%x, dense<[0.0, 2.0002]> : {T}) : {T}",
    "pass_relative": f"check.expect_almost_eq(%x, %y, atol 0.0, rtol 0.4) : {T}",
    "fail_absolute": f"check.expect_almost_eq(%x, %y, atol 0.4) : {T}",
    "pass_true": "check.expect_true(%one) : i32",
    "fail_false": "check.expect_false(%one) : i32",
    "fail_all": f"check.expect_all_true(%x) : {T}",
}
VALUES = f"""%x = util.unfoldable_constant dense<[0.0, 2.0]> : {T}
  %y = arith.constant dense<[0.0, 3.0]> : {T}
  %one = util.unfoldable_constant 1 : i32"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, status=0):
        (tmp_path / "m.mlir").write_text(text)
        ours("compile m.mlir -o m.vmfb")
        return ours("check-module --module=m.vmfb", status)

    return run


def test_each_check_passes_or_fails_as_in_iree(check):
    text = "".join(f"func.func @{k}() {{\n{VALUES}\n{v}\nreturn\n}}\n" for k, v in CHECKS.items())
    printed = check(text, 1).out
    for name in CHECKS:
        assert f"[{'       OK ' if 'pass' in name else '  FAILED  '}] module.{name}\n" in printed
    assert_mentions(printed, "line 40: check.expect_almost_eq fails: element 1 is 2, not 3")
    line = "check-module --module=m.vmfb"
    assert "[  PASSED  ] 3 tests." in ours(f"{line} '--gtest_filter=*.pass*-*true'").out
    ours(f"{line} --expect_failure")
    ours(f"{line} --expect_failure '--gtest_filter=*pass*'", 1)


def test_a_test_takes_no_arguments(check):
    assert "no arguments" in check("func.func @f(%x: i32) {\nreturn\n}", 1).err


@pytest.mark.parametrize(
    "hidden",
    [
        "%x = util.unfoldable_constant dense<[1.0, 2.0]> : T",
        "%c = arith.constant dense<[1.0, 2.0]> : T\n%x = util.optimization_barrier %c : T",
    ],
)
def test_kernels_compute_with_hidden_constants(hidden, tmp_path):
    text = f"func.func @f() -> T {{\n{hidden}\n%y = math.floor %x : T\nreturn %y : T\n}}"
    (tmp_path / "m.mlir").write_text(text.replace("T", T))
    main(
        ["compile", f"{tmp_path}/m.mlir", "-o", f"{tmp_path}/m.tfit", "--dump-ir", f"{tmp_path}/ir"]
    )
    assert "# math.floor at line" in (tmp_path / "ir" / "graph0" / "program.txt").read_text()


def test_a_check_in_a_branch_is_refused():
    text = """func.func @f(%c: i1) {
      scf.if %c { check.expect_true(%c) : i1 }
      return
    }"""
    with pytest.raises(tilefit.Error, match="cannot stand in a branch"):
        tilefit.compile(text)


def test_imaginary_parts_are_compared(check):
    z = "tensor<complex<f32>>"
    text = f"""func.func @f() {{
      %z = util.unfoldable_constant dense<(1.0, 2.0)> : {z}
      check.expect_almost_eq_const(%z, dense<(1.0, 3.0)> : {z}) : {z}
      return
    }}"""
    assert "element 1 is 2, not 3" in check(text, 1).out


def test_an_expected_value_must_be_a_tensor():
    with pytest.raises(tilefit.Error, match="its value is not a tensor"):
        tilefit.compile(f"func.func @f() {{ {VALUES} check.expect_eq_const(%x, [1.0]) return }}")


@pytest.mark.slow
@pytest.mark.skipif(not SUITE.exists(), reason="the shared suites are absent")
@pytest.mark.parametrize(("target", "device"), [("cpu", None), ("vulkan:rdna3", "simulator")])
def test_a_sample_of_irees_own_tests(target, device):
    problems = runpy.run_path(str(ROOT / "scripts" / "iree_e2e.py"))["problems"]
    # Those of `stablehlo.rng` expect the very numbers that IREE draws.
    files = sorted(x for x in SUITE.glob("*_ops/*.mlir") if not x.name.startswith("rng_"))
    for file in random.Random(target).sample(files, 12):
        assert problems(file, target, device) == [], file
