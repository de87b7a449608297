"""Shapes, axes and sizes that come from data. Each model is compiled once, for all its calls."""

import numpy as np
import onnx
import pytest

import tilefit
from support.models import Net, as_list, assert_close, fenced, onnx_runtime
from support.onnx_cases import DEVICE, TARGET

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def few(*shape):
    """Floats with many repeats and zeros."""
    return RNG.integers(0, 3, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def single(op, calls, outputs=1, opset=21, **attributes):
    """The op alone, with an input for each operand. Extents that differ between calls are free."""
    net = Net(opset)
    names = []
    for number, values in enumerate(zip(*calls, strict=True)):
        arrays = list(map(np.asarray, values))
        extents = zip(*(array.shape for array in arrays), strict=True)
        shape = [own[0] if len(set(own)) == 1 else None for own in extents]
        names.append("" if values[0] is None else net.input(f"x{number}", shape, arrays[0].dtype))
    results = getattr(net, op)(*names, outputs=outputs, **attributes)
    model = net.model(*([results] if outputs == 1 else results))
    return model, tilefit.load(tilefit.compile(model, TARGET), DEVICE)


def compare(op, *calls, oracle=None, **options):
    model, function = single(op, calls, **options)
    for call in calls:
        inputs = [np.asarray(x) for x in call if x is not None]
        expected = as_list(oracle(*inputs)) if oracle else onnx_runtime(model, inputs)
        for at_end in (True, False):
            assert_close(as_list(function(*(fenced(x, at_end) for x in inputs))), expected)


def test_reshape():
    shapes = [(4, 6, 1), (0, -1, 2), (-1, 0, 0), (1, 1, -1)]
    calls = [(floats(2, 3, 4), ints(*shape)) for shape in shapes]
    compare("Reshape", *calls, (floats(0, 3, 4), ints(-1, 2, 6)), (floats(0, 3, 4), ints(0, 1, 9)))


def test_squeeze_and_unsqueeze():
    compare("Squeeze", (floats(1, 3, 1, 2), ints(2, 0)), (floats(0, 1, 4, 1), ints(-1, 1)))
    compare("Squeeze", (floats(1, 3),), (floats(1, 0),))
    compare("Unsqueeze", *((floats(n, 3), ints(*axes)) for n, axes in enumerate([(0, 3), (-2, 1)])))


def test_slice():
    ends, calls = [-(2**63), -9, -3, -1, 0, 1, 2, 5, 9, 2**63 - 2], []
    for _ in range(60):
        axes, steps = (
            RNG.permutation(3)[:2] - RNG.choice([0, 3]),
            RNG.choice([-3, -1, 1, 2, 2**40], 2),
        )
        calls.append((floats(RNG.integers(1, 4), 4, 5), *RNG.choice(ends, (2, 2)), axes, steps))
    compare("Slice", *calls, (floats(0, 4, 5), ints(-1, 1), ints(-9, 3), ints(0, 1), ints(-1, 1)))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    def padded(x, pads, value, axes):
        sides = np.zeros((3, 2), int)
        sides[axes] = pads.reshape(2, 2).T
        x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in sides)]
        fill = {"constant_values": value} if mode == "constant" else {}
        return np.pad(x, np.maximum(sides, 0), mode, **fill)

    calls = [
        (floats(n, 4, 5), RNG.integers(-1, 7, 4), np.float32(7), RNG.permutation(2) - 2)
        for n in (0, 1, 2, 3, 3, 3)
    ]
    compare("Pad", *calls, oracle=padded, mode=mode)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMean", "ReduceLogSumExp"])
def test_reductions(op, keepdims):
    calls = [
        (floats(3, n, 2, 19), ints(*axes)) for n in (1, 5) for axes in [(0, 1), (-1, 1), (2, 3)]
    ]
    empty = [(floats(3, 0, 2, 19), ints(0, 3))] + [(floats(3, 0, 2, 19), ints(1, 3))] * (
        op == "ReduceSum"
    )
    compare(op, *calls, *empty, keepdims=keepdims)


