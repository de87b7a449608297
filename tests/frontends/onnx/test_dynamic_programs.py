"""Ranks, sequences and branches that depend on a call's extents or data."""

import numpy as np
import onnx
import pytest

import tilefit
from support.gpu import lavapipe
from support.models import as_list, assert_close, onnx_runtime

CONSTANTS = """
    int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] last = {-1}, int64 zero = {0}, int64 one = {1},
    int64 two = {2}, bool yes = {1}, float nil = {0}, int64[2] far = {3, 7}
"""


def parse(inputs, outputs, body):
    """Results and the inputs of a loop's body have no declared types."""
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) <{CONSTANTS}> {{{body}}}")


def if_(condition, then, otherwise):
    sides = f"then_branch = t () => (p) {{{then}}}, else_branch = e () => (q) {{{otherwise}}}"
    return f"If ({condition}) <{sides}>"


def loop(count, initial, body, kind="float[]", rows="", goes_on="Identity (c)"):
    signature = f"(int64 i, bool c, {kind} old) => (more, new {rows})"
    return f"Loop ({count}, yes, {initial}) <body = b {signature} {{more = {goes_on} {body}}}>"


def sequence_loop(initial, body, **options):
    return loop("n", initial, body, "seq(float[])", **options)


def arrays(call):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x, np.float32) if type(x) is tuple else np.array(x) for x in call]


EMPTY = "empty = SequenceEmpty ()"
IS_ONE = "s = Shape <start = -1> (x) is_one = Equal (s, a1)"
SQUEEZE = f"{IS_ONE} z = " + if_("is_one", "p = Squeeze (x, last)", "q = Identity (x)")
PREFIX = "j = Unsqueeze (i, a0) item = Slice (x, a0, j, a1)"  # x[:, :i]
COLUMN = "item = Gather <axis = 1> (x, i)"
APPEND = "new = SequenceInsert (old, item)"
BOTH = [[(2, 3), True], [(2, 3), False]]
COUNTS = [[(2, 5), n] for n in (1, 2, 5)]

