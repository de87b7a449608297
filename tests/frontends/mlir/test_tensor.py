"""The tensor dialect, and the warning about uninitialised tensors."""

import warnings

import numpy as np
import pytest

from support.mlir import check, check_body, f32, function, i32, refusal, sample

X = sample(4, 6)


def updated(array, where, part):
    result = array.copy()
    result[where] = part
    return result


def test_static_ops():
    body = """
      %c1 = arith.constant 1 : index
      %a = tensor.extract_slice %x[1, 0] [2, 3] [2, 2] : $x to $a
      %b = tensor.extract_slice %x[%at, 1] [1, 4] [1, 1] : $x to $b
      %c = tensor.insert_slice %a into %x[0, %c1] [2, 3] [3, 2] : $a into $x
      %d = tensor.insert_slice %b into %x[0, %at] [4, 1] [1, 1] : $b into $x
      %e = tensor.extract %x[%at, %c1] : $x
      %f = tensor.insert %e into %x[%c1, %at] : $x
      %g = tensor.expand_shape %x [[0], [1, 2]] output_shape [4, 2, 3] : $x into $g
      %h = tensor.collapse_shape %g [[0, 1], [2]] : $g into $h
      %i = tensor.concat dim(1) %x, %f, %x : ($x, $x, $x) -> $i
      %minus = arith.negf %e : f32
      %j = tensor.from_elements %e, %minus, %minus : $j
      %k = tensor.splat %e : $k
      %l = tensor.collapse_shape %k [] : $k into $l
      %m = tensor.expand_shape %l [] output_shape [1, 1] : $l into $k
      %n = tensor.pad %x nofold low[1, 0] high[0, 2] {
      ^bb0(%p: index, %q: index):
        tensor.yield %e : f32
      } : $x to $n
      %shape = arith.constant dense<[3, 8]> : tensor<2xi32>
      %o = tensor.reshape %x(%shape) : ($x, tensor<2xi32>) -> $o"""
    e = X[2, 1]
    f = updated(X, (1, 2), e)
    results = {
        "a": X[1::2, ::2], "b": X[2, 1:5], "c": updated(X, np.s_[::3, 1::2], X[1::2, ::2]),
        "d": updated(X, np.s_[:, 2], X[2, 1:5]), "e": e, "f": f, "g": X.reshape(4, 2, 3),
        "h": X.reshape(8, 3), "i": np.hstack([X, f, X]), "j": f32([e, -e, -e]), "k": f32([[e]]),
        "l": f32(e), "m": f32([[e]]), "n": np.pad(X, ((1, 0), (0, 2)), constant_values=e),
        "o": X.reshape(3, 8),
    }  # fmt: skip
    text = function(body, {"x": X, "at": np.int64(2)}, results).replace("%at: i64", "%at: index")
    check(text, ([X, 2], results.values()))
    assert "out of range" in refusal(text, X, np.int64(4))


