"""Uninitialised elements on their way through the branches and loops that the host runs."""

import warnings

import pytest

from tilefit.compiler.source import read_model
from tilefit.frontends.options import ImportOptions

FUNCTION = """func.func @main(%x: T, %n: index, %c: i1) -> T {
%c0 = arith.constant 0 : index %c1 = arith.constant 1 : index %e = tensor.empty() : T
BODY
return %r : T
}"""


def loop(body, start="%e"):
    head = f"%r = scf.for %i = %c0 to %n step %c1 iter_args(%t = {start}) -> (T) {{"
    return f"{head}\n{body}\nscf.yield %u : T }}"


def branch(then, otherwise):
    return f"scf.if %c -> (T) {{\n{then} : T }} else {{ scf.yield {otherwise} : T }}"


def while_loop(body):
    return f"""%r, %m = scf.while (%t = %e, %i = %c0) : (T, index) -> (T, index) {{
        %go = arith.cmpi slt, %i, %n : index scf.condition(%go) %t, %i : T, index
        }} do {{ ^bb0(%s: T, %j: index): %k = arith.addi %j, %c1 : index
        {body} scf.yield %u, %k : T, index }}"""


COPY = "linalg.copy ins(%x : T) outs(%e : T) -> T"
INSERT = "%v = tensor.extract %x[%c0] : T %u = tensor.insert %v into %t[%i] : T"
SLICE = """%p = tensor.extract_slice %x[0] [1] [1] : T to tensor<1xf32>
%u = tensor.insert_slice %p into %t[%i] [1] [1] : tensor<1xf32> into T"""
ROTATION = """%s, %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %e, %b = %x) -> (T, T) {
scf.yield %x, %a : T, T }"""
# Each with the line of the read, if there is one.
CASES = {
    "read in a branch": ("%r = " + branch("%a = arith.addf %x, %e : T scf.yield %a", "%x"), 4),
    "read after one": (f"%b = {branch('scf.yield %x', '%e')}\n%r = arith.negf %b : T", 5),
    "overwritten in one": ("%r = " + branch(f"%a = {COPY} scf.yield %a", "%x"), None),
    "accumulated into": (loop("%u = arith.addf %t, %x : T"), 4),
    "read in each round": (loop("%u = arith.addf %t, %e : T", "%x"), 4),
    "made in each round": (loop("%f = tensor.empty() : T\n%u = arith.addf %t, %f : T", "%x"), 5),
    "replaced in each round": (loop("%u = arith.negf %x : T"), None),
    "filled by elements": (loop(INSERT), None),
    "filled by slices": (loop(SLICE), None),
    "gone after two rounds": (ROTATION, None),
    "accumulated in a while": (while_loop("%u = arith.addf %s, %x : T"), 6),
    "replaced in a while": (while_loop("%u = arith.negf %x : T"), None),
}  # fmt: skip


@pytest.mark.parametrize("size", [4, 200])
@pytest.mark.parametrize("name", CASES)
def test_control_flow(name, size):
    body, line = CASES[name]
    text = FUNCTION.replace("BODY", body).replace("T", f"tensor<{size}xf32>")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        read_model(text, ImportOptions())
    assert [int(str(x.message).split(":")[1]) for x in caught] == [line] * (line is not None)
