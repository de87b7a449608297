"""scf and cf.assert."""

import numpy as np
import pytest

import tilefit
from support.mlir import check, f32, i32, refusal, sample
from support.models import as_list, assert_close

V = "tensor<?xf32>"
CONSTANTS = "\n".join(f"%c{n} = arith.constant {n} : index" for n in (0, 1, 2, 3, 20))


def program(arguments, results, body):
    return f"func.func @main({arguments}) -> ({results}) {{\n{CONSTANTS}\n{body}\n}}"


@pytest.fixture
def check_saved(tmp_path):
    def run(text, *calls):
        check(text, *calls).save(tmp_path / "module")
        model = tilefit.load(tmp_path / "module")
        for inputs, expected in calls:
            results = model(*map(np.asarray, inputs))
            assert_close(as_list(results), list(map(np.asarray, expected)))

    return run


@pytest.mark.parametrize("stop", ["%c0", "%c3", "%c20", "%n"])
def test_for_swaps_its_carries(check_saved, stop):
    body = f"""
      %r:3 = scf.for %i = %c1 to {stop} step %c2 iter_args(%a = %x, %b = %y, %s = %c0)
          -> ({V}, {V}, index) {{
        %sum = arith.addf %a, %b : {V}
        %t = arith.addi %s, %i : index
        scf.yield %b, %sum, %t : {V}, {V}, index
      }}
      return %r#0, %r#1, %r#2 : {V}, {V}, index"""
    calls = []
    for n in (-3, 1, 2, 8):
        rounds = range(1, n if stop == "%n" else int(stop[2:]), 2)
        a, b = sample(5), sample(5, seed=1)
        for _ in rounds:
            a, b = b, a + b
        calls.append(([sample(5), sample(5, seed=1), n], [a, b, sum(rounds)]))
    check_saved(program(f"%x: {V}, %y: {V}, %n: index", f"{V}, {V}, index", body), *calls)


def test_nested_loops_with_a_branch_grow_a_tensor(check_saved):
    body = f"""
      %n = tensor.dim %x, %c0 : {V}
      %none = tensor.empty(%c0) : {V}
      %zero = arith.constant 0.0 : f32
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %none) -> ({V}) {{
        %inner = scf.for %j = %c0 to %i step %c1 iter_args(%b = %a) -> ({V}) {{
          %v = tensor.extract %x[%j] : {V}
          %positive = arith.cmpf ogt, %v, %zero : f32
          %next = scf.if %positive -> ({V}) {{
            %part = tensor.extract_slice %x[%j] [%c2] [1] : {V} to {V}
            %longer = tensor.concat dim(0) %b, %part : ({V}, {V}) -> {V}
            scf.yield %longer : {V}
          }} else {{
            scf.yield %b : {V}
          }}
          scf.yield %next : {V}
        }}
        scf.yield %inner : {V}
      }}
      return %r : {V}"""

    def expected(x):
        return f32([v for i in range(len(x)) for j in range(i) if x[j] > 0 for v in x[j : j + 2]])

    calls = [([sample(n)], [expected(sample(n))]) for n in (0, 1, 7)]
    check_saved(program(f"%x: {V}", V, body), *calls)


def test_a_tiled_loop(check_saved):
    body = f"""
      %n = tensor.dim %x, %c0 : {V}
      %e = tensor.empty(%n) : {V}
      %r = scf.for %i = %c0 to %n step %c3 iter_args(%a = %e) -> ({V}) {{
        %size = affine.min affine_map<(d0)[s0] -> (3, s0 - d0)>(%i)[%n]
        %part = tensor.extract_slice %x[%i] [%size] [1] : {V} to {V}
        %new = arith.negf %part : {V}
        %b = tensor.insert_slice %new into %a[%i] [%size] [1] : {V} into {V}
        scf.yield %b : {V}
      }}
      return %r : {V}"""
    check_saved(program(f"%x: {V}", V, body), *(([sample(n)], [-sample(n)]) for n in (0, 3, 11)))


def test_while_on_scalars(check_saved):
    body = """
      %zero = arith.constant 0 : i32
      %r:2 = scf.while (%a = %x, %b = %y) : (i32, i32) -> (i32, i32) {
        %more = arith.cmpi ne, %b, %zero : i32
        scf.condition(%more) %b, %a : i32, i32
      } do {
      ^bb0(%b: i32, %a: i32):
        %rest = arith.remsi %a, %b : i32
        scf.yield %b, %rest : i32, i32
      }
      return %r#1 : i32"""
    calls = [([i32(a), i32(b)], [i32(np.gcd(a, b))]) for a, b in ((84, 36), (5, 0), (89, 55))]
    check_saved(program("%x: i32, %y: i32", "i32", body), *calls)


def test_while_on_a_growing_tensor(check_saved):
    body = f"""
      %r:2 = scf.while (%a = %x) : ({V}) -> ({V}, index) {{
        %n = tensor.dim %a, %c0 : {V}
        %more = arith.cmpi ult, %n, %c20 : index
        scf.condition(%more) %a, %n : {V}, index
      }} do {{
      ^bb0(%a: {V}, %n: index):
        %b = tensor.concat dim(0) %a, %x : ({V}, {V}) -> {V}
        scf.yield %b : {V}
      }}
      return %r#0, %r#1 : {V}, index"""
    calls = [([sample(n)], [np.tile(sample(n), k), n * k]) for n, k in ((7, 3), (25, 1))]
    check_saved(program(f"%x: {V}", f"{V}, index", body), *calls)


