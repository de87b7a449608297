"""Inputs for a call, where the user gives none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilefit.ir.dtypes import Array
from tilefit.ir.index import Index
from tilefit.ir.program import Port


def complete_inputs(ports: Sequence[Port], given: Sequence[Array]) -> list[Array]:
    """A dynamic extent is that of a given input, or else 1. Integers are 0 or 1: safe indices."""
    generator = np.random.default_rng(0)
    extents: dict[Index, int] = {}
    for port, array in zip(ports, given, strict=False):
        extents.update(zip(port.shape, array.shape, strict=False))
    inputs = list(given)
    for port in ports[len(inputs) :]:
        shape = tuple(n if isinstance(n, int) else extents.get(n, 1) for n in port.shape)
        values = (
            generator.standard_normal(shape)
            if port.dtype.is_float
            else generator.integers(2, size=shape)
        )
        inputs.append(np.asarray(values, port.dtype.numpy))
    return inputs
