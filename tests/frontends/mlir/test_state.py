"""Mutable globals, overwritten arguments and random ops. NumPy gives the expected values."""

import numpy as np
import pytest

import tilefit
from support.mlir import aten_text, f32, refusal, sample
from support.models import assert_close
from support.stateful import CONTROL, OVERWRITING
from tilefit.cli.main import main

COUNTER = """!t = tensor<3xf32>
util.global private mutable @total = dense<[1.0, 2.0, 3.0]> : !t
ml_program.global private mutable @calls(dense<10> : tensor<i32>) : tensor<i32>
util.global private mutable @last = 0.000000e+00 : f32
func.func private @count() -> tensor<i32> {
  %old = ml_program.global_load @calls : tensor<i32>
  %one = arith.constant dense<1> : tensor<i32>
  %new = arith.addi %old, %one : tensor<i32>
  ml_program.global_store @calls = %new : tensor<i32>
  return %old : tensor<i32>
}
func.func @main(%x: !t) -> !t {
  %old = util.global.load @total : !t
  %new = arith.addf %old, %x : !t
  util.global.store %new, @total : !t
  %n = func.call @count() : () -> tensor<i32>
  %again = util.global.load @total : !t
  return %again : !t
}
func.func @peek() -> (!t, tensor<i32>) {
  %total = util.global.load @total : !t
  %n = func.call @count() : () -> tensor<i32>
  return %total, %n : !t, tensor<i32>
}
func.func @swap(%x: f32) -> f32 {
  %old = util.global.load @last : f32
  util.global.store %x, @last : f32
  return %old : f32
}"""


def test_functions_share_globals_and_sessions_do_not(load_anywhere):
    model = load_anywhere(COUNTER)
    other = model.session()
    for _ in range(2):
        assert [x.tolist() for x in model["peek"]()] == [[1, 2, 3], 10]
        first = model([1, 1, 1])
        assert model([0, 5, 0]).tolist() == [2, 8, 4] and first.tolist() == [2, 3, 4]
        assert [x.tolist() for x in model["peek"]()] == [[2, 8, 4], 13]
        assert [model["swap"](x) for x in (4, 5)] == [0, 4]
        model.reset()
    assert other([1, 0, 0]).tolist() == [2, 2, 3]
    with pytest.raises(tilefit.Error, match="'@total' is unknown"):
        model([1, 1, 1], **{"@total": f32([0, 0, 0])})


def test_globals_pass_through_initializers_calls_branches_and_loops(load_anywhere):
    model = load_anywhere(CONTROL)
    for _ in range(2):
        log, steps = np.full((2, 1), 0.5, np.float32), 20
        for seed, (rounds, limit) in enumerate([(0, 0), (5, 30), (2, 0), (9, 41)]):
            x = sample(2, 1, seed=seed)
            log, steps = np.hstack([log, *[x] * ((rounds + 1) // 2)]), steps + rounds // 2 + 1
            while steps < limit:
                steps += 2
            assert_close(model(x, rounds, limit), [log, np.int32(steps), f32(0.5)], 0)
        model.reset()


def test_globals_start_from_parameters_and_scalars():
    text = """!t = tensor<2xf32>
    util.global private mutable @w = #flow.parameter.named<"model"::"w"> : !t
    util.global private mutable @first = true
    util.global private mutable @seen = false
    util.global private mutable @n = 3 : index
    util.func public @main(%x: !t) -> (!t, i1, index) {
      %w = util.global.load @w : !t
      %first = util.global.load @first : i1
      %seen = util.global.load @seen : i1
      %n = util.global.load @n : index
      scf.if %first {
        %square = arith.muli %n, %n : index
        util.global.store %square, @n : index
        util.global.store %x, @w : !t
        util.global.store %first, @seen : i1
        util.global.store %seen, @first : i1
      }
      util.return %w, %seen, %n : !t, i1, index
    }"""
    weights = f32([7, 8])
    model = tilefit.load(tilefit.compile(text), parameters={"model": {"w": weights}})
    calls = [[y.tolist() for y in model([n, n])] for n in (1, 2, 3)]
    assert calls == [[[7, 8], False, 3], *[[[1, 1], True, 9]] * 2]
    model.reset()
    assert model([0, 0])[0].tolist() == weights.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("definition", "start"),
    [
        ("util.global private mutable @g : !t = dense<[7.0]> : tensor<1xf32>", [7]),
        ("util.global private mutable @g : !t = dense<0.0> : tensor<2xf32>", [0, 0]),
        ("ml_program.global private mutable @g(dense<-1.0> : tensor<2xf32>) : !t", [-1, -1]),
        ("util.global private mutable @g = #util.uninitialized : !t", []),
    ],
)
def test_a_dynamic_global_starts_with_the_extents_of_its_value(definition, start):
    text = f"""!t = tensor<?xf32>
    {definition}
    func.func @swap(%x: !t) -> !t {{
      %old = util.global.load @g : !t
      util.global.store %x, @g : !t
      return %old : !t
    }}"""
    model, x = tilefit.load(tilefit.compile(text)), f32([1, 2, 3])
    assert model(x).tolist() == start
    x[0] = 9
    assert model([]).tolist() == [1, 2, 3] and model(x).tolist() == []


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("util.global private @g : tensor<2xf32>", "'@g' is not mutable"),
        ("util.global private mutable @g : tensor<2xi32>", "its type has i32 elements"),
        ("util.global private mutable @g : f32", "not of the global's type"),
        ("", "'@g' is not defined"),
    ],
)
def test_a_wrong_store_is_explained(definition, message):
    body = "util.global.store %x, @g : tensor<2xf32>\nreturn"
    assert message in refusal(f"{definition}\nfunc.func @f(%x: tensor<2xf32>) {{\n{body}\n}}")