def test_a_size_from_data_serves_inside_and_after_a_branch(check_saved):
    body = f"""
      %a = scf.if %flag -> ({V}) {{
        %t = tensor.splat %v[%n] : {V}
        scf.yield %t : {V}
      }} else {{
        %k = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
        %t = tensor.cast %k : tensor<2xf32> to {V}
        scf.yield %t : {V}
      }}
      %b = tensor.splat %v[%n] : {V}
      return %a, %b : {V}, {V}"""
    text = program("%flag: i1, %v: f32, %n: index", f"{V}, {V}", body)
    check_saved(
        text,
        ([False, f32(5), 3], [f32([1, 2]), f32([5] * 3)]),
        ([True, f32(5), 1], [f32([5]), f32([5])]),
    )


def test_control_flow_inside_a_body():
    body = f"""
      %n = tensor.dim %x, %c0 : {V}
      %zero = arith.constant 0.0 : f32
      %r = tensor.generate %n {{
      ^bb0(%i: index):
        %sum = scf.for %k = %c0 to %c3 step %c1 iter_args(%s = %zero) -> (f32) {{
          %j = arith.addi %i, %k : index
          %inside = arith.cmpi slt, %j, %n : index
          %v = scf.if %inside -> (f32) {{
            %e = tensor.extract %x[%j] : {V}
            scf.yield %e : f32
          }} else {{
            scf.yield %zero : f32
          }}
          %t = arith.addf %s, %v : f32
          scf.yield %t : f32
        }}
        tensor.yield %sum : f32
      }} : {V}
      return %r : {V}"""
    calls = [([sample(n)], [f32(np.convolve(sample(n), [1, 1, 1])[2:])]) for n in (1, 19)]
    check(program(f"%x: {V}", V, body), *calls)


ASSERTIONS = {
    "size": f"""%n = tensor.dim %x, %c0 : {V}
      %ok = arith.cmpi eq, %n, %c2 : index
      cf.assert %ok, "bad input" """,
    "data": f"""%v = tensor.extract %x[%c0] : {V}
      %ok = arith.cmpf ord, %v, %v : f32
      cf.assert %ok, "bad input" """,
    "branch": f"""%v = tensor.extract %x[%c0] : {V}
      %bad = arith.cmpf uno, %v, %v : f32
      scf.if %bad {{
        %false = arith.constant false
        cf.assert %false, "bad input"
      }}""",
    "loop": f"""%n = tensor.dim %x, %c0 : {V}
      scf.for %i = %c0 to %n step %c1 {{
        %v = tensor.extract %x[%i] : {V}
        %ok = arith.cmpf ord, %v, %v : f32
        cf.assert %ok, "bad input"
      }}""",
    "body": f"""%n = tensor.dim %x, %c0 : {V}
      %g = tensor.generate %n {{
      ^bb0(%i: index):
        %v = tensor.extract %x[%i] : {V}
        %ok = arith.cmpf ord, %v, %v : f32
        cf.assert %ok, "bad input"
        tensor.yield %v : f32
      }} : {V}""",
}


@pytest.mark.parametrize("name", ASSERTIONS)
def test_assertions(name):
    text = program(f"%x: {V}", V, f"{ASSERTIONS[name]}\nreturn %x : {V}")
    check(text, ([sample(2)], [sample(2)]))
    assert "bad input" in refusal(text, f32([np.nan, 1, 2]))


def test_a_loop_does_not_change_its_inputs():
    body = f"""
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> ({V}) {{
        %v = tensor.extract %x[%i] : {V}
        %next = arith.addi %i, %c1 : index
        %b = tensor.insert %v into %a[%next] : {V}
        scf.yield %b : {V}
      }}
      return %r, %x : {V}, {V}"""
    x, text = sample(5), program(f"%x: {V}, %n: index", f"{V}, {V}", body)
    check(text, ([x, 4], [x[[0, 0, 1, 2, 3]], x]), ([x, 0], [x, x]))
    assert "out of range" in refusal(text, x, np.int64(5))


def test_a_narrow_counter_from_below_zero():
    body = """
      %one = arith.constant 1 : i32
      %r = scf.for %i = %from to %to step %step iter_args(%a = %one) -> (i32) : i32 {
        %b = arith.subi %i, %a : i32
        scf.yield %b : i32
      }
      return %r : i32"""
    text = program("%from: i32, %to: i32, %step: i32", "i32", body)
    check(text, ([i32(-5), i32(2), i32(3)], [i32(-3)]), ([i32(2), i32(1), i32(3)], [i32(1)]))
    assert "step" in refusal(text, i32(0), i32(2), i32(0))


def test_a_branch_guards_a_slice_that_would_be_out_of_range():
    body = f"""
      %r = scf.if %flag -> (tensor<3xf32>) {{
        %part = tensor.extract_slice %x[0] [3] [1] : {V} to tensor<3xf32>
        scf.yield %part : tensor<3xf32>
      }} else {{
        %ones = arith.constant dense<1.0> : tensor<3xf32>
        scf.yield %ones : tensor<3xf32>
      }}
      return %r : tensor<3xf32>"""
    text = program(f"%x: {V}, %flag: i1", "tensor<3xf32>", body)
    check(text, ([sample(1), False], [f32([1, 1, 1])]), ([sample(4), True], [sample(4)[:3]]))
