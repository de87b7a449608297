"""Kernels with several results, and the splitting of a kernel that does not fit."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import tilefit
from support.gpu import lavapipe
from support.models import HOST, Net, as_list, assert_close, kernels, onnx_runtime, optimized
from tilefit.artifact.tuning import PlanKey, TunedKernel, Tuning, write_tuning
from tilefit.backends.spirv import codegen
from tilefit.cli.inspect_kernel import choice_as_json
from tilefit.cli.main import main
from tilefit.schedule.digest import digest
from tilefit.schedule.nest import flatten
from tilefit.tools.kernel_model import kernel_model
from tilefit.tools.tune import search


def residual_and_norm(net, dtype=np.float32):
    total = net.Add(net.input("x", ("n", 3, 70), dtype), net.input("y", (3, 70), dtype))
    return total, net.LayerNormalization(total, net.constant(np.linspace(1, 2, 70, dtype=dtype)))


def narrow_residual_and_norm(net):
    return residual_and_norm(net, np.float16)


def cell(net):
    i, f, g, o, c = net.Split(net.input("z", ("n", 5 * 19)), axis=1, outputs=5)
    kept = net.Mul(net.Sigmoid(f), c)
    state = net.Add(kept, net.Mul(net.Sigmoid(i), net.Tanh(g)))
    return state, net.Mul(net.Sigmoid(o), net.Tanh(state))


def product_and_signs(net):
    y = net.MatMul(net.input("x", (21, 24)), net.weights(24, 37))
    return y, net.Relu(y), net.Greater(y, 0.0)


def softmax_and_logarithm(net):
    y = net.Softmax(net.input("x", ("n", 45)))
    return y, net.Log(y)


def attention_and_sum(net):
    q, k, v = (net.input(name, (2, 20, 16)) for name in "qkv")
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    return y, net.Add(y, q)


def a_row_and_its_statistics(net):
    x = net.input("x", ("n", 3, 45))
    largest = net.ReduceMax(x, axes=[-1])
    return largest, net.Sub(x, largest), net.ReduceSum(net.Min(x, largest), [-1])


JOINED = [
    a_row_and_its_statistics,
    residual_and_norm,
    narrow_residual_and_norm,
    cell,
    product_and_signs,
    softmax_and_logarithm,
    attention_and_sum,
]


def made(build):
    net = Net()
    return net, net.model(*build(net))


def check(module, net, source, device=None):
    inputs = net.feed(n=5)
    tolerance = 2e-3 if inputs[0].dtype == np.float16 else 2e-5
    results = as_list(tilefit.load(module, device)(*inputs))
    assert_close(results, onnx_runtime(source, inputs), tolerance)


@pytest.mark.parametrize("build", JOINED)
@pytest.mark.parametrize("target", ["cpu", "rocm:gfx942", "vulkan"])
def test_one_kernel_gives_all_the_results(build, target):
    net, source = made(build)
    device = lavapipe() if target == "vulkan" else None if target == "cpu" else "simulator"
    module = tilefit.compile(source, device if target == "vulkan" else target)
    assert [x.results for x in kernels(module)] == [len(source.graph.output)]
    check(module, net, source, device)


def test_drivers_run_them(fake_gpu):
    net, source = made(cell)
    module = tilefit.compile(source, fake_gpu.backend)
    if fake_gpu.backend == "rocm":
        fake_gpu.learn(module._contents)
    check(module, net, source)


def test_a_reader_of_other_elements_keeps_its_own_kernel():
    net = Net()
    y = net.Exp(net.input("x", (9, 9)))
    source = net.model(y, net.Add(y, net.Transpose(y)), net.Sub(y, net.Slice(y, [0], [1], [0])))
    module = tilefit.compile(source)
    assert [x.results for x in kernels(module)] == [1, 1, 1]
    check(module, net, source)


def test_a_node_does_not_move_past_one_that_it_needs():
    net = Net()
    y = net.Exp(net.input("x", (8, 8)))
    source = net.model(y, net.Add(y, net.CumSum(y, np.int64(0))))
    check(tilefit.compile(source), net, source)


LOOP = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    g (int64 n, float[3, 5] x) => (float[3, 5] y, float[n, 3, 5] rows) {
        y, rows = Loop (n, "", x) <body = round (int64 i, bool on, float[3, 5] a)
            => (bool again, float[3, 5] b, float[3, 5] row) {
            again = Identity (on) b = Cos (a) row = Identity (b)
        }>
    }""")


