"""Random graphs against ONNX Runtime. TILEFIT_SEEDS=0:5000 runs more of them."""

import os

import pytest
from random_graphs import RandomGraph
from support import SCHEDULE_TARGETS, check

SEEDS = range(*map(int, os.environ.get("TILEFIT_SEEDS", "0:200").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    graph, target = RandomGraph(seed), SCHEDULE_TARGETS[seed % len(SCHEDULE_TARGETS)]
    check(graph.net, *graph.outputs, sizes=graph.calls(), target=target, tolerance=1e-4)
