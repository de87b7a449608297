"""Branches, loops, sequences and functions in ONNX models."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tilefit
import tilefit.onnx_backend
from support.control_flow import BOOL, F32, I64, graph
from support.models import Net, as_list, assert_close, onnx_runtime
from support.onnx_cases import DEVICE, TARGET
from tilefit.cli.main import main


def compare(model, *calls, source=None):
    function = tilefit.load(tilefit.compile(source or model, TARGET), DEVICE)
    for call in calls:
        inputs = [np.asarray(x, np.float32 if np.asarray(x).dtype == float else None) for x in call]
        assert_close(as_list(function(*inputs)), onnx_runtime(model, inputs))


def branching():
    net = Net()
    x, flag = net.input("x", ("n",)), net.input("flag", (), bool)
    then = graph(net, lambda: [net.Concat(x, x, axis=0), x])
    otherwise = graph(net, lambda: [net.Compress(x, net.Greater(x, 0.0)), net.Neg(x)])
    sized, same = net.If(flag, then_branch=then, else_branch=otherwise, outputs=2)
    return net.model(net.Relu(sized), net.Add(same, x))


def test_branches_of_different_sizes():
    compare(branching(), ([1.0, -2, 3], True), ([1.0, -2, 3], False), (np.zeros(0), False))


def test_a_rank_that_follows_from_an_extent():
    net = Net()
    x = net.input("x", ("n", 2))
    sides = graph(net, lambda: [net.Squeeze(x, [0])]), graph(net, lambda: [x])
    is_one = net.Equal(net.Shape(x, end=1), [1])
    model = net.model(net.If(is_one, then_branch=sides[0], else_branch=sides[1]))
    compare(model, net.feed(n=3), net.feed(n=0), net.feed(n=1))
    assert tilefit.load(tilefit.compile(model, shapes={"x": (1, 2)}))([[1, 2]]).tolist() == [1, 2]


def test_regions_in_mlir(tmp_path):
    model, paths = branching(), [str(tmp_path / name) for name in ("m.onnx", "m.mlir")]
    for output in model.graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(F32, [None]))
    onnx.save(model, paths[0])
    assert main(["iree", "import-onnx", paths[0], "-o", paths[1]]) == 0
    compare(model, ([1.0, -2, 3], True), ([1.0, -2, 3], False), source=paths[1])


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_loop_grows_a_tensor_and_stacks_rows(stops_early):
    net = Net()
    x, count = net.input("x", ("n",)), net.input("count", (), np.int64)
    limit, starts = net.input("limit", (), np.int64), net.input("starts", (), bool)

    def body(number, goes_on, grown):
        row = net.Mul(x, net.Cast(number, to=F32))
        goes_on = net.Less(net.Size(grown), limit) if stops_early else goes_on
        return [goes_on, net.Concat(grown, row, axis=0), row, net.ReduceSum(grown, keepdims=0)]

    body = graph(net, body, number=I64, goes_on=BOOL, grown=F32)
    model = net.model(*net.Loop(count, starts, x, body=body, outputs=3))
    sizes = [(1, 9), (64, 999), (65, 999), (200, 300), (128, 0)]
    compare(model, *(([1.0, 2], count, limit, True) for count, limit in sizes))
    function = tilefit.load(tilefit.compile(model, TARGET), DEVICE)
    for count, starts in [(0, True), (-3, True), (5, False)]:
        grown, rows, sums = function([1, 2], count, 9, starts)
        assert (grown.tolist(), rows.shape, sums.shape) == ([1, 2], (0, 2), (0,))


def test_nested_loops_whose_rows_depend_on_data():
    net = Net()
    x, count = net.input("x", ("n",)), net.input("count", (), np.int64)

    def inner(step, again):
        return [again, net.Compress(x, net.Greater(x, net.Cast(step, to=F32)))]

    def outer(number, goes_on, total):
        rows = net.Loop(count, "", body=graph(net, inner, step=I64, again=BOOL))
        return [goes_on, net.Add(total, net.ReduceSum(rows, keepdims=0))]

    body = graph(net, outer, number=I64, goes_on=BOOL, total=F32)
    model = net.model(net.Loop(count, "", 0.5, body=body))
    compare(model, ([5.0, -1, 7], 3), ([0.5], 1))
    with pytest.raises(tilefit.Error, match=r"rounds.* shapes.* 2 and 1"):
        tilefit.load(tilefit.compile(model))([0.5, 7], 2)


def test_scan_along_other_axes_and_backwards():
    net = Net()
    state, x, y = net.input("s", (3,)), net.input("x", (3, "n")), net.input("y", ("n", 3))
    body = graph(net, lambda h, a, b: [net.Tanh(net.Add(h, a)), net.Mul(h, b)], h=F32, a=F32, b=F32)
    inputs = {"scan_input_axes": [-1, 0], "scan_input_directions": [1, 0], "num_scan_inputs": 2}
    outputs = {"scan_output_axes": [1], "scan_output_directions": [1], "outputs": 2}
    model = net.model(*net.Scan(state, x, y, body=body, **inputs, **outputs))
    compare(model, net.feed(n=1), net.feed(n=130))


def test_scan_in_batches_with_lengths():
    net = Net(opset=8)
    lengths, state, x = (
        net.input("n", (2,), np.int64),
        net.input("s", (2, 3)),
        net.input("x", (2, 4, 3)),
    )
    row = helper.make_tensor_type_proto(F32, [3])
    body = graph(net, lambda h, a: [net.Add(h, a), net.Mul(h, a)], h=row, a=row)
    results = net.Scan(lengths, state, x, body=body, num_scan_inputs=1, directions=[1], outputs=2)
    compare(net.model(*results), ([4, 2], *net.feed()[1:]))


def test_sequences():
    net = Net()
    x, place = net.input("x", (5, "n")), net.input("place", (), np.int64)
    parts = net.SplitToSequence(x, np.int64(2))
    parts = net.SequenceErase(net.SequenceInsert(parts, net.Neg(x), np.int64(-1)), np.int64(0))
    body = graph(net, lambda a, b: [net.Mul(a, b)], a=F32, b=F32)
    body.output[0].type.CopyFrom(body.input[0].type)
    parts = net.SequenceMap(parts, 2.0, body=body)
    held = net.OptionalGetElement(net.Optional(parts))
    results = (
        net.SequenceAt(held, place),
        net.ConcatFromSequence(parts, axis=0),
        net.SequenceLength(held),
    )
    compare(net.model(*results), *((net.feed(n=3)[0], place) for place in (0, 1, 2, -2)))


def appending_loop(net, count):
    def body(number, goes_on, items):
        return [goes_on, net.SequenceInsert(items, net.Gather("x", number))]

    items = helper.make_sequence_type_proto(helper.make_tensor_type_proto(F32, None))
    body = graph(net, body, number=I64, goes_on=BOOL, items=items)
    items = net.Loop(count, np.True_, net.SequenceEmpty(), body=body)
    return net.model(net.ConcatFromSequence(items, axis=-1, new_axis=1))


def test_a_loop_appends_to_a_sequence_a_fixed_number_of_times():
    net = Net()
    net.input("x", (4, "n"))
    compare(appending_loop(net, np.int64(3)), net.feed(n=2))


def with_functions(inner_op="LeakyRelu"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        main (float[n] x, bool flag) => (float[n] y, float[n] z) {{
            y = own.Outer <slope = 0.25> (x, flag)
            z = own.Inner (y)
        }}
        <domain: "own", opset_import: ["" : 18, "own" : 1]>
        Outer <slope> (a, c) => (y) {{
            y = If (c) <
                then_branch = g () => (float[n] x) {{ x = own.Inner <rate: float = @slope> (a) }},
                else_branch = h () => (float[n] z) {{ z = Neg (a) }}
            >
        }}
        <domain: "own", opset_import: ["" : 18, "own" : 1]>
        Inner <rate: float = 0.5> (a) => (y) {{ y = {inner_op} <alpha: float = @rate> (a) }}
    """)


