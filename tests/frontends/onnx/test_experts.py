"""MoE and QMoE, against ONNX Runtime, and against NumPy for what its CPU kernels lack."""

import numpy as np
import pytest

import tilefit
from support.engines import ENGINES, loaded
from support.mlir import f32, sample
from support.models import HOST, assert_close, check, interpret, onnx_runtime, read_for
from support.quantized import MicrosoftNet, scales
from tilefit.compiler.observer import Observer
from tilefit.compiler.pipeline import optimize

EXPERTS, FEATURES, HIDDEN = 6, 128, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
TOKENS = [{"n": 1}, {"n": 3}, {"n": 70}]


@pytest.fixture
def net():
    return MicrosoftNet(21)


def routed(net):
    return net.input("x", (1, "n", FEATURES)), net.input("logits", ("n", EXPERTS))


def projection(outputs, inputs, seed=0):
    return sample(EXPERTS, outputs, inputs, seed=seed) * f32(0.1), sample(
        EXPERTS, outputs, seed=seed
    )


def quantized(outputs, inputs, bits, block):
    """Its weights, scales and bias, and then its zero points."""
    blocks = (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
    weights = sample(EXPERTS, outputs, inputs * bits // 8, element="ui8")
    zeros = sample(*blocks[:-1], -(-blocks[-1] * bits // 8), element="ui8")
    return (weights, scales(*blocks, size=0.3 / 2**bits), sample(EXPERTS, outputs)), zeros


def qmoe(net, bits=4, block=32, has_zeros=False, **options):
    fc1, zeros1 = quantized(2 * HIDDEN, FEATURES, bits, block)
    fc2, zeros2 = quantized(FEATURES, HIDDEN, options.get("fc2_expert_weight_bits", bits), block)
    rest = ["", "", "", zeros1, zeros2] if has_zeros else []
    options |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    return net.ms("QMoE", *routed(net), *fc1, *fc2, *rest, **GPT_OSS | options)


@pytest.mark.parametrize(
    "options",
    [GPT_OSS, {"k": 3}, {"activation_type": "gelu"}, {"activation_type": "silu", "k": EXPERTS}],
    ids=["swiglu", "relu", "gelu", "silu"],
)
def test_float_experts(net, options):
    outputs = HIDDEN * (1 + options.get("swiglu_fusion", 0))
    weights = *projection(outputs, FEATURES), *projection(FEATURES, HIDDEN)
    check(net, net.ms("MoE", *routed(net), *weights, **options), sizes=TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 32, False), (4, 16, True), (4, 0, False), (4, 0, True), (8, 0, False)],
)
def test_quantized_experts(net, bits, block, has_zeros):
    check(net, qmoe(net, bits, block, has_zeros), sizes=TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"bits": 8}, {"accuracy_level": 4}, {"bits": 2}],
    ids=str,
)
def test_experts_that_may_round_their_inputs(net, options):
    """ONNX Runtime computes all these in int8, and tilefit those of level 4."""
    check(net, qmoe(net, **options), sizes=TOKENS, tolerance=2e-2)


@pytest.mark.parametrize("engine", ENGINES)
def test_experts_on_every_target(net, engine):
    model = net.model(qmoe(net))
    function = loaded(model, engine)
    for tokens in (1, 20):
        inputs = net.feed(n=tokens)
        assert_close(function(inputs), onnx_runtime(model, inputs))
    assert function(net.feed(n=0))[0].shape == (1, 0, FEATURES)


@pytest.mark.parametrize("normalize", [0, 1])
def test_gates_apart_from_the_choice(net, normalize):
    fc1, fc2 = quantized(2 * HIDDEN, FEATURES, 4, 0)[0], quantized(FEATURES, HIDDEN, 4, 0)[0]
    inputs = *routed(net), *fc1, *fc2, *[""] * 6, net.Abs(net.input("gates", ("n", EXPERTS)))
    model = net.model(net.ms("QMoE", *inputs, **SWIGLU | {"normalize_routing_weights": normalize}))
    inputs = net.feed(n=5)
    assert_close(interpret(model, inputs), onnx_runtime(model, inputs))


