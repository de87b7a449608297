"""One module serves every size, and shapes that the graph computes fold away."""

import numpy as np
import pytest
from onnx import TensorProto

import tilefit
from support.models import Net, check, kernels
from support.networks import encoder, extent


def test_one_module_serves_every_batch_and_length():
    sizes = [{"batch": b, "length": n} for b, n in [(1, 1), (2, 7), (3, 64), (1, 17), (5, 2)]]
    check(*encoder(), sizes=sizes)


def test_a_size_that_the_model_cannot_take_is_named():
    net, result = encoder()
    model = tilefit.load(tilefit.compile(net.model(result)))
    with pytest.raises(
        tilefit.Error, match=r"length = 65\n  Add 'n\d+': extents differ: 65 and 64"
    ):
        model(*net.feed(batch=1, length=65))


def test_a_fixed_shape_fixes_every_input_that_shares_its_names():
    net, result = encoder()
    module = tilefit.compile(net.model(result), shapes={"ids": (2, 9)})
    (signature,) = module._contents.header.signatures
    assert [port.type_text for port in signature.inputs] == ["2x9xi64", "2x9xi64"]
    assert signature.outputs[0].type_text == "2x9x48xf32"


def test_a_dynamic_extent_of_one_broadcasts():
    net = Net()
    result = net.Add(net.input("x", ("a", "b")), net.input("y", ("c", 9)))
    sizes = [dict(zip("abc", s, strict=True)) for s in [(4, 9, 4), (1, 9, 4), (4, 1, 1), (1, 1, 0)]]
    model = tilefit.load(check(net, net.Softmax(result), sizes=sizes))
    with pytest.raises(tilefit.Error, match="do not broadcast: 2 and 3"):
        model(*net.feed(a=2, b=9, c=3))


def test_a_growing_cache():
    net = Net()
    past, new = net.input("past", (2, "p", 8)), net.input("new", (2, "s", 8))
    keys = net.Concat(past, new, axis=1)
    total = net.Squeeze(extent(net, keys, 1), [0])
    steps = net.Cast(net.Range(np.int64(0), total, np.int64(1)), to=TensorProto.FLOAT)
    scores = net.Add(net.MatMul(new, net.Transpose(keys, perm=[0, 2, 1])), steps)
    last = net.Slice(scores, [-1], [2**63 - 1], [1])
    check(
        net,
        keys,
        last,
        net.Shape(keys),
        sizes=[{"p": 0, "s": 5}, {"p": 5, "s": 1}, {"p": 40, "s": 2}],
    )


def test_sizes_that_go_through_floats():
    net = Net()
    x = net.input("x", (1, 2, "h", "w"))
    image = net.Cast(net.Slice(net.Shape(x), [2], [4]), to=TensorProto.FLOAT)
    scaled = net.Cast(net.Floor(net.Mul(image, 1.5)), to=TensorProto.INT64)
    result = net.Resize(x, "", "", net.Concat([1, 2], scaled, axis=0), mode="linear")
    module = check(net, result, sizes=[{"h": 4, "w": 7}, {"h": 9, "w": 2}])
    assert len(kernels(module)) <= 2


def test_heads_over_a_length_that_strides_have_shortened():
    net = Net()
    x = net.input("x", ("b", 1, "n"))
    for size, stride in [(10, 5), (3, 2), (3, 2), (2, 2)]:
        x = net.Conv(x, net.weights(16, 1 if size == 10 else 16, size), strides=[stride])
    tokens = net.Transpose(x, perm=[0, 2, 1])
    flat = net.MatMul(net.Reshape(tokens, [-1, 16]), net.weights(16, 16))
    heads = net.Reshape(
        flat, net.Concat(extent(net, tokens, 0), extent(net, tokens, 1), [2, 8], axis=0)
    )
    rows = net.Reshape(net.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, -1])
    module = check(net, net.Softmax(rows), sizes=[{"b": 2, "n": 400}, {"b": 1, "n": 1234}])
    products = [k for k in kernels(module) if "contraction" in k.name]
    assert all(k.guard.endswith(" = 1") for k in products if "tiles of 1x" in k.plan)


@pytest.mark.parametrize("source", ["one row", "broadcast", "uniform"])
def test_an_index_is_checked_even_where_the_value_does_not_depend_on_it(source):
    net = Net()
    x, index = net.input("x", (1, 3)), net.input("index", (2,), np.int64)
    ones = net.ConstantOfShape([4, 3], value=net.tensor(np.ones(1, np.float32)))
    table = {"one row": x, "broadcast": net.Expand(x, [4, 3]), "uniform": ones}[source]
    model = tilefit.load(tilefit.compile(net.model(net.Gather(table, index))))
    row = np.ones((1, 3), np.float32)
    np.testing.assert_array_equal(model(row, np.array([0, -1])), np.ones((2, 3)))
    with pytest.raises(tilefit.Error, match="an index is out of range"):
        model(row, np.array([0, 5]))
