"""Indices in an op's body: which need a check at each element, and that none escapes one."""

import numpy as np
import pytest

from support.mlir import check, f32, refusal
from support.models import optimized
from tilefit.ir.scalar import Checked
from tilefit.ir.term import find

X = f32([1, 2, 3])


def model(body, *, reduces=False):
    """A body over as many points as `%y` has. It sees `%i`, and `%j`, which is one less."""
    out, place = ("tensor<f32>", "") if reduces else ("tensor<?xf32>", "d0")
    return f"""func.func @main(%x: tensor<?xf32>, %y: tensor<?xf32>, %o: {out}) -> {out} {{
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %r = linalg.generic {{
        indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> ({place})>],
        iterator_types = ["{"reduction" if reduces else "parallel"}"]}}
        ins(%y : tensor<?xf32>) outs(%o : {out}) {{
      ^bb0(%in: f32, %out: f32):
        %i = linalg.index 0 : index
        %j = affine.apply affine_map<(d0) -> (d0 - 1)>(%i)
        {body}
        linalg.yield %v : f32
      }} -> {out}
      return %r : {out}
    }}"""


def branch(then, other="%in"):
    return f"""%inside = arith.cmpi ult, %j, %n : index
        %v = scf.if %inside -> (f32) {{
          {then}
          scf.yield %t : f32
        }} else {{
          scf.yield {other} : f32
        }}"""


def has_checks(text):
    return any(find(Checked, node.body) for node in optimized(text).nodes)


def test_a_test_of_the_range_is_padding():
    text, y = model(branch("%t = tensor.extract %x[%j] : tensor<?xf32>")), f32([9] * 6)
    check(text, ([X, y, y], [f32([9, 1, 2, 3, 9, 9])]), ([X[:0], y, y], [y]))
    assert not has_checks(text)


def test_it_does_not_cover_another_index():
    text, y = model(branch("%t = tensor.extract %x[%i] : tensor<?xf32>")), f32([9] * 4)
    check(text, ([X, y[:3], y[:3]], [f32([9, 2, 3])]))
    assert "out of range" in refusal(text, X, y, y)


def test_an_accumulator_and_an_assertion_in_the_branch():
    then = """%e = tensor.extract %x[%j] : tensor<?xf32>
        %positive = arith.cmpf ogt, %e, %in : f32
        cf.assert %positive, "too small"
        %t = arith.addf %e, {} : f32"""
    y, zero = f32([0] * 6), f32(0)
    check(model(branch(then.format("%out"), "%out"), reduces=True), ([X, y, zero], [f32(6)]))
    text = model(branch(then.format("%e")))
    check(text, ([X, y, y], [f32([0, 2, 4, 6, 0, 0])]))
    assert "too small" in refusal(text, X - 1, y, y)


def test_an_index_cannot_come_from_an_accumulator():
    body = """%whole = arith.fptosi %out : f32 to i64
        %at = arith.index_cast %whole : i64 to index
        %k = arith.addi %at, %i : index
        %v = tensor.extract %x[%k] : tensor<?xf32>"""
    assert "depends on an accumulator" in refusal(model(body, reduces=True))


@pytest.mark.parametrize(("index", "places"), [("s0 - 1 - d0", [2, 1, 0]), ("d0 * 2", [0, 2])])
def test_a_steady_index_is_checked_once(index, places):
    text = model(f"""%k = affine.apply affine_map<(d0)[s0] -> ({index})>(%i)[%n]
        %v = tensor.extract %x[%k] : tensor<?xf32>""")
    y, longer = (np.zeros(len(places) + more, np.float32) for more in (0, 1))
    check(text, ([X, y, y], [X[places]]), ([X[:0], y[:0], y[:0]], [y[:0]]))
    assert "out of range" in refusal(text, X, longer, longer)
    assert not has_checks(text)


def test_an_empty_slice_reaches_nothing():
    text = """func.func @main(%x: tensor<?x?xf32>) -> tensor<?x4xf32> {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?x?xf32>
      %r = tensor.extract_slice %x[0, 0] [%n, 4] [1, 1] : tensor<?x?xf32> to tensor<?x4xf32>
      return %r : tensor<?x4xf32>
    }"""
    check(text, ([np.zeros((0, 0), np.float32)], [np.zeros((0, 4), np.float32)]))
    assert "outside" in refusal(text, np.zeros((1, 3), np.float32))
