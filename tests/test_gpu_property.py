"""Any op, shape, type, target and budget gives right values from kernels that fit.

TILEFIT_SEEDS=0:5000 runs more draws.
"""

import os
from itertools import islice

import pytest
from gpu_draws import Draw
from gpu_support import assert_fits, lavapipe
from support import as_list, assert_close

import tilefit
from tilefit.compiler import gpu
from tilefit.schedule.gpu.planner import ranked

SEEDS = range(*map(int, os.environ.get("TILEFIT_SEEDS", "0:120").split(":")))


def by_chance(chooser):
    def shuffled(nest, target):
        rest = (each for each in ranked(nest, target) if not each.excess)
        best = list(islice(rest, 200))
        yield chooser.choice(best)
        yield from (*best, *rest)

    return shuffled


@pytest.mark.parametrize("seed", SEEDS)
def test_draw(seed, monkeypatch):
    draw = Draw(seed)
    print(draw)
    if draw.shuffle:
        monkeypatch.setattr(gpu, "ranked", by_chance(draw.shuffle))
    module = tilefit.compile(draw.case.model, draw.target, limits=draw.limits)
    print(*(kernel.plan for kernel in module._contents.header.kernels), sep="\n")
    assert_fits(module, draw.target, draw.limits)
    runs_here = draw.target in ("vulkan:lavapipe", "vulkan:baseline")
    models = [tilefit.load(module, device) for device in ["simulator", *[lavapipe()] * runs_here]]
    for inputs, expected in draw.case.calls():
        for model in models:
            assert_close(as_list(model(*inputs)), expected, draw.case.tolerance)
