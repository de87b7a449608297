"""Branches and loops. Their bodies are built as other steps are, and then moved into a subgraph."""

import numpy as np
import onnx
from onnx import helper

from support.random_graphs.arrays import BOOL, I64, code_of
from support.random_graphs.builder import need
from support.random_graphs.elementwise import binary, unary
from support.random_graphs.layers import softmax
from support.random_graphs.movement import concat, slice_


def _body(g, x, steps):
    """The nodes and their result. Outside, only the inputs and constants that they add are seen."""
    start, y = len(g.net.nodes), x
    for _ in range(g.pick(1, 2)):
        y = g.pick(*steps)(g, y)
    need((y.dtype, y.rank) == (x.dtype, x.rank))
    nodes = g.net.nodes[start:]
    g.net.retire(start)
    return nodes, y


def _port(name, dtype, rank):
    return helper.make_tensor_value_info(name, code_of(dtype), [None] * rank)


def branch(g, x):
    if x.rank and g.chance(0.4):
        condition = g.Greater(g.Gather(g.Shape(x), g.axis(x)), g.pick(1, 3))
    else:
        condition = g.operand((), BOOL, constant_chance=0.2)
    sides = [_body(g, x, [unary, binary, binary, softmax, slice_, concat]) for _ in range(2)]
    then, otherwise = (
        helper.make_graph(nodes, "side", [], [onnx.ValueInfoProto(name=y)]) for nodes, y in sides
    )
    name = g.net.If(str(condition), then_branch=then, else_branch=otherwise)
    taken = [sides[not holds][1].arrays[call] for call, holds in enumerate(condition.arrays)]
    return g.register(name, taken)


def loop(g, x):
    count = g.made((), lambda _: np.array(g.pick(0, 1, 2, 3, 3), I64))
    carried = g.register(f"carried{g.net.node_count}", x.arrays)
    nodes, y = _body(g, carried, [unary, binary, binary, softmax, concat])
    results = []
    for call, rounds in enumerate(count.arrays):
        known = g.at_call(call)
        for _ in range(rounds):
            for node in nodes:
                known.update(zip(node.output, g.evaluate(node, known), strict=True))
            known[carried] = known[y]
        results.append(known[carried])
    ports = [_port(f"{carried}_round", I64, 0), _port(f"{carried}_more", BOOL, 0)]
    more = helper.make_node("Identity", [ports[1].name], [f"{carried}_again"])
    inputs = [*ports, _port(carried, x.dtype, x.rank)]
    outputs = [_port(more.output[0], BOOL, 0), _port(y, x.dtype, x.rank)]
    body = helper.make_graph([*nodes, more], "body", inputs, outputs)
    return g.register(g.net.Loop(str(count), "", str(x), body=body), results)