@pytest.mark.parametrize(("target", "device"), [("cpu", None), ("cuda:sm_80", "simulator")])
def test_a_value_is_written_with_its_row_of_the_stack(target, device):
    module = tilefit.compile(LOOP, target)
    assert 2 in [x.results for x in kernels(module)]
    inputs = [np.array(6), np.arange(15, dtype=np.float32).reshape(3, 5)]
    assert_close(tilefit.load(module, device)(*inputs), onnx_runtime(LOOP, inputs))


def test_the_kernels_model_gives_all_its_results():
    net = Net()
    total = net.Add(net.input("x", (6, 70)), net.input("y", (6, 70)))
    source = net.model(net.Softmax(total), total)
    module = tilefit.compile(source)
    again = tilefit.compile(kernel_model(module._contents, *kernels(module)))
    assert [x.results for x in kernels(again)] == [2]
    inputs = net.feed()
    assert_close(tilefit.load(again)(*inputs), onnx_runtime(source, inputs)[::-1])


def test_the_tools_take_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "_MOST_CANDIDATES", 1)
    onnx.save(LOOP, "m.onnx")
    inputs = ["--input", "i64=3", "3x5xf32=1"]
    assert main(["tune", "m.onnx", "-o", "t.json", "--time", "999", *inputs]) == 0
    assert main(["debug", "m.onnx", *inputs]) == 0
    assert "warning" not in capsys.readouterr().err
    assert main(["inspect", "m.onnx", "--tuning", "t.json", "--json", "--html", "page.html"]) == 0
    listed = json.loads(capsys.readouterr().out)["kernels"]
    assert [x["tuned"] for x in listed if x["results"] == 2] == [True]


def test_kernels_that_were_tuned_apart_keep_their_plans(tmp_path):
    _, source = made(cell)
    nest, _ = flatten(optimized(source).nodes[0])
    entry = TunedKernel(digest(nest), "map_0", PlanKey("map"))
    write_tuning(Tuning(f"tilefit {tilefit.__version__}", HOST.name, (entry,)), tmp_path / "t")
    module = tilefit.compile(source, HOST.name, tuning=tmp_path / "t")
    assert [(x.results, x.tuned) for x in kernels(module)] == [(1, True), (1, False)]


def test_only_the_kernel_that_does_not_fit_is_split(monkeypatch):
    def with_stack_for_each_parameter(kernel, target, dump, real=codegen.start):
        stack = 500 * len(kernel.parameters)
        return lambda: replace(real(kernel, target, dump)(), stack_bytes=stack)

    monkeypatch.setattr(codegen, "start", with_stack_for_each_parameter)
    net = Net()
    xs = [net.input(f"x{n}", (64,)) for n in range(5)]
    chain, pair = xs[0], net.Exp(net.Add(net.Add(xs[1], xs[2]), xs[3]))
    for _ in range(8):
        chain = net.Tanh(net.Abs(chain))
    source = net.model(chain, pair, net.Neg(pair), net.Sum(*xs))
    module = tilefit.compile(source, "vulkan:rdna3", limits={"stack": 2048})
    split = [choice_as_json(module._contents, x)["less_fused"] for x in kernels(module)]
    whole = [x for x, cause in zip(kernels(module), split, strict=True) if not cause]
    assert [len(x.sources) for x in whole] == [16]
    assert 3 in [len(x.sources) for x in kernels(module)]  # the pair only lost its second result
    check(module, net, source, "simulator")
