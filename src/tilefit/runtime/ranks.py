"""Outputs whose rank is known only once a call has run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilefit.ir.control import RANK_OF, Function
from tilefit.runtime.control import Value

if TYPE_CHECKING:
    from tilefit.runtime.session import Program


def with_ranks(function: Function, program: Program) -> Program:
    """The program with its outputs as the caller sees them."""
    names, visible = function.output_names, len(function.visible_outputs)
    if visible == len(names):
        return program
    places = {name: place for place, name in enumerate(names)}
    ranks = [places.get(RANK_OF + name) for name in names[:visible]]

    def run(inputs: Sequence[Value], extents: Sequence[int], state: list[Value]) -> list[Value]:
        outputs = program(inputs, extents, state)
        pairs = zip(outputs, ranks, strict=False)
        return [x if at is None else _trimmed(x, outputs[at].shape[0]) for x, at in pairs]

    return run


def _trimmed(x: Value, rank: int) -> Value:
    shape = x.shape[len(x.shape) - rank :]
    return x.reshape(shape) if isinstance(x, np.ndarray) else x._reshaped(shape)
