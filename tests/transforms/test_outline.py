"""Storing part of a body, where the call picks one of a stack of weights."""

import numpy as np
import pytest

from support.mlir import sample
from tilefit.ir.graph import constant
from tilefit.ir.index import Axis, Symbol
from tilefit.transforms.outline import Outliner

PICK, ROW, COLUMN = Symbol("pick"), Axis("row", 3), Axis("column", 4)
STACK, SHORTER = constant(sample(5, 3, 4)), constant(sample(2, 3))


def test_the_whole_stack_is_laid_out_when_compiling():
    outliner, axes = Outliner(), (COLUMN, ROW)
    read = outliner.laid_out(STACK[PICK, ROW, COLUMN], axes, axes)
    assert read.indices == (PICK, COLUMN, ROW) and not outliner.nodes
    np.testing.assert_array_equal(read.tensor.data, STACK.data.transpose(0, 2, 1))


@pytest.mark.parametrize(
    "other", [SHORTER[PICK, ROW], STACK[PICK + 1, 0, COLUMN]], ids=["shorter", "offset"]
)
def test_only_the_pick_is_stored_if_another_could_be_out_of_range(other):
    outliner, axes = Outliner(), (COLUMN, ROW)
    read = outliner.laid_out(STACK[PICK, ROW, COLUMN] * other, axes, axes)
    assert read.indices == axes
    assert [node.result for node in outliner.nodes] == [read.tensor]
