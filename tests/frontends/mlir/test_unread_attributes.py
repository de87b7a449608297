"""An attribute or keyword is read, harmless or an error. Only malformed ops are called so."""

import numpy as np
import pytest

import tilefit
from support.mlir import check, check_body, f32, i32, refusal, sample, softmax
from tilefit.errors import InternalError
from tilefit.frontends.mlir.table import LOWERINGS

T = "tensor<2xf32>"


def program(line, attributes=""):
    return f"func.func @main(%x: {T}) -> {T} {attributes} {{\n {line}\n return %r : {T}\n}}"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (program(f"%r = arith.addf %x, %x {{saturate}} : {T}"), "saturate"),
        (program(f"%r = arith.addf saturate %x, %x : {T}"), "saturate"),
        (program(f"%r = arith.addf %x, %x mode<up> : {T}"), "mode"),
        (program(f'%r = "arith.addf"(%x, %x) <{{mode = 1}}> : ({T}, {T}) -> {T}'), "mode"),
        (program(f"%r = linalg.exp {{a.b = 1}} ins(%x : {T}) outs(%x : {T}) -> {T}"), "a.b"),
        (program(f"%r = linalg.map {{ math.exp {{a}} }} ins(%x : {T}) outs(%x : {T})"), "a"),
        (program(f"%r = arith.addf %x, %x : {T}", "attributes {flush}"), "flush"),
    ],
)  # fmt: skip
def test_what_nothing_reads_is_an_error(text, name):
    assert f"`{name}`" in refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        program(f"%r = arith.addf %x, %x fastmath<nnan,contract> : {T}"),
        program(f"%r = arith.addf %x, %x {{lowering_config = #iree_cpu.lowering_config<>}} : {T}"),
        program(f"%r = arith.addf %x, %x : {T}", "attributes {iree.module.export}"),
    ],
)  # fmt: skip
def test_what_is_harmless_is_passed_over(text):
    check(text, ([f32([1, 2])], [f32([2, 4])]))


def test_the_scale_of_an_attention_is_read():
    q, k = sample(1, 3, 4), sample(1, 3, 4, seed=1)
    body = "%r = tm_tensor.attention {scale = 2.0} ins(%q, %k, %k : $q, $k, $k) outs(%q : $q) -> $r"
    check_body(body, {"q": q, "k": k}, {"r": softmax(2 * q @ k.transpose(0, 2, 1)) @ k})


def loop(element, keyword, bounds=""):
    """Gives the number of rounds, and the last value of the counter."""
    arguments = "" if bounds else ", ".join(f"%{name}: {element}" for name in "abs")
    return f"""func.func @main({arguments}) -> (i32, {element}) {{ {bounds}
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %r:2 = scf.for {keyword} %i = %a to %b step %s iter_args(%n = %zero, %last = %a)
          -> (i32, {element}) : {element} {{
        %m = arith.addi %n, %one : i32
        scf.yield %m, %i : i32, {element}
      }}
      return %r#0, %r#1 : i32, {element}
    }}"""


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_a_loop_with_unsigned_bounds(bits):
    def signless(n):
        return np.array(n, f"u{bits // 8}").view(f"i{bits // 8}")

    half, calls = 1 << bits - 1, []
    for bounds in (half - 3, half + 9, 1), (half + 1, 5, 1), (1, 2 * half - 1, half + 1):
        rounds = range(*bounds)
        expected = [i32(len(rounds)), signless([bounds[0], *rounds][-1])]
        calls.append((list(map(signless, bounds)), expected))
        constants = (
            f"%{x} = arith.constant {n} : i{bits}" for x, n in zip("abs", bounds, strict=True)
        )
        check(loop(f"i{bits}", "unsigned", "\n".join(constants)), ([], expected))
    check(loop(f"i{bits}", "unsigned"), *calls)
    check(loop(f"i{bits}", ""), ([*map(signless, (2 * half - 2, 1, 1))], [i32(3), signless(0)]))


def test_a_fault_in_a_lowering_is_not_blamed_on_the_model(monkeypatch):
    text = program(f"%r = arith.negf %x : {T}")
    tilefit.compile(text)
    monkeypatch.setitem(LOWERINGS, "arith.negf", lambda op: len(op.result_count))
    with pytest.raises(InternalError):
        tilefit.compile(text)


@pytest.mark.parametrize(
    "line",
    [
        f"%r = tensor.extract %x[] : {T}",
        f"%r = tensor.dim %x, %x : {T}",
        f'%r = tensor.concat dim("a") %x : ({T}) -> {T}',
        f"%r = tensor.collapse_shape %x [[1]] : {T} into {T}",
        f"%r = tensor.extract_slice %x[0, 0] [2] [1] : {T} to {T}",
        f"%r = linalg.transpose ins(%x : {T}) outs(%x : {T}) permutation = [1]",
        f"%r = linalg.generic {{indexing_maps = 1}} outs(%x : {T}) -> {T}",
        f"%r = math.atan2 %x : {T}",
        "%r = scf.for %i = %x to %x step %x {}",
        "%r = arith.cmpf",
        pytest.param(f"%r = arith.constant {'9' * 390} : f32", id="a huge float"),
    ],
)
def test_a_malformed_op_is_the_users_error(line):
    assert refusal(program(line)).startswith("<text>:2:")