def dequantized(weights, steps, zeros, bits):
    def fields(x):
        parts = [x >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return f32(np.stack(parts, -1).reshape(*x.shape[:2], -1))

    codes = fields(weights).reshape(*steps.shape, -1)
    reals = (codes - fields(zeros)[..., : steps.shape[2], None]) * steps[..., None]
    return reals.reshape(*steps.shape[:2], -1)


@pytest.mark.slow
def test_quantized_experts_equal_their_float_form(net):
    """ONNX Runtime's QMoE cannot mix widths, and normalises gates even if told not to."""
    options, real, weights = {"normalize_routing_weights": 0}, MicrosoftNet(21), []
    for outputs, inputs, bits in (2 * HIDDEN, FEATURES, 2), (FEATURES, HIDDEN, 4):
        (codes, steps, bias), zeros = quantized(outputs, inputs, bits, 32)
        weights += [dequantized(codes, steps, zeros, bits), bias]
    floats = real.model(real.ms("MoE", *routed(real), *weights, **GPT_OSS | options))
    result = qmoe(net, 2, 32, has_zeros=True, fc2_expert_weight_bits=4, **options)
    check(net, result, sizes=TOKENS, oracle=lambda _, inputs: onnx_runtime(floats, inputs))


def sparse_mixer(logits):
    """The experts of one token, and their gates."""
    left = logits.copy()
    for expert in np.argsort(-logits)[:2]:
        top = logits[expert]
        near = left[(top - logits) / np.maximum(abs(logits), top) <= 0.02]
        yield expert, 1 / np.exp(near - top).sum()
        left[expert] = -np.inf


def best_two(logits):
    experts = np.argsort(-logits)[:2]
    return zip(experts, np.exp(logits[experts]) / np.exp(logits[experts]).sum(), strict=True)


def silu(x):
    return x / (1 + np.exp(-x))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "route", "activation"),
    [
        ({"activation_type": "silu", "use_sparse_mixer": 1}, sparse_mixer, silu),
        ({"activation_type": "swiglu"}, best_two, silu),
        ({"activation_type": "swiglu", "swiglu_fusion": 2}, best_two, silu),
        ({"activation_type": "geglu", "swiglu_fusion": 1}, best_two, tanh_gelu),
    ],
    ids=["sparse mixer", "apart", "halves", "geglu"],
)
def test_gated_experts_that_onnx_runtime_lacks(net, options, route, activation):
    gate, up = projection(HIDDEN, FEATURES), projection(HIDDEN, FEATURES, seed=1)
    down = projection(FEATURES, HIDDEN)
    weights = *gate, *down, *up
    if fusion := options.get("swiglu_fusion"):
        pairs = (np.stack(pair, 3 - fusion) for pair in zip(gate, up, strict=True))
        weights = *(x.reshape(EXPERTS, 2 * HIDDEN, *x.shape[3:]) for x in pairs), *down
    options = options | {"k": 2, "normalize_routing_weights": 1}
    model = net.model(net.ms("MoE", *routed(net), *weights, **options))
    x, logits = net.feed(n=9)
    logits = logits * f32(0.05) + f32(3)  # so that some nearly tie

    def layer(e, row):
        inner = activation(gate[0][e] @ row + gate[1][e]) * (up[0][e] @ row + up[1][e])
        return down[0][e] @ inner + down[1][e]

    tokens = zip(x[0], logits, strict=True)
    expected = [sum(share * layer(e, row) for e, share in route(own)) for row, own in tokens]
    assert_close(loaded(model, "cpu")([x, logits]), [f32([expected])])


@pytest.mark.slow
def test_an_expert_that_no_token_chooses_has_no_effect(net):
    (first, bias), second = projection(HIDDEN, FEATURES), projection(FEATURES, HIDDEN)
    first[2] = np.nan
    model = net.model(net.ms("MoE", *routed(net), first, bias, *second, k=2))
    x, logits = net.feed(n=30)
    logits[:, 2] = -100
    (result,) = loaded(model, "cpu")([x, logits])
    assert np.isfinite(result).all()
    assert_close([result], onnx_runtime(model, [x, logits]))


def test_experts_are_packed_when_compiling_and_stay_narrow(net):
    model = net.model(qmoe(net))
    graphs = [optimize(graph, HOST, Observer()) for graph in read_for(model, HOST).graphs]
    nodes = [node for graph in graphs for node in graph.nodes]
    products = [node for node in nodes if getattr(node, "panel", None)]
    assert len(products) == 3
    readers = [node for node in nodes if any(x.is_constant for x in node.operands)]
    assert readers == products
    stored = sum(x.bytes for node in products for x in node.operands if x.is_constant)
    assert stored <= sum(len(x.raw_data) for x in model.graph.initializer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": EXPERTS + 1}, "more elements than there are"),
        ({"swiglu_fusion": 0}, "needs a `swiglu_fusion`"),
        ({"fc1_expert_weight_bits": 3}, "2, 4 or 8 bits"),
        ({"fc1_expert_weight_bits": 8}, "fc1_experts_weights"),
        ({"weights_prepacked": 1}, "packed for a GPU"),
        ({"quant_type": "fp4"}, "quant_type"),
    ],
    ids=str,
)
def test_experts_that_are_refused(net, options, message):
    with pytest.raises(tilefit.Error, match=message):
        tilefit.compile(net.model(qmoe(net, **options)))
