"""Arithmetic on extents rounds and wraps as its type does, whether they are fixed or dynamic."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import tilefit
from support.mlir import check as check_mlir
from support.models import Net, as_list, assert_close, onnx_runtime
from support.onnx_cases import DEVICE, TARGET
from tilefit.compiler.source import read_model
from tilefit.frontends.options import ImportOptions
from tilefit.ir.control import Measure

F16, F32, F64 = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE
I8, U8, I32, I64 = TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64


def agree(net, outputs, calls, fixed=(), tolerance=2e-5):
    """One module serves `calls`, and one for each of the sizes in `fixed`."""
    model = net.model(*outputs)
    dynamic = tilefit.load(tilefit.compile(model, TARGET), DEVICE)
    for extents in calls:
        inputs = net.feed(**extents)
        assert_close(as_list(dynamic(*inputs)), onnx_runtime(model, inputs), tolerance)
    for extents in fixed:
        inputs = net.feed(**extents)
        shapes = {value.name: x.shape for value, x in zip(net.inputs, inputs, strict=True)}
        function = tilefit.load(tilefit.compile(model, TARGET, shapes=shapes), DEVICE)
        assert_close(as_list(function(*inputs)), onnx_runtime(model, inputs), tolerance)


def lengths(*values):
    return [{"n": n} for n in values]


def measured(source):
    steps = read_model(source, ImportOptions()).functions[0].body.steps
    return sum(isinstance(step, Measure) for step in steps)


def length(net, x, to, axis=0):
    return net.Cast(net.Gather(net.Shape(x), [axis]), to=to)


COUNTS = {
    "ceil": (F32, lambda net, n: net.Ceil(net.Mul(n, 0.6))),
    "truncated": (F32, lambda net, n: net.Mul(n, 0.21)),
    "negative": (F32, lambda net, n: net.Floor(net.Mul(n, -0.6))),
    "quotient": (F32, lambda net, n: net.Ceil(net.Div(n, 1.4))),
    "there and back": (F32, lambda net, n: net.Mul(net.Div(n, 41.0), 41.0)),
    "absorbed": (F32, lambda net, n: net.Sub(net.Add(n, 1e8), 1e8)),
    "root": (F32, lambda net, n: net.Sqrt(n)),
    "f64": (F64, lambda net, n: net.Ceil(net.Mul(n, np.array([0.28])))),
    "f16": (F32, lambda net, n: net.Cast(net.Cast(net.Mul(n, 0.999), to=F16), to=F32)),
    "i32 hash": (I32, lambda net, n: net.Mod(net.Mul(n, np.int32(1103515245)), np.int32(7))),
    "i32 product": (I32, lambda net, n: net.Add(net.Mul(n, np.int32(2**30)), np.int32(3))),
    "i64 hash": (I64, lambda net, n: net.Mod(net.Mul(n, [6364136223846793005]), [7])),
    "i8": (I8, lambda net, n: net.Add(n, np.int8(100))),
    "ui8": (U8, lambda net, n: net.Sub(n, np.uint8(30))),
}


@pytest.mark.parametrize("name", COUNTS)
def test_the_end_of_a_slice(name):
    (dtype, count), net = COUNTS[name], Net()
    x = net.input("x", ("n",))
    end = net.Cast(count(net, length(net, x, dtype)), to=I64)
    agree(net, [net.Slice(x, [0], end), end], lengths(*range(120), 300, 2051), lengths(25, 100))


def test_an_extent_that_f32_cannot_hold():
    net = Net()
    x = net.input("x", ("n", 0))
    end = net.Cast(net.Ceil(net.Mul(length(net, x, F32), 0.5)), to=I64)
    agree(net, [net.Slice(x, [0], end)], lengths(5, 2**24 + 1, 2**24 + 3, 2**30 + 65))


@pytest.mark.slow
def test_equal_computations_give_one_extent():
    net = Net()
    x = net.input("x", ("n",))
    y = net.Mul(net.Unsqueeze(x, [1]), [1.0, -1.0])
    first = net.Cast(net.Ceil(net.Mul(length(net, x, F32), 0.3)), to=I64)
    second = net.Cast(net.Ceil(net.Mul(0.3, length(net, y, F32))), to=I64)
    results = [net.TopK(x, first, outputs=2)[0], net.TopK(y, second, axis=0, outputs=2)[0]]
    assert measured(net.model(*results)) == 1
    agree(net, results, lengths(1, 10, 50, 90))


def _doubled(net, x):
    sizes = net.Floor(net.Mul(net.Cast(net.Shape(x), to=F32), [1.0, 1.0, 2.0, 0.5]))
    return net.Resize(x, "", "", net.Cast(sizes, to=I64))


def _flattened_in_i32(net, x):
    pixels = net.Cast(net.Mul(length(net, x, I32, 2), length(net, x, I32, 3)), to=I64)
    return net.Reshape(x, net.Concat([8], pixels, axis=0))


def _strided(net, x):
    end = net.Cast(net.Ceil(net.Div(length(net, x, F32, 3), 3.0)), to=I64)
    return net.Slice(x, [0], end, [3])


EXACT = {
    "scales": lambda net, x: net.Resize(x, "", [1.0, 1.0, 2.0, 0.5]),
    "sizes": _doubled,
    "i32": _flattened_in_i32,
    "quotient": _strided,
    "positions": lambda net, x: net.Add(
        x, net.Range(0.0, net.Squeeze(length(net, x, F32, 3)), 1.0)
    ),
    "root": lambda net, x: net.Div(x, net.Sqrt(length(net, x, F32, 3))),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_arithmetic_stays_in_one_graph(name):
    net = Net()
    result = EXACT[name](net, net.input("x", (1, 8, "h", "w")))
    assert len(read_model(net.model(result), ImportOptions()).graphs) == 1
    agree(net, [result], [{"h": 3, "w": 7}, {"h": 6, "w": 12}])


def test_a_call_checks_what_exact_arithmetic_takes():
    net = Net()
    model = net.model(_strided(net, net.input("x", (1, 8, "h", "w"))))
    with pytest.raises(tilefit.Error, match=r"Slice .*f32"):
        tilefit.load(tilefit.compile(model))(*net.feed(h=0, w=2**24 + 1))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [0.7, 2.1, 1 / 3, 1.05, 1.25])
def test_resize_by_a_scale(scale, mode):
    net = Net(19)
    result = net.Resize(net.input("x", (2, "n")), "", [1.0, scale], mode=mode)
    agree(net, [result], lengths(*range(3, 64)), lengths(10, 30))


@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    [
        ("asymmetric", "floor"),
        ("asymmetric", "ceil"),
        ("half_pixel", "round_prefer_floor"),
        ("pytorch_half_pixel", "round_prefer_ceil"),
        ("align_corners", "round_prefer_floor"),
        ("half_pixel_symmetric", "floor"),
    ],
)
def test_the_nearest_element_for_a_size(coordinates, rounding):
    net = Net(19)
    x, sizes = net.input("x", ("n",)), net.Shape(net.input("like", ("m",)))
    how = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    calls = [{"n": n, "m": m} for n in (1, 6, 14, 22, 26) for m in range(1, 48)]
    agree(net, [net.Resize(x, "", "", sizes, **how)], calls, [{"n": 26, "m": 22}, {"n": 6, "m": 9}])


@pytest.mark.parametrize("opset", [9, 10])
def test_old_resizing(opset):
    net = Net(opset)
    op, scale = (net.Upsample, 2.1) if opset == 9 else (net.Resize, 0.6)
    agree(net, [op(net.input("x", (1, "n")), [1.0, scale])], lengths(*range(2, 64)), lengths(30))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_a_kept_aspect_ratio(policy):
    net = Net(19)
    x = net.input("x", ("h", "w"))
    result = net.Resize(x, "", "", [13, 13], keep_aspect_ratio_policy=policy)
    calls = [{"h": h, "w": w} for h in (6, 11, 22) for w in range(3, 45)]
    agree(net, [result], calls, [{"h": 22, "w": 11}, {"h": 22, "w": 33}, {"h": 6, "w": 15}])


@pytest.mark.parametrize(("target", "device"), [(TARGET, DEVICE), ("vulkan:baseline", "simulator")])
def test_a_range_of_floats_that_come_at_run_time(target, device):
    net = Net()
    model = net.model(net.Range(*(net.input(name, ()) for name in "abc")))
    function = tilefit.load(tilefit.compile(model, target), device)
    tenths = [
        (0, 3, 1),
        (0, 9, 3),
        (7, -2, -3),
        (-1e-29, 30, 10),
        *net.rng.integers(1, [9, 60, 9], (60, 3)),
    ]
    for call in np.float32(np.array(tenths) / 10):
        inputs = list(map(np.asarray, call))
        assert_close([function(*inputs)], onnx_runtime(model, inputs))
    with pytest.raises(tilefit.Error, match="no end"):
        function(0.0, math.nan, 1.0)


def test_a_range_up_to_an_extent():
    net = Net()
    limit = net.Squeeze(length(net, net.input("x", ("n",)), F32))
    agree(net, [net.Range(0.0, limit, 0.7)], lengths(*range(30)), lengths(7, 21))


def test_mlir_arithmetic_on_an_extent():
    text = """
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      %zero = arith.constant 0 : index
      %share = arith.constant 0.6 : f32
      %n = tensor.dim %x, %zero : tensor<?xf32>
      %whole = arith.index_cast %n : index to i64
      %real = arith.sitofp %whole : i64 to f32
      %part = arith.mulf %real, %share : f32
      %up = math.ceil %part : f32
      %count = arith.fptosi %up : f32 to i64
      %size = arith.index_cast %count : i64 to index
      %y = tensor.extract_slice %x[0] [%size] [1] : tensor<?xf32> to tensor<?xf32>
      return %y : tensor<?xf32>
    }"""
    inputs = (np.arange(n, dtype=np.float32) for n in range(60))
    check_mlir(
        text, *(([x], [x[: math.ceil(np.float32(len(x)) * np.float32(0.6))]]) for x in inputs)
    )


@pytest.mark.parametrize("extent", ["300", "?"])
@pytest.mark.parametrize(("type_", "factor"), [("i32", 1103515245), ("i16", 12345), ("i8", 37)])
def test_mlir_integers_wrap_inside_an_index(type_, factor, extent):
    tensor = f"tensor<{extent}xf32>"
    text = f"""
    func.func @main(%x: {tensor}) -> {tensor} {{
      %k = arith.constant {factor} : {type_}
      %n = arith.constant 10 : {type_}
      %y = linalg.generic
          {{indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
          outs(%x : {tensor}) {{
      ^bb0(%old: f32):
        %i = linalg.index 0 : index
        %narrow = arith.index_cast %i : index to {type_}
        %hash = arith.muli %narrow, %k : {type_}
        %rest = arith.remui %hash, %n : {type_}
        %j = arith.index_cast %rest : {type_} to index
        %value = tensor.extract %x[%j] : {tensor}
        linalg.yield %value : f32
      }} -> {tensor}
      return %y : {tensor}
    }}"""
    x = np.arange(300, dtype=np.float32)
    check_mlir(text, ([x], [x[np.arange(300) * factor % 2 ** int(type_[1:]) % 10]]))


def _torch(body, shape="?"):
    return f"""
    func.func @main(%x: !torch.vtensor<[{shape}],f32>) -> !torch.vtensor<[{shape}],f32> {{
      %none = torch.constant.none
      %zero = torch.constant.int 0
      %one = torch.constant.int 1
      %n = torch.aten.size.int %x, %zero : !torch.vtensor<[{shape}],f32>, !torch.int -> !torch.int
      {body}
      return %y : !torch.vtensor<[{shape}],f32>
    }}"""


@pytest.mark.parametrize("share", [0.58, -0.58, 0.5])
def test_torch_floats_in_a_slice(share):
    text = _torch(f"""
      %share = torch.constant.float {share}
      %part = torch.aten.mul.float_int %share, %n : !torch.float, !torch.int -> !torch.float
      %end = torch.aten.Int.float %part : !torch.float -> !torch.int
      %y = torch.aten.slice.Tensor %x, %zero, %zero, %end, %one : !torch.vtensor<[?],f32>,
          !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?],f32>""")
    inputs = (np.arange(n, dtype=np.float32) for n in (0, 7, 49, 50, 100))
    check_mlir(text, *(([x], [x[: int(share * len(x))]]) for x in inputs))
    assert share != 0.5 or not measured(text)


@pytest.mark.parametrize("step", [0.7, 2.0])
def test_torch_arange_up_to_an_extent(step):
    text = _torch(f"""
      %step = torch.constant.float {step}
      %y = torch.aten.arange.start_step %zero, %n, %step, %none, %none, %none, %none : !torch.int,
          !torch.int, !torch.float, !torch.none, !torch.none, !torch.none, !torch.none
          -> !torch.vtensor<[?],f32>""")
    calls = (([np.zeros(n, np.float32)], [np.float32(np.arange(0, n, step))]) for n in range(43))
    check_mlir(text, *calls)
    assert step != 2 or not measured(text)


@pytest.mark.parametrize(("code", "bits", "count"), [(3, 32, 3), (4, 64, 4)])
def test_torch_arange_of_integers_by_a_float(code, bits, count):
    result = f"!torch.vtensor<[?],si{bits}>"
    text = f"""
    func.func @main() -> {result} {{
      %none = torch.constant.none
      %start = torch.constant.float 0.5
      %end = torch.constant.int 4
      %step = torch.constant.float 1.5
      %type = torch.constant.int {code}
      %y = torch.aten.arange.start_step %start, %end, %step, %type, %none, %none, %none
          : !torch.float, !torch.int, !torch.float, !torch.int, !torch.none, !torch.none,
          !torch.none -> {result}
      return %y : {result}
    }}"""
    check_mlir(text, ([], [np.arange(count, dtype=f"int{bits}")]))  # PyTorch's


def test_torch_resizing_by_a_scale():
    text = _torch(
        """
      %scale = torch.constant.float 1.15
      %scales = torch.prim.ListConstruct %scale : (!torch.float) -> !torch.list<float>
      %y = torch.aten.upsample_nearest1d.vec %x, %none, %scales
          : !torch.vtensor<[1,1,?],f32>, !torch.none, !torch.list<float>
          -> !torch.vtensor<[1,1,?],f32>""",
        "1,1,?",
    )
    sizes = {20: 23, 100: 114, 180: 206}  # PyTorch's
    ones = ([[np.ones((1, 1, n), np.float32)] for n in pair] for pair in sizes.items())
    check_mlir(text, *ones)