# Inputs, outputs, nodes and calls. A tuple stands for random floats of that shape.
PROGRAMS = {
    "conditional squeeze": (
        "float[B,T,L] x", "y, r",
        f"{SQUEEZE} y = Softmax (z) shape = Shape (z) r = Size (shape)",
        [[(2, 5, 1)], [(2, 5, 3)], [(1, 1, 1)]],
    ),
    "squeeze of any axes": (
        "float[A,3,B,C] x", "y",
        "z = Squeeze (x) t = Transpose (z) y = Relu (t)",
        [[(a, 3, b, c)] for a in (1, 2) for b in (1, 4) for c in (1, 5)],
    ),
    "two uncertain operands": (
        "float[A,B] x, float[C] w", "y",
        "u = Squeeze (x) v = Squeeze (w) k = Constant <value_float = 2.0> ()"
        " s = Add (u, v) y = Mul (s, k)",
        [[(1, 1), (1,)], [(3, 1), (3,)], [(2, 3), (1,)], [(1, 1), (4,)]],
    ),
    "ranks on a flag": (
        "float[2,3] x, bool f", "y, z",
        "z = " + if_("f", "p = ReduceMean (x, a1)", "q = ReduceMean <keepdims = 0> (x)")
        + " y = Sub (x, z)",
        BOTH,
    ),
    "a shape on a flag": (
        "float[2,3] x, bool f", "y",
        "s = " + if_("f", "p = Identity (last)", "q = Concat <axis = 0> (a1, last)")
        + " y = Reshape (x, s)",
        BOTH,
    ),
    "a shape of dynamic length": (
        "float[2,3] x, int64[N] s", "y",
        "y = Reshape (x, s)",
        [[(2, 3), [6]], [(2, 3), [3, 1, -1]]],
    ),
    "an optional on a flag": (
        "float[2,3] x, bool f", "y",
        "o = " + if_("f", "p = Optional (x)", "q = Optional <type = float[2,3]> ()")
        + " has = OptionalHasElement (o) y = "
        + if_("has", "p = OptionalGetElement (o)", "q = Neg (x)"),
        BOTH,
    ),
    "a sum that starts as a scalar": (
        "float[T,3] x, int64 n", "y",
        "y = " + loop("n", "nil", "row = Gather (x, i) new = Add (old, row)"),
        [[(4, 3), n] for n in (0, 1, 4)],
    ),
    "an axis more in each round": (
        "float[3] x, int64 n", "y",
        "y = " + loop("n", "x", "new = Unsqueeze (old, a0)"),
        [[(3,), n] for n in (0, 1, 5)],
    ),
    "rows of an uncertain rank": (
        "float[B,L] x, int64 n", "y",
        "k, y = " + loop("n", "nil", f"new = Neg (old) {SQUEEZE}", rows=", z"),
        [[(2, 1), 3], [(2, 4), 2]],
    ),
    "a map that squeezes": (
        "float[2,T] x, int64 n", "y",
        "s = SplitToSequence <axis = 1> (x, n) t = SequenceMap (s) <body = m (float[] a)"
        " => (float[] b) {b = Squeeze (a)}> y = SequenceAt (t, one)",
        [[(2, 4), 3], [(2, 4), 2]],
    ),
    "a condition of uncertain rank": (
        "float[2,3] x, bool[N] flags", "y",
        "f = Squeeze (flags) y = " + if_("f", "p = Reshape (x, last)", "q = Neg (x)"),
        [[(2, 3), [True]], [(2, 3), [False]]],
    ),
    "a list that grows on a flag": (
        "float[2,3] x, bool f", "y",
        "s = SequenceConstruct (x) t = "
        + if_("f", "m = Neg (x) p = SequenceInsert (s, m)", "q = Identity (s)")
        + " y = ConcatFromSequence <axis = 1> (t)",
        BOTH,
    ),
    "appending until data says stop": (
        "float[2,5] x, int64 n", "y, count",
        f"{EMPTY} s = "
        + sequence_loop("empty", f"{COLUMN} {APPEND}", goes_on="Less (i, two)")
        + " y = ConcatFromSequence <axis = -1, new_axis = 1> (s) count = SequenceLength (s)",
        COUNTS,
    ),
    "items of different shapes": (
        "float[B,T] x, int64 n", "y, z",
        f"{EMPTY} s = " + sequence_loop("empty", f"{PREFIX} {APPEND}")
        + " y = ConcatFromSequence <axis = 1> (s) k = Sub (n, one) z = SequenceAt (s, k)",
        [[(2, 5), 2], [(3, 5), 5], [(1, 4), 4]],
    ),
    "inserting in front and erasing": (
        "float[B,T] x, int64 n", "y",
        "first = SequenceConstruct (x, x) s = "
        + sequence_loop("first", f"{PREFIX} new = SequenceInsert (old, item, zero)")
        + " t = SequenceErase (s, n) u = SequenceErase (t) v = SequenceInsert (u, x, one)"
        " y = ConcatFromSequence <axis = 1> (v)",
        COUNTS,
    ),
    "items of different ranks": (
        "float[2,5] x, int64 n", "y",
        "s = SequenceConstruct (x, nil) r = ReduceSum <keepdims = 0> (x, a0)"
        " t = SequenceInsert (s, r, n) y = SequenceAt (t, one)",
        [[(2, 5), n] for n in (0, 1, 2, -1)],
    ),
    "setting an item": (
        "float[T,2] x, int64 n", "y",
        "first = SplitToSequence <keepdims = 0> (x) s = "
        + sequence_loop(
            "first",
            "a = SequenceAt (old, i) d = Add (a, a) t = SequenceErase (old, i)"
            " new = SequenceInsert (t, d, i)",
        )
        + " y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
        [[(3, 2), 0], [(3, 2), 2], [(70, 2), 70]],
    ),
    "chunks of a dynamic extent": (
        "float[B,T,2] x, int64 n", "y, z",
        "s = SplitToSequence <axis = 1> (x, n) k = Neg (one) z = SequenceAt (s, k)"
        " t = SequenceMap (s, x) <body = m (float[] a, float[] w) => (float[] b)"
        " {b = Softmax <axis = 1> (a)}> y = ConcatFromSequence <axis = 1> (t)",
        [[(2, 7, 2), 3], [(1, 6, 2), 2], [(3, 1, 2), 4]],
    ),
    "parts from data": (
        "float[2,T] x, int64[N] parts", "y, z",
        "s = SplitToSequence <axis = 1> (x, parts) z = SequenceAt (s, one)"
        " t = SequenceErase (s, zero) y = ConcatFromSequence <axis = 1> (t)",
        [[(2, 7), [2, 4, 0, 1]], [(2, 3), [0, 3]]],
    ),
    "empty parts": (
        "float[A,B] x, float[C,D] w", "y",
        "y = Concat <axis = 0> (x, w)",
        [[(0, 0), (2, 3)], [(2, 3), (0, 7)], [(1, 3), (2, 3)]],
    ),
    "a dynamic zero in a shape": (
        "float[3,4] x, float[N] w", "y",
        "s = Shape (w) t = Concat <axis = 0> (s, last) y = Reshape (x, t)",
        [[(3, 4), (0,)], [(3, 4), (6,)]],
    ),
}  # fmt: skip


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_agrees_with_onnx_runtime(name, target, tmp_path):
    *source, calls = PROGRAMS[name]
    model, device = parse(*source), None if target == "cpu" else lavapipe()
    tilefit.compile(model, target).save(tmp_path / "m.tfit")
    function = tilefit.load(tmp_path / "m.tfit", device, keep_on_device=device is not None)
    for inputs in map(arrays, calls):
        results = list(map(np.asarray, as_list(function(*inputs))))
        assert_close(results, onnx_runtime(model, inputs))


