"""A tree that is printed and read again must compute the same."""

import numpy as np
import pytest

from support.models import interpret
from tilefit.frontends.mlir.parser import parse
from tilefit.frontends.mlir.printer import print_operations
from tilefit.frontends.mlir.text import Text
from tilefit.frontends.tree import ArrayElements, Operation, Region

X = np.float32([[1, -2, 3], [4, 5, -6]])
T = "tensor<2x3xf32>"
BODIES = {
    "aliases and named arguments": (
        f"""%c = arith.constant #ones loc("private.py":1:1)
        %e = tensor.empty() : {T}  // private
        %y = linalg.map ins(%x, %c : {T}, {T}) outs(%e : {T}) (%a: f32, %b: f32) {{
          %s = arith.subf %a, %b : f32
          linalg.yield %s : f32
        }}""",
        X - 1,
    ),
    "a payload": (
        f"%y = linalg.map {{ arith.mulf }} ins(%x, %x : {T}, {T}) outs(%x : {T})",
        X * X,
    ),
    "several results of a loop": (
        f"""%c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %r:2 = scf.for %i = %c0 to %c1 step %c1 iter_args(%p = %x, %q = %x) -> ({T}, {T}) {{
          %n = arith.negf %p : {T}
          scf.yield %n, %q : {T}, {T}
        }}
        %y = arith.subf %r#0, %r#1 : {T}""",
        -2 * X,
    ),
    "the generic form": (
        f"""%c = "arith.constant"() <{{value = dense<0xFF800000> : {T}}}> : () -> {T}
        %y = "arith.minimumf"(%x, %c) : ({T}, {T}) -> {T}""",
        np.full_like(X, -np.inf),
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_parsed_ops_keep_their_meaning(name):
    body, expected = BODIES[name]
    source = f"""#ones = dense<1.0> : {T}
    func.func @"an entry"(%x: {T}) -> {T} {{
      {body}
      return %y : {T}
    }}"""
    text = print_operations(parse(Text(memoryview(source.encode()), "m.mlir")))
    assert "private" not in text
    np.testing.assert_array_equal(interpret(text, [X])[0], expected)


def test_built_ops_take_the_generic_form_and_keep_every_bit():
    weights = np.random.default_rng(0).standard_normal(X.shape, np.float32) * np.float32(1e-20)
    operations = [
        Operation("arith.constant", [], ["w"], [T], {"value": ArrayElements(weights)}),
        Operation("util.optimization_barrier", ["w"], ["y"], [T]),
        Operation("func.return", ["y"]),
    ]
    main = Operation("func.func", regions=[Region([], operations)], role="entry", symbol="main")
    text = print_operations([main])
    assert f'"util.optimization_barrier"(%w) : ({T}) -> {T}' in text
    np.testing.assert_array_equal(interpret(text, [])[0], weights)
