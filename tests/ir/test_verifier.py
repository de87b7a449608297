"""Each verifier catches planted faults."""

from dataclasses import replace

import pytest

from tilefit.errors import InternalError
from tilefit.ir.dtypes import F32, I32
from tilefit.ir.graph import Compute, Graph, Tensor
from tilefit.ir.index import Axis
from tilefit.ir.kernel import Assign, Buffer, For, Kernel, Read, Register, Write
from tilefit.ir.program import Entry, Launch, Place, Program
from tilefit.ir.scalar import Apply, const
from tilefit.ir.verifier import verify_graph, verify_kernel, verify_program

X, Y, ROW = Tensor(F32, (4,)), Tensor(F32, (4,)), Axis("i0", 4)
NODE = Compute(Y, (ROW,), (ROW,), X[ROW] + 1, ())
OUT, TILE, SUM = Buffer("out", F32), Buffer("tile", F32, 16), Register("sum", F32, 8)
ZERO = const(0, F32)


def graph(node):
    return Graph((X,), (Y,), [node])


def kernel(*body):
    return Kernel("k", (OUT,), (TILE,), Axis("task", 2), list(body), 0, "", False)


def program(*places):
    entry = Entry((), 0, (Y,), (), 64)
    copy = replace(kernel(), parameters=(OUT, Buffer("in0", F32)))
    return Program(entry, [Launch(copy, places, ())])


def test_valid_ir_passes():
    assert verify_graph(graph(NODE)) is None
    assert verify_kernel(kernel(Assign(SUM, ZERO), Write(Read(TILE, 8, 8, None), SUM))) is None
    assert verify_program(program(Place("output", 0), Place("weights", 0))) is None


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"body": Tensor(F32, (4,))[ROW]}, "undefined use"),
        ({"body": X[Axis("j", 4)]}, "unbound axis"),
        ({"body": X[ROW + 4]}, "always out of range"),
        ({"body": const(0, I32)}, "result's type"),
        ({"body": Apply("add", (X[ROW], const(1, I32)), F32)}, "mixes types"),
        ({"indices": (0,)}, "several points write one element"),
        ({"base": X}, "a base has another use"),
    ],
)
def test_graph_faults(change, rule):
    with pytest.raises(InternalError, match=rule):
        verify_graph(graph(replace(NODE, **change)))


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ([Write(Read(TILE, 9, 8, None), ZERO)], "beyond scratch"),
        ([For(ROW, 0, 4, [Assign(SUM, ZERO)]), Write(Read(OUT, 0, 8, None), SUM)], "scope"),
        ([Assign(SUM, Read(OUT, 0, 4, None))], "changes the width"),
        ([Assign(SUM, X[0])], "a graph term in a kernel"),
    ],
)
def test_kernel_faults(body, rule):
    with pytest.raises(InternalError, match=rule):
        verify_kernel(kernel(*body))


@pytest.mark.parametrize(
    ("places", "rule"),
    [
        ((Place("output", 0), Place("arena", 0)), "read before write"),
        ((Place("weights", 0), Place("weights", 0)), "read-only"),
        ((Place("output", 1), Place("weights", 0)), "no such output"),
        ((Place("arena", 128), Place("weights", 0)), "beyond the arena"),
    ],
)
def test_program_faults(places, rule):
    with pytest.raises(InternalError, match=rule):
        verify_program(program(*places))