def test_an_overwritten_argument_is_state_that_may_be_given(load_anywhere):
    model, given, x = load_anywhere(OVERWRITING), f32([1, 2]), f32([2, 3])
    assert_close(model(given, x), [f32([1, 2]), f32([2, 6])])
    assert model["other"](1, 2) == ()
    assert_close(model(x), [f32([2, 6]), f32([4, 18])])
    assert_close(model(x, arg0=given), [f32([1, 2]), f32([2, 6])])
    assert_close(model(given, arg1=x), [f32([1, 2]), f32([2, 6])])
    assert given.tolist() == [1, 2]


def test_a_view_of_an_overwritten_tensor_is_refused():
    view = "%view = torch.aten.alias %arg0 : !m -> !m\n  %before ="
    assert "may share memory" in refusal(OVERWRITING.replace("%before =", view))


def test_the_commands_take_globals_and_overwritten_arguments(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for text, inputs, expected in (
        (COUNTER, ["3xf32=1"], ["3xf32=2 3 4"]),
        (OVERWRITING, ["2xf32=1 2", "2xf32=3"], ["2xf32=1 2", "2xf32=3 6"]),
    ):
        (tmp_path / "m.mlir").write_text(text)
        assert (
            main(["iree", "compile", "m.mlir", "--iree-hal-target-backends=llvm-cpu", "-o=m"]) == 0
        )
        flags = [f"--input={x}" for x in inputs] + [f"--expected_output={x}" for x in expected]
        assert main(["iree", "run-module", "--module=m", "--function=main", *flags]) == 0
        assert main(["run", "m", "--input", *inputs, "--expect", *expected]) == 0
        assert main(["debug", "m.mlir", "--input", *inputs]) == 0


ONES, PLACEMENT = np.ones(20_000, np.float32), [None] * 4
HALVES = ONES.astype(np.float16)
DRAWS = {  # the operands, the result's type, its mean and its variance
    "rand": ([[20_000], *PLACEMENT], ONES, 1 / 2, 1 / 12),
    "rand_like": ([HALVES, *PLACEMENT, None], HALVES, 1 / 2, 1 / 12),
    "randn": ([[20_000], *PLACEMENT], ONES, 0, 1),
    "randn.generator": ([[20_000], None, *PLACEMENT], ONES, 0, 1),
    "randn_like": ([ONES, *PLACEMENT, None], ONES, 0, 1),
    "uniform": ([ONES, -1.0, 3.0, None], ONES, 1, 16 / 12),
    "normal_functional": ([ONES, 2.0, 3.0, None], ONES, 2, 9),
    "bernoulli": ([ONES / 5, None], ONES, 0.2, 0.16),
    "bernoulli.p": ([HALVES, 0.9, None], HALVES, 0.9, 0.09),
    "bernoulli.Tensor": ([ONES, f32([0.2]), None], ONES, 0.2, 0.16),
    "dropout": ([ONES, 0.2, True], ONES, 1, 0.25),
}


@pytest.mark.parametrize("op", DRAWS)
def test_random_ops_draw_anew_from_their_distributions(op, monkeypatch):
    monkeypatch.setattr("os.urandom", bytes)
    operands, like, mean, variance = DRAWS[op]
    text, inputs, _ = aten_text(op, operands, like)
    model = tilefit.load(tilefit.compile(text))
    first, second = (model(*inputs).astype(np.float64) for _ in range(2))
    assert abs(first.mean() - mean) < 0.04 * variance**0.5
    assert abs(first.var() / variance - 1) < 0.08
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    assert not op.startswith("rand_") or first.max() < 1


def test_dropout_gives_its_mask():
    text, inputs, _ = aten_text("native_dropout", [ONES, 0.75, None], (ONES, ONES > 0))
    y, kept = tilefit.load(tilefit.compile(text))(*inputs)
    assert 0 < kept.sum() < kept.size / 2 and (y == 4 * kept).all()
