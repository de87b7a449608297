"""Seeded chains of quantised layers. Scales are powers of two, so ONNX Runtime's f32 is exact."""

import os

import pytest

from support.models import ALL_SCHEDULE_TARGETS, check
from support.quantized import Chain

FIRST, END = map(int, os.environ.get("TILEFIT_SEEDS", "0:12").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, END))
def test_random_chains(seed):
    chain, target = Chain(seed), ALL_SCHEDULE_TARGETS[seed % len(ALL_SCHEDULE_TARGETS)]
    check(chain.net, *chain.outputs, sizes=[chain.sizes], target=target, tolerance=0)