@pytest.mark.parametrize("output_shape", ["", "output_shape [%half, 2]"])
def test_dynamic_ops(output_shape):
    types = "tensor<?x2xf32>, tensor<?xf32>, tensor<?xf32>, tensor<?xi64>, tensor<?xf32>"
    text = f"""func.func @main(%x: tensor<?xf32>, %k: index) -> ({types}) {{
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %one = arith.constant 1.0 : f32
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %half = arith.divui %n, %c2 : index
      %a = tensor.expand_shape %x [[0, 1]] {output_shape} : tensor<?xf32> into tensor<?x2xf32>
      %b = tensor.extract_slice %x[%half] [%k] [1] : tensor<?xf32> to tensor<?xf32>
      %c = tensor.pad %x low[%k] high[%half] {{
      ^bb0(%i: index):
        tensor.yield %one : f32
      }} : tensor<?xf32> to tensor<?xf32>
      %d = tensor.generate %k {{
      ^bb0(%i: index):
        %square = arith.muli %i, %i : index
        %v = arith.index_cast %square : index to i64
        tensor.yield %v : i64
      }} : tensor<?xi64>
      %e = tensor.insert_slice %b into %x[0] [%k] [2] : tensor<?xf32> into tensor<?xf32>
      return %a, %b, %c, %d, %e : {types}
    }}"""
    calls = []
    for n, k in ((10, 3), (2, 0), (0, 0), (40, 20)):
        x = sample(n)
        part, padded = x[n // 2 :][:k], np.pad(x, (k, n // 2), constant_values=1)
        spread = updated(x, np.s_[: 2 * k : 2], part)
        calls.append(([x, k], [x.reshape(-1, 2), part, padded, np.arange(k) ** 2, spread]))
    check(text, *calls)
    assert "outside" in refusal(text, sample(4), np.int64(3))
    assert "out of range" in refusal(text, sample(4), np.int64(-1))


def test_a_gather_checks_its_indices():
    body = """%r = tensor.generate {
      ^bb0(%i: index):
        %n = tensor.extract %at[%i] : $at
        %j = arith.index_cast %n : i32 to index
        %v = tensor.extract %x[%j] : $x
        tensor.yield %v : f32
      } : $r"""
    inputs, results = {"x": X[0], "at": i32([5, 0, 2])}, {"r": X[0, [5, 0, 2]]}
    check_body(body, inputs, results)
    assert "out of range" in refusal(function(body, inputs, results), X[0], i32([0, -1, 2]))


V = sample(4)
HALF = "%h = tensor.insert_slice %x into %e[0] [4] [1] : $x into $r\n"
TWICE = "%d = tensor.concat dim(0) %x, %x : ($x, $x) -> $r\n"
ZERO = "%z = arith.constant dense<0.0> : $r\n"
LOOP = """%c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %r = scf.for %i = %c0 to %c8 step %c1 iter_args(%t = %e) -> ($r) {
    %v = tensor.extract %x[%c0] : $x
    %u = tensor.insert %v into %t[%i] : $r
    scf.yield %u : $r
  }"""
UNINITIALISED = {
    "read": (TWICE + "%r = arith.addf %d, %e : $r", [*V, *V], 4),
    "read twice": (TWICE + "%s = arith.addf %d, %e : $r\n%r = arith.addf %s, %e : $r", [*V, *V], 4),
    "half covered": (HALF + "%r = arith.negf %h : $r", [*-V, 0, 0, 0, 0], 3),
    "joined": (
        "%p = tensor.extract_slice %e[0] [4] [1] : $r to $x\n"
        "%r = tensor.concat dim(0) %p, %x : ($x, $x) -> $r", [0, 0, 0, 0, *V], 3),
    "times zero": (
        TWICE + ZERO + "%m = arith.mulf %e, %z : $r\n%r = arith.addf %d, %m : $r", [*V, *V], None),
    "overwritten": (TWICE + "%r = linalg.copy ins(%d : $r) outs(%e : $r) -> $r", [*V, *V], None),
    "covered": (
        HALF + "%r = tensor.insert_slice %x into %h[4] [4] [1] : $x into $r", [*V, *V], None),
    "joined and cut off": (
        HALF + "%j = tensor.concat dim(0) %x, %h : ($x, $r) -> tensor<12xf32>\n"
        "%r = tensor.extract_slice %j[0] [8] [1] : tensor<12xf32> to $r", [*V, *V], None),
    "filled by a loop": (LOOP, [V[0]] * 8, None),
}  # fmt: skip


@pytest.mark.parametrize("name", UNINITIALISED)
def test_uninitialised_tensors(name):
    body, expected, reader = UNINITIALISED[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        check_body(f"%e = tensor.empty() : $r\n{body}", {"x": V}, {"r": f32(expected)})
    assert len(caught) == (reader is not None)
    for warning in caught:
        assert str(warning.message).startswith(f"<text>:{reader}:")
        assert "tensor.empty at line 2" in str(warning.message)
