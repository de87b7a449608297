"""What the graph passes make of common patterns."""

import numpy as np
import pytest

import tilefit
from support.models import Net, assert_close, check, kernels, onnx_runtime, optimized
from tilefit.compiler.passes import graph_passes
from tilefit.compiler.source import read_model
from tilefit.frontends.options import ImportOptions
from tilefit.interpreter.evaluate import run_graph
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Dynamic
from tilefit.ir.term import find
from tilefit.schedule.memory import Weights, plan_memory
from tilefit.targets.cpu import TARGETS
from tilefit.transforms.constant_pool import ConstantPool


def families(module):
    return sorted(k.name.partition("_")[0] for k in kernels(module) for _ in range(k.launches))


def test_an_epilogue_joins_its_contraction():
    net = Net(20)
    x = net.input("x", (12, 40))
    y = net.Gelu(net.Add(net.MatMul(x, net.weights(40, 40)), net.weights(40)))
    assert families(check(net, net.Add(y, x))) == ["contraction"]


def test_a_prologue_joins_its_contraction():
    net = Net()
    x = net.Mul(net.Sub(net.input("x", (12, 40)), 0.5), net.weights(40))
    assert families(check(net, net.MatMul(x, net.weights(40, 24)))) == ["contraction"]


def test_a_normalisation_written_out_is_one_kernel():
    net = Net()
    x = net.input("x", (5, 96))
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-5))
    assert families(check(net, net.Mul(net.Div(centred, spread), net.weights(96)))) == ["row"]


def test_a_matmul_written_out_is_still_a_contraction():
    net = Net()
    products = net.Mul(net.input("x", (12, 40, 1)), net.weights(40, 24))
    assert families(check(net, net.ReduceSum(products, [1]))) == ["contraction"]


def test_producers_write_straight_into_a_concatenation():
    net = Net()
    x = net.input("x", (12, 40))
    parts = [net.Relu(net.MatMul(x, net.weights(40, n))) for n in (8, 21)]
    assert families(check(net, net.Concat(*parts, axis=1))) == ["contraction"] * 2


def test_equal_layers_share_a_kernel_and_dead_buffers_are_reused():
    net = Net()
    x = net.input("x", (16, 64))
    for _ in range(20):
        x = net.Tanh(net.MatMul(x, net.weights(64, 64)))
    (kernel,) = kernels(check(net, x))
    assert kernel.launches == 20
    assert (
        plan_memory(optimized(net.model(x)), Weights(64, ConstantPool())).arena_bytes
        == 2 * 16 * 64 * 4
    )


def test_images_become_channels_last():
    net = Net()
    x = net.Conv(net.input("x", (1, 3, 10, 12)), net.weights(32, 3, 3, 3))
    x = net.Conv(net.Relu(x), net.weights(32, 1, 3, 3), group=32)
    shapes = [
        node.result.shape
        for node in optimized(
            net.model(net.GlobalMaxPool(net.Conv(x, net.weights(16, 32, 1, 1))))
        ).nodes
    ]
    assert {(1, 8, 10, 32), (1, 6, 8, 32), (1, 6, 8, 16)} <= set(shapes)


@pytest.mark.slow
def test_a_long_chain_is_cut_into_kernels():
    net = Net()
    x = net.input("x", (6, 35))
    for step in range(400):
        x = net.Add(net.Mul(x, 0.99), net.weights(35)) if step % 2 else net.Tanh(x)
    assert 3 < len(families(check(net, x))) < 30


@pytest.mark.slow
def test_a_chain_of_unrelated_reshapes_compiles():
    net = Net()
    x = net.input("x", (6, 35))
    for shape in [(10, 21), (14, 15), (7, 30), (5, 42)] * 8:
        x = net.Transpose(net.Reshape(x, list(shape)))
    check(net, x)


def test_a_gather_between_pads():
    net = Net()
    inner = net.Pad(net.input("x", (7, 9)), [2, 0, 1, 0])
    picked = net.Gather(inner, net.input("rows", (5,), np.int64))
    check(net, net.Pad(picked, [3, 0, 2, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_every_pass_keeps_the_meaning(groups):
    net = Net()
    x = net.Conv(net.input("x", (2, 3, 36, 40)), net.weights(32, 3, 3, 3), pads=[1] * 4)
    scale, shift = net.weights(groups), net.weights(groups)
    normal = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), scale, shift)
    x = net.Resize(net.Sigmoid(net.Reshape(normal, net.Shape(x))), "", [1.0, 1.0, 2.0, 2.0])
    result = net.Conv(x, net.weights(8, 16, 3, 3), group=2, pads=[1] * 4)
    model, inputs = net.model(result), net.feed()
    graph, expected = read_model(model, ImportOptions()).graphs[0], onnx_runtime(model, inputs)
    for run_pass in graph_passes(TARGETS["cpu:x86-64-v3"]).values():
        graph = run_pass(graph)
        assert_close(run_graph(graph, inputs, {}), expected)
    check(net, result)


def test_a_factor_for_each_channel_is_computed_once():
    net = Net()
    x = net.Conv(net.input("x", (1, 3, 12, 12)), net.weights(32, 3, 1, 1))
    picks = np.arange(32) * 3 % 8  # irregular, so that it stays a gather
    factor = net.Gather(net.ReduceMean(net.input("s", (8, 5)), axes=[1], keepdims=0), picks)
    result = net.Conv(
        net.Mul(net.Add(x, x), net.Reshape(factor, [32, 1, 1])), net.weights(4, 32, 3, 3)
    )
    check(net, result)
    gathers = [node for node in optimized(net.model(result)).nodes if find(Dynamic, node.body)]
    assert [node.result.size for node in gathers] == [32]


def test_a_product_into_zeros_is_the_product_alone():
    def model(start):
        return f"""
        func.func @main(%a: tensor<9x9xf32>) -> tensor<9x9xf32> {{
          %start = arith.constant dense<{start}> : tensor<9x9xf32>
          %c = linalg.matmul ins(%a, %a : tensor<9x9xf32>, tensor<9x9xf32>)
            outs(%start : tensor<9x9xf32>) -> tensor<9x9xf32>
          return %c : tensor<9x9xf32>
        }}"""

    a = np.random.default_rng(0).standard_normal((9, 9), np.float32)
    for start in (0.0, 1.0):
        assert isinstance(optimized(model(start)).nodes[-1].body, Reduce) == (start == 0)
        assert_close([tilefit.load(tilefit.compile(model(start)))(a)], [a @ a + np.float32(start)])