def test_functions_of_the_model():
    function = tilefit.load(tilefit.compile(with_functions(), TARGET), DEVICE)
    assert [y.tolist() for y in function([-8, 4], True)] == [[-2, 4], [-1, 4]]
    assert [y.tolist() for y in function([-8, 4], False)] == [[8, -4], [8, -2]]


@pytest.mark.parametrize(
    ("op", "message"), [("own.Inner", "functions call themselves"), ("Frob", "Frob: used once")]
)
def test_a_bad_function_is_refused(op, message):
    with pytest.raises(tilefit.Error, match=message):
        tilefit.compile(with_functions(op))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n, x: n.SequenceConstruct(x), "is a sequence; only tensors can be"),
        (lambda n, x: n.Relu(n.SequenceConstruct(x)), "input 0 cannot be a sequence of f32"),
        (lambda n, x: n.StringSplit(x), "out of scope: strings"),
        (lambda n, x: n.Binarizer(x, domain="ai.onnx.ml"), "out of scope: the ML domain"),
        (
            lambda n, x: n.Loop("", "", body=graph(n, lambda i, c: [c, x], i=I64, c=BOOL)),
            "the loop has no end",
        ),
        (
            lambda n, x: n.If(
                n.Greater(x, 0.0),
                then_branch=graph(n, lambda: [x]),
                else_branch=graph(n, lambda: [n.Shape(x)]),
            ),
            "element type may be f32 or i64",
        ),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    net = Net()
    with pytest.raises(tilefit.Error, match=message):
        tilefit.compile(net.model(build(net, net.input("x", ("n",)))))


@pytest.mark.parametrize("form", ["onnx", "mlir"])
@pytest.mark.parametrize("stops_early", [False, True])
def test_a_counter_and_a_condition_of_rank_one(stops_early, form, tmp_path):
    net = Net()
    x = net.input("x", (4, 3))

    def body(counter, condition):
        goes_on = net.Less(counter, [1]) if stops_early else condition
        return [goes_on, net.Gather(x, counter), net.Concat(condition, condition, axis=0)]

    counter, condition = (helper.make_tensor_type_proto(kind, [1]) for kind in (I64, BOOL))
    loop = graph(net, body, counter=counter, condition=condition)
    model, source = net.model(*net.Loop([3], np.array([True]), body=loop, outputs=2)), None
    if form == "mlir":
        model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(F32, [None, 1, 3]))
        model.graph.output[1].type.CopyFrom(helper.make_tensor_type_proto(BOOL, [None, 2]))
        path, source = str(tmp_path / "m.onnx"), str(tmp_path / "m.mlir")
        onnx.save(model, path)
        assert main(["iree", "import-onnx", path, "-o", source]) == 0
    compare(model, net.feed(), source=source)