# A call that runs, one that does not, and the error of that.
PARTIAL = {
    "an index in a branch": (
        "float[4] x, bool f", "y = " + if_("f", "p = Gather (x, far)", "q = Neg (x)"),
        [(4,), False], [(4,), True], "Gather 'p': index 7 is out of range",
    ),
    "a computed index into a constant": (
        "float[2] x, bool f",
        "y = " + if_("f", "k = Neg (far) g = Gather (far, k) p = Cast <to = 1> (g)", "q = Neg (x)"),
        [(2,), False], [(2,), True], "Gather 'g': index -7 is out of range",
    ),
    "an index in a loop": (
        "float[4] x, int64 n", "y = " + loop("n", "x", "new = Gather (x, far)"),
        [(4,), 0], [(4,), 1], "Gather 'new': index 7 is out of range",
    ),
    "a rank that a later op cannot take": (
        "float[B,L] x", f"{SQUEEZE} y = Softmax <axis = 1> (z)",
        [(2, 3)], [(2, 1)], "Softmax 'y': axis 1 is out of range",
    ),
    "a position past the end": (
        "float[T,2] x, int64 n", "s = SplitToSequence (x) y = SequenceAt (s, n)",
        [(3, 2), -3], [(3, 2), 3], "SequenceAt 'y': the position is out of range",
    ),
    "stacking items that differ": (
        "float[T,2] x, int64 n",
        "s = SplitToSequence (x, n) y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
        [(4, 2), 2], [(5, 2), 2], "ConcatFromSequence 'y'",
    ),
    "parts that do not add up": (
        "float[2,T] x, int64[N] parts",
        "s = SplitToSequence <axis = 1> (x, parts) y = SequenceAt (s, one)",
        [(2, 3), [1, 2]], [(2, 3), [-(2**40), 2**40 + 3]], "the parts do not add up",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PARTIAL)
def test_only_the_calls_that_reach_a_fault_fail(name):
    inputs, body, good, bad, message = PARTIAL[name]
    model = parse(inputs, "y", body)
    function = tilefit.load(tilefit.compile(model))
    with pytest.raises(tilefit.Error, match=message):
        function(*arrays(bad))
    assert_close([function(*arrays(good))], onnx_runtime(model, arrays(good)))


@pytest.mark.slow
def test_a_scan_stacks_rows_of_an_uncertain_rank():
    body = "b (float[] old, float[] x) => (new, z) {z = Squeeze (x) new = Neg (old)}"
    scan = f"h, y = Scan (nil, w) <num_scan_inputs = 1, scan_output_axes = [1], body = {body}>"
    function = tilefit.load(tilefit.compile(parse("float[T,A,B] w", "y", scan)))
    for w in arrays([(4, 2, 3), (4, 1, 3)]):
        assert_close([function(w)], [np.stack([row.squeeze() for row in w], 1)])


def test_state_keeps_its_rank():
    model = parse("float[B,L] w, float[B,L] h", "y, z", f"x = Add (w, h) y = Neg (x) {SQUEEZE}")
    talk, w = tilefit.load(tilefit.compile(model, state={"h": "z"})), np.ones((1, 2), np.float32)
    assert [talk(w).tolist(), talk(w).tolist()] == [[[-1, -1]], [[-2, -2]]]
    talk.reset()
    with pytest.raises(tilefit.Error, match=r"state 'h'.* rank"):
        talk(w.T)


def test_a_malformed_branch_is_refused_at_once():
    body = "y = " + if_("f", "p = Neg (nothing)", "q = Neg (x)")
    with pytest.raises(tilefit.Error, match="nothing defines 'nothing'"):
        tilefit.compile(parse("float[4] x, bool f", "y", body))


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
def test_a_slice_out_of_range_in_mlir_fails_only_when_taken(target):
    text = """
    func.func @main(%x: tensor<4xf32>, %flag: i1) -> tensor<2xf32> {
      %three = arith.constant 3 : index
      %y = scf.if %flag -> tensor<2xf32> {
        %a = tensor.extract_slice %x[%three] [2] [1] : tensor<4xf32> to tensor<2xf32>
        scf.yield %a : tensor<2xf32>
      } else {
        %b = tensor.extract_slice %x[1] [2] [1] : tensor<4xf32> to tensor<2xf32>
        scf.yield %b : tensor<2xf32>
      }
      return %y : tensor<2xf32>
    }"""
    function = tilefit.load(tilefit.compile(text, target), None if target == "cpu" else lavapipe())
    with pytest.raises(tilefit.Error, match=r"5:\d+: tensor.extract_slice"):
        function([1, 2, 3, 4], True)
    assert function([1, 2, 3, 4], False).tolist() == [2, 3]