def test_cumulative_sum():
    calls = [(floats(n, 3, 4), np.int64(axis)) for n in (0, 2) for axis in (0, -2, 2)]
    compare("CumSum", *calls, exclusive=1, reverse=1)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_range(dtype):
    ranges = [(0, 7, 2), (7, -3, -3), (3, 3, 1), (3, 0, 1), (0, 3, -1), (-5, 100, 7)]
    compare("Range", *(tuple(map(dtype, each)) for each in ranges))


@pytest.mark.slow
def test_sizes():
    compare(
        "Tile", (floats(2, 3), ints(2, 0)), (floats(0, 3), ints(2, 2)), (floats(1, 3), ints(3, 2))
    )
    compare("Expand", (floats(3, 1), ints(2, 1, 4)), (floats(1, 1), ints(1, 0, 2)))
    compare("Split", (floats(5, 2), ints(0, 5)), (floats(3, 2), ints(2, 1)), outputs=2)
    compare("TopK", *((few(2, 9), ints(k)) for k in (0, 1, 4, 9)), outputs=2)
    compare("OneHot", *((ints(0, -1, 2, 9), ints(n), np.float32([2, 5])) for n in (1, 3)), axis=0)
    compare("CenterCropPad", *((floats(5, 4), ints(*n)) for n in [(2, 7), (8, 1), (5, 4)]))


def test_columns_to_image():
    calls = (floats(2, 12, 6), ints(6, 6), ints(2, 3)), (floats(2, 4, 12), ints(3, 8), ints(1, 2))
    compare("Col2Im", *calls, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 0])


@pytest.mark.parametrize("shapes", [[(2, 3, 4)], [(0, 3), (1, 1), (7, 9), (300, 257)], [(0, 2)]])
def test_nonzero(shapes):
    calls = [(x,) for shape in shapes for x in (few(*shape), few(*shape) * 0, few(*shape) + 1)]
    compare("NonZero", *calls, oracle=lambda x: np.array(np.nonzero(x)))


@pytest.mark.parametrize("axis", [None, 1])
def test_compress(axis):
    calls = [(floats(2, n), few(m) > 0) for n, m in [(9, 9), (9, 4), (0, 0), (5, 0)]]
    compare("Compress", *calls, axis=axis)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 1])
def test_unique(axis, is_sorted):
    calls = [(few(2, n),) for n in (1, 6, 50)]
    compare("Unique", *calls, outputs=4, axis=axis, sorted=is_sorted)


def test_unique_of_nothing_and_of_nan():
    def unique(x):
        return np.unique(x, return_index=True, return_inverse=True, return_counts=True)

    calls = (few(0),), (np.float32([np.nan, 1, -np.inf, np.nan, 1]),)
    compare("Unique", *calls, outputs=4, oracle=unique)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred):
    limits = [
        (0, 5, 0.5, 0),
        (9, 0, 0.5, 0),
        (40, 3, 0.1, 0.5),
        (150, 2**62, 0.6, -1),
        (9, 5, 0, 9),
    ]
    calls = [
        (
            abs(floats(2, n, 4)),
            floats(2, 3, n),
            ints(most),
            np.float32([overlap]),
            np.float32([score]),
        )
        for n, most, overlap, score in limits
    ]
    compare("NonMaxSuppression", *calls, center_point_box=centred)


@pytest.mark.parametrize("counts", [[3], [0, 9]])
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_scatter_elements(reduction, counts):
    calls = [(floats(4, 5), RNG.integers(-5, 5, (3, n)), floats(3, n)) for n in counts]
    compare("ScatterElements", *calls, axis=1, reduction=reduction)


