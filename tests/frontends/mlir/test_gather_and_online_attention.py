"""iree_linalg_ext's gather, arg_compare and online_attention."""

import numpy as np
import pytest

from support.mlir import check_body, f32, function, i32, refusal, sample

GATHER = """%r = iree_linalg_ext.gather dimension_map = {}
  ins(%x, %at : $x, $at) outs(%o : $o) -> $r"""


def test_gather():
    x, rows, pairs = sample(4, 3, 5), i32([[3, 0], [1, 1]]), i32([[2, 3], [0, 1], [1, 0]])
    for order, at, expected in (([0], rows, x[rows]), ([1, 0], pairs, x[pairs[:, 1], pairs[:, 0]])):
        check_body(GATHER.format(order), {"x": x, "at": at, "o": 0 * expected}, {"r": expected})


def test_a_gather_out_of_range_is_an_error():
    inputs = {"x": sample(4), "at": i32([4]), "o": sample(1)}
    text = function(GATHER.format([0]), inputs, {"r": sample(1)})
    assert "out of range" in refusal(text, *inputs.values())


@pytest.mark.parametrize(
    ("test", "places"), [("ogt", [11, -1, 10]), ("oge", [13, -1, 14]), ("olt", [14, 10, 12])]
)
def test_arg_compare(test, places):
    x = f32([[np.nan, 5, 2, 5, -3], [-9, -8, -7, -6, -5], [4, 3, -1, -1, 4]])
    body = f"""%ten = arith.constant 10 : index
      %v, %i = iree_linalg_ext.arg_compare dimension(1) ins(%x : $x) outs(%a, %b : $a, $b)
        index_base(%ten : index) {{
      ^bb0(%new: f32, %old: f32):
        %wins = arith.cmpf {test}, %new, %old : f32
        iree_linalg_ext.yield %wins : i1
      }} -> $v, $i"""
    values = f32([0 if n < 0 else row[n - 10] for row, n in zip(x, places, strict=True)])
    inputs = {"x": x, "a": f32([0] * 3), "b": i32([-1] * 3)}
    check_body(body, inputs, {"v": values, "i": i32(places)})


def test_online_attention():
    q, k, v, mask = sample(2, 3, 8), sample(2, 5, 8), sample(2, 5, 4), sample(2, 3, 5)
    old, top, total = sample(2, 3, 4), 2 + sample(2, 3), np.abs(sample(2, 3, seed=1))
    scores = (0.5 * q @ k.mT + mask) / np.log(2)
    new_top = np.maximum(top, scores.max(-1))
    weights, decay = 2 ** (scores - new_top[..., None]), 2 ** (top - new_top)
    results = old * decay[..., None] + weights @ v, new_top, total * decay + weights.sum(-1)
    loops = ("b,m,d", "b,k,d", "b,k,n", "", "b,m,k", "b,m,n", "b,m", "b,m")
    maps = ", ".join(f"affine_map<(b,m,d,k,n) -> ({each})>" for each in loops)
    body = f"""%scale = arith.constant 0.5 : f32
      %x, %y, %z = iree_linalg_ext.online_attention <{{indexing_maps = [{maps}]}}>
        ins(%q, %k, %v, %scale, %mask : $q, $k, $v, f32, $mask)
        outs(%old, %top, %total : $old, $top, $total) {{
      ^bb0(%score: f32):
        iree_linalg_ext.yield %score : f32
      }} -> $x, $y, $z"""
    inputs = {"q": q, "k": k, "v": v, "mask": mask, "old": old, "top": top, "total": total}
    check_body(body, inputs, dict(zip("xyz", map(f32, results), strict=True)))
