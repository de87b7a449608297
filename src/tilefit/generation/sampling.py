"""Picks a token from its logits. Nothing here sorts, since a vocabulary may have 250,000."""

from __future__ import annotations

import math
import random

import numpy as np

from tilefit.errors import Error
from tilefit.ir.dtypes import Array

_BLOCK = 512
_LOWEST_EXPONENT = -80.0  # lower ones give subnormal weights, which are slow to add
_LOWEST_TEMPERATURE = 1e-10  # below it only the best token has a chance


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p, self._random = temperature, top_p, random.Random(seed)

    def pick(self, logits: Array) -> int:
        logits = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise Error(f"the model gives {logits[best]} as a logit, so no token can be picked")
        if self._temperature < _LOWEST_TEMPERATURE:
            return best
        with np.errstate(over="ignore"):
            weights = logits - logits[best]
            weights *= np.float32(max(1 / self._temperature, 1e-30))
        np.exp(np.maximum(weights, _LOWEST_EXPONENT, out=weights), out=weights)
        return self._draw(weights) if self._top_p == 1 else self._draw_from_nucleus(weights)

    def _draw(self, weights: Array) -> int:
        """First a block, and then a place in it: a running sum of all weights would be slow."""
        blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = self._draw_from_few(blocks) * _BLOCK
        return start + self._draw_from_few(weights[start : start + _BLOCK])

    def _draw_from_few(self, weights: Array) -> int:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends[:-1].searchsorted(self._random.random() * ends[-1], side="right"))

    def _draw_from_nucleus(self, weights: Array) -> int:
        """A token is in the nucleus if all likelier ones together have less than `top_p`.

        One that is drawn from outside rules out all that are no likelier, and the draw is repeated
        among the rest. So each round halves the weight that is left outside, on average.
        """
        limit, tokens = self._top_p * weights.sum(), None
        while True:
            drawn = self._draw(weights)
            likelier = np.flatnonzero(weights > weights[drawn])
            weights = weights[likelier]
            if not len(weights) or weights.sum() < limit:
                return drawn if tokens is None else int(tokens[drawn])
            tokens = likelier if tokens is None else tokens[likelier]