@pytest.mark.parametrize("rows", [[[2, -1], [0, 1], [-2, 0]], [[1, 1], [1, 1], [0, 1]]])
def test_scatter_at_constant_places(rows):
    net = Net()
    x, updates = net.input("x", (3, 2, "n")), net.input("updates", (3, "n"))
    model, inputs = net.model(net.ScatterND(x, rows, updates, reduction="mul")), net.feed(n=5)
    assert_close([tilefit.load(tilefit.compile(model))(*inputs)], onnx_runtime(model, inputs))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_an_integer_mean_does_not_overflow(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates = np.array([most, least, 3], dtype), np.array([most, most - 1, least + 1], dtype)
    means = np.array([(3 * most - 1) // 3, (2 * least + 1) // 2, 3], dtype)
    call = x, ints([0], [0], [1]), updates
    compare("ScatterND", call, opset=29, reduction="mean", oracle=lambda *_: means)


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("Concat", [floats(2, 3)], {"axis": 0}),
        ("Flatten", [], {"axis": 2}),
        ("Transpose", [], {}),
        ("Gather", [ints(2, 0)], {"axis": 1}),
        ("Trilu", [], {}),
        ("EyeLike", [], {"k": 1}),
        ("ArgMax", [], {"axis": 1}),
        ("ReduceProd", [], {}),
        ("ReduceL2", [], {"keepdims": 0}),
        ("Softmax", [], {"axis": 0}),
    ],
)
def test_empty_tensors(op, others, attributes):
    compare(op, (floats(0, 3), *others), **attributes)
    compare(op, (floats(0, 3), *others), (floats(4, 3), *others), **attributes)


X = floats(2, 3)


@pytest.mark.parametrize(
    ("op", "call", "message"),
    [
        ("Reshape", (X, ints(4, 2)), "the element counts differ: 6 and 8"),
        ("Reshape", (X, ints(-1, -1)), "-1 is out of range for a size"),
        ("Reshape", (X, ints(-2, -3)), "-2 is out of range for a size"),
        ("Expand", (X, ints(4, 3)), "extents do not broadcast"),
        ("Tile", (X, ints(2**40, 1)), "is out of range for a size"),
        ("Squeeze", (X, ints(1)), "an axis is not of extent 1"),
        ("Unsqueeze", (X, ints(1, -3)), "an axis is repeated"),
        ("ReduceSum", (X, ints(2)), "an axis is out of range for rank 2"),
        ("CumSum", (X[0], np.int64(1)), "an axis is out of range for rank 1"),
        ("Slice", (X, ints(0), ints(2), ints(0), ints(0)), "a step is zero"),
        ("Pad", (X, ints(-2, 0, -1, 0)), "an extent is negative"),
        ("Range", (np.int64(0), np.int64(4), np.int64(0)), "the range has no end"),
        ("GatherND", (X, ints([0, 3])), "an index is out of range"),
        ("GatherElements", (X, ints([0, -3, 0])), "an index is out of range"),
        ("ScatterND", (X, ints([2]), X[:1]), "an index is out of range"),
        ("ScatterElements", (X, ints([0, 2, 0]), X[:1]), "an index is out of range"),
        ("ScatterElements", (X[0], ints(0, 1, 2, 0, -4), floats(5)), "an index is out of range"),
        ("TensorScatter", (X[..., None], X[:, :2, None], ints(0, 2)), "an index is out of range"),
        ("ReverseSequence", (X, ints(1, 3, 2)), "an index is out of range"),
    ],
)
def test_bad_data_is_an_error(op, call, message):
    _, function = single(op, [call], opset=24)
    with pytest.raises(tilefit.Error, match=f"{op} 'n0': .*{message}"):
        function(*call)


def test_sparse_constants():
    net = Net()
    values = onnx.numpy_helper.from_array(np.float32([4, 5]), "weights")
    flat, rows = (
        onnx.helper.make_sparse_tensor(values, net.tensor(places), [2, 3])
        for places in (ints(1, 5), ints([0, 0], [1, 2]))
    )
    model = net.model(net.Add(net.Constant(sparse_value=flat), "weights"))
    model.graph.sparse_initializer.append(rows)
    assert tilefit.load(tilefit.compile(model))().tolist() == [[4, 4, 0], [0, 0, 10]]


def test_known_extents_survive_beside_one_from_data():
    net = Net()
    x, rows = net.input("x", ("n", 12)), net.input("rows", (1,), np.int64)
    matrix = net.Reshape(x, net.Concat(rows, [3], axis=0))
    model = net.model(net.ConcatFromSequence(net.SplitToSequence(matrix, axis=1), axis=0))
    inputs = [floats(2, 12), ints(-1)]
    assert_close([tilefit.load(tilefit.compile(model))(*inputs)], onnx_runtime(model, inputs))
