"""Tokens are drawn with the probabilities that temperature and top-p define."""

import numpy as np
import pytest

from tilefit import Error
from tilefit.generation.sampling import Sampler

DRAWS = 4000


def probabilities(logits, temperature, top_p):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    order = np.argsort(-weights)
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.6), (3, 0.3), (1, 1e-9)]
)
def test_draws_follow_the_sorted_definition(temperature, top_p):
    rng = np.random.default_rng(0)
    logits = np.full(1500, -np.inf, np.float32)
    logits[[0, 511, 512, 1499, *rng.choice(1500, 12)]] = rng.standard_normal(16) + 50
    sampler = Sampler(temperature, top_p, seed=0)
    counts = np.bincount([sampler.pick(logits) for _ in range(DRAWS)], minlength=len(logits))
    expected = probabilities(logits, temperature, top_p) * DRAWS
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-9, 1e-3])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_low_temperature_picks_the_likeliest(temperature, dtype):
    logits = np.array([np.finfo(dtype).min, 1, 3, 2], dtype)
    assert Sampler(temperature, 1, seed=0).pick(logits) == 2


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_is_an_error(temperature):
    with pytest.raises(Error, match="nan"):
        Sampler(temperature, 1, seed=0).pick(np.float32([1, np.nan, 2]))
