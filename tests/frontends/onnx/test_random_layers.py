"""Layers against ONNX Runtime. `TILEFIT_SEEDS=0:200` runs more of each."""

import os

import pytest

import tilefit
from support.models import as_list, assert_close, compile_for, fenced, interpret, onnx_runtime
from support.random_layers import MAKERS, Layer

SEEDS = range(*map(int, os.environ.get("TILEFIT_SEEDS", "0:2").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", MAKERS)
def test_a_random_layer(kind, seed):
    net = Layer(seed)
    outputs = MAKERS[kind](net)
    model = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    expected = onnx_runtime(model, net.values)
    assert_close(interpret(model, net.values), expected)
    results = tilefit.load(compile_for(model))(*(fenced(x, seed % 2) for x in net.values))
    assert_close(as_list(results), expected)
