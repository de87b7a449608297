"""Runs PyTorch's modules through tilefit, with PyTorch itself as the reference."""

import os

import numpy as np
import pytest

import tilefit

if os.environ.get("CI") == "true":
    import torch
else:
    torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # later tests fork this process


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randn(*shape, seed=0, dtype=None):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


def exported(net, *inputs, dynamic=None):
    if not isinstance(net, torch.nn.Module):
        net, dynamic = Function(net), dynamic and (dynamic,)
    return torch.export.export(net, inputs, dynamic_shapes=dynamic)


def _array(x):
    return torch.as_tensor(x).numpy(force=True)


def assert_agree(model, net, *inputs, tolerance=1e-5):
    results = model(*map(_array, inputs))
    results = results if isinstance(results, tuple) else [results]
    for own, wanted in zip(results, torch.utils._pytree.tree_leaves(net(*inputs)), strict=True):
        np.testing.assert_allclose(own, _array(wanted), tolerance, tolerance, strict=True)


def check(net, *inputs, dynamic=None):
    model = tilefit.load(tilefit.compile(exported(net, *inputs, dynamic=dynamic)))
    assert_agree(model, net, *inputs)
    return model
