"""What each pass does to a small model, as printed IR.

A case is `golden/PASS.txt`, or `golden/PASS.VARIANT.txt`. Its head is written by hand: comments, a
target, and an ONNX graph whose inputs `w`, `w1`... become seeded constants. The graphs before and
after the pass follow, and `scripts/test tests/compiler/test_passes.py --refresh` writes them.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from onnx import numpy_helper

from support.control_flow import parsed
from support.models import Net, assert_close, onnx_runtime, read_for
from tilefit.compiler.passes import graph_passes
from tilefit.interpreter.evaluate import run_unit
from tilefit.ir.printer import format_graph
from tilefit.ir.verifier import verify_graph
from tilefit.targets import cpu, gpu

# These are the tables' rows, which know nothing of the host's caches or instructions.
TARGETS = cpu.TARGETS | gpu.TARGETS
CASES = sorted(Path(__file__).with_name("golden").glob("*.txt"))


def pass_of(case):
    return case.name.partition(".")[0]


def head_of(case):
    return case.read_text().partition("\n# ----")[0].rstrip() + "\n"


def model_and_inputs(head):
    model, net = parsed(re.sub("(?m)^target .*", "", head)), Net()
    model.opset_import.add(domain="com.microsoft", version=1)
    net.inputs, inputs = list(model.graph.input), []
    for port, array in zip(net.inputs, net.feed(), strict=True):
        if re.fullmatch(r"w\d*", port.name):
            model.graph.input.remove(port)
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
        else:
            inputs.append(array)
    return model, inputs


def around(name, graph, target):
    """The graph as the pass gets it, and as it leaves it."""
    for each, run in graph_passes(target).items():
        if each == name:
            return graph, run(graph)
        graph = run(graph)
    pytest.fail(f"{target.name} has no pass called {name}")


def test_each_pass_has_a_case():
    passes = {name for target in TARGETS.values() for name in graph_passes(target)}
    assert set(map(pass_of, CASES)) == passes, "the top of this file says how to add a case"


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_pass_gives_its_golden_graph(case, request):
    name, head = pass_of(case), head_of(case)
    model, inputs = model_and_inputs(head)
    target = TARGETS[re.search("(?m)^target (.*)", head)[1]]
    unit = read_for(model, target)
    before, after = around(name, unit.graphs[0], target)
    old, new = format_graph(before), format_graph(after)
    assert old != new, f"{name} leaves this case as it is"

    # These come first, so that a refresh cannot make a wrong graph the golden one.
    verify_graph(after)
    assert_close(run_unit(replace(unit, graphs=[after]), inputs), onnx_runtime(model, inputs))

    text = f"{head}\n# ---- before {name}\n{old}\n# ---- after {name}\n{new}"
    if request.config.getoption("--refresh"):
        case.write_text(text)
    assert text == case.read_text(), "if this is meant, run this file with --refresh"
