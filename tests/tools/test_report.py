"""The page of `--html`: what it holds, and what a browser makes of it."""

import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from selenium.webdriver import ActionChains, Keys

import tilefit
from support.browser import Page, chromium
from support.models import Net
from tilefit.artifact.notes import encode_note, read_note
from tilefit.cli import main as cli
from tilefit.ir.evaluation import TYPICAL_EXTENTS, evaluate
from tilefit.tools.report.page import module_page

GPU = "vulkan:rdna3"
HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror=window.hacked=1>",
    "<!--<script>",
    "'\"`${window.hacked=1}$title&amp;\\",
    "one\u2028two",
]
CONTROL = """func.func private @twice(%v: tensor<4xf32>) -> tensor<4xf32> {
  %w = arith.addf %v, %v : tensor<4xf32>
  return %w : tensor<4xf32>
}
func.func @main(%x: tensor<4xf32>, %n: index, %c: i1) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %e = tensor.empty() : tensor<4xf32>
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> (tensor<4xf32>) {
    %u = scf.if %c -> (tensor<4xf32>) {
      %a = arith.subf %t, %e : tensor<4xf32>
      scf.yield %a : tensor<4xf32>
    } else {
      %b = func.call @twice(%t) : (tensor<4xf32>) -> tensor<4xf32>
      scf.yield %b : tensor<4xf32>
    }
    scf.yield %u : tensor<4xf32>
  }
  return %r : tensor<4xf32>
}"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Runs a command on a model, and gives the report that the page holds."""
    monkeypatch.chdir(tmp_path)

    def run(model, *flags, command="inspect", name="model", status=0):
        content = model.encode() if isinstance(model, str) else model
        Path(name).write_bytes(content if isinstance(content, bytes) else model.SerializeToString())
        assert cli.main([command, name, "--html", "page.html", *flags]) == status
        if status == 0:
            return json.loads(re.search(r'json">(.*?)</script>', Path("page.html").read_text())[1])

    return run


@pytest.fixture(scope="module")
def driver():
    with chromium() as opened:
        yield opened


@pytest.fixture
def visit(driver):
    yield lambda: Page(driver, Path("page.html"))
    assert driver.get_log("browser") == []


def layers(rows=8):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input("x", (rows, 64)), net.weights(64, 64)))
    second = net.Softmax(net.MatMul(hidden, net.weights(64, 64)))
    return net.model(net.MatMul(net.Concat(second, hidden, axis=1), net.weights(128, 32)))


def edges(sheet):
    titles = [box["title"] for box in sheet["boxes"]]
    return {(titles[source], titles[target], type_) for source, target, type_, _ in sheet["edges"]}


def marks(report):
    boxes = (box for sheet in report["sheets"] for box in sheet["boxes"])
    return {
        (box["title"], words, bool(why)) for box in boxes for words, why in box.get("marks", ())
    }


@pytest.mark.parametrize("rows", [8, "n"])
def test_the_note_agrees_with_the_launches(rows):
    contents = tilefit.compile(layers(rows), GPU)._contents
    (graph,), (entry,) = read_note(contents, "dataflow"), contents.header.entries
    blocks, uses = graph["blocks"], {}
    for n, (launch, dispatch) in enumerate(zip(graph["launches"], entry.dispatches, strict=True)):
        own = {graph["tensors"][tensor][3] for tensor in launch[2]} - {None}
        places = [place.position for place in dispatch.arguments if place.region == "arena"]
        assert launch[0] == dispatch.kernel
        assert {blocks[b][0] for b in own} == {evaluate(x, TYPICAL_EXTENTS) for x in places}
        for block in own:
            uses.setdefault(block, []).append(n)
    assert len(blocks) > 1 and {type(n) for block in blocks for n in block} == {int}
    assert [block[2:] for block in blocks] == [(x[0], x[-1] + 1) for _, x in sorted(uses.items())]
    for a, b in itertools.combinations(blocks, 2):
        assert a[0] + a[1] <= b[0] or b[0] + b[1] <= a[0] or a[3] <= b[2] or b[3] <= a[2]
    assert max(x[0] + x[1] for x in blocks) == evaluate(entry.arena_bytes, TYPICAL_EXTENTS)


def test_the_note_holds_no_path_and_is_checked(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    contents = tilefit.compile(tmp_path / "m.onnx", GPU)._contents
    assert contents.notes["dataflow"] == tilefit.compile(layers(), GPU)._contents.notes["dataflow"]
    with pytest.raises(tilefit.Error, match="makes no sense"):
        module_page(replace(contents, notes={"dataflow": encode_note([{}])}), "m")


@pytest.mark.slow
def test_a_module_in_the_browser(write, visit):
    contents = tilefit.compile(layers("n"), GPU, limits={"shared": 16384})._contents
    write(layers("n"), "--target", GPU, "--limit", "shared=16384")
    page, kernels = visit(), contents.header.kernels
    assert len(page.texts(".box.kernel")) == sum(kernel.launches for kernel in kernels)
    shared = max(kernel.shared_bytes for kernel in kernels)
    assert page.texts("#overview .budget")[:2] == [
        f"shared {shared:,} of 16,384 B",
        "registers unknown",
    ]
    filled = page.run("""const fill = document.querySelector(".budget i");
        return fill.offsetWidth / fill.parentElement.offsetWidth""")
    assert filled == pytest.approx(shared / 16384, abs=0.02)
    (graph,) = read_note(contents, "dataflow")
    assert page.run("return document.querySelectorAll('#arena title').length") == len(
        graph["blocks"]
    )
    live = max(sum(x[1] for x in graph["blocks"] if x[2] <= n < x[3]) for n in range(20))
    assert re.search(f"at most {live:,} B .* typical sizes", page.texts("#arena h2")[0])
    assert "MatMul n0 Relu n1" in page.find("relu")
    page.type(Keys.ESCAPE)
    assert page.run("return document.getElementById('details').hidden")
    page.click(".box.hit")
    assert kernels[0].plan in page.texts("#details")[0]


@pytest.mark.slow
def test_benchmark_adds_the_profile(write, visit, capsys):
    report = write(layers(), "--profile", command="benchmark")
    table = re.findall(r"^(\w+_\d+) +([\d.]+) +([\d.]+%)", capsys.readouterr().out, re.MULTILINE)
    timings = [kernel["timing"] for kernel in report["kernels"] if kernel["launches"]]
    assert 0 < sum(timing["share"] for timing in timings) < 1  # the rest is control and Python
    rows = [row.split() for row in visit().texts(".kernel-row:has(.time)")]
    assert table and [(row[0], row[-4], row[-1]) for row in rows] == table
    write(layers(), "--html", "model", command="benchmark", status=2)


@pytest.mark.slow
def test_a_modules_loops_and_branches(write):
    sheets = write(CONTROL, "--target", GPU)["sheets"]
    assert [x["title"] for x in sheets] == [
        "main", "repeat: body", "branch: then", "branch: otherwise"
    ]  # fmt: skip
    assert {("x", "repeat", "4xf32"), ("c", "repeat", "i1")} <= edges(sheets[0])
    assert ["arith.addf", "line 2"] in sheets[3]["boxes"][1]["ops"]


@pytest.mark.slow
def test_mlir_marks_uninitialised_reads_inside_regions(write, visit, capsys):
    report = write(CONTROL)
    assert capsys.readouterr().err.count("warning") == 1
    assert marks(report) == {
        ("tensor.empty", "uninitialised", True),
        ("arith.subf", "uninitialised read", True),
        ("scf.if", "uninitialised read", False),
        ("scf.for", "uninitialised read", False),
    }
    body = next(sheet for sheet in report["sheets"] if sheet["title"] == "scf.for at line 9")
    assert len(body["edges"]) == 4 and edges(body) == {
        ("%t", "scf.if", "4xf32"),
        ("↑ %c", "scf.if", "i1"),
        ("↑ %e", "scf.if", "4xf32"),
        ("scf.if", "yield 0", "4xf32"),
    }
    page = visit()
    page.click(".finding:last-child")
    assert page.texts(".box.selected.marked") == ["arith.subf line 11 ⚠ uninitialised read"]
    assert "tensor.empty at line 8" in page.texts("#details .bad")[0]
    page.find("func.call")
    ActionChains(page.driver).double_click(
        page.driver.find_element("css selector", ".box.selected")
    ).perform()
    assert page.texts(".box.op") == ["arith.addf line 2"]


@pytest.mark.slow
def test_mlir_marks_each_reader_for_what_it_does(write):
    report = write("""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %e = tensor.empty() : tensor<4xf32>
      %z = arith.constant dense<0.0> : tensor<4xf32>
      %a = arith.addf %x, %e : tensor<4xf32>
      %b = arith.subf %a, %e : tensor<4xf32>
      %m = arith.mulf %e, %z : tensor<4xf32>
      %unused = arith.negf %e : tensor<4xf32>
      %c = linalg.copy ins(%b : tensor<4xf32>) outs(%e : tensor<4xf32>) -> tensor<4xf32>
      %r = arith.maximumf %c, %m : tensor<4xf32>
      return %r : tensor<4xf32>
    }""")
    assert marks(report) == {
        ("tensor.empty", "uninitialised", True),
        ("arith.addf", "uninitialised read", True),
        ("arith.subf", "uninitialised read", True),
        ("arith.mulf", "harmless uninitialised read", True),
    }


@pytest.mark.slow
def test_onnx_with_subgraphs_functions_and_unsupported_ops(write, capsys):
    def side(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [product], [op])], op, [], [result])

    net = Net()
    product = net.MatMul(net.Reshape(net.input("x", ("n", 6)), [-1, 3]), net.weights(3, 5))
    condition = net.input("c", (), bool)
    chosen = net.If(condition, then_branch=side("Neg"), else_branch=side("Abs"))
    model = net.model(net.Block(chosen, domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    inner = [helper.make_node("Mystery", ["a"], ["b"], domain="own")]
    model.functions.append(
        helper.make_function("own", "Block", ["a"], ["b"], inner, model.opset_import)
    )
    report = write(model, "--shape", "x=2x6")
    assert "Mystery" in report["refusal"] and "cannot be compiled" in capsys.readouterr().err
    assert marks(report) == {
        ("own.Mystery", "unsupported", True),
        ("own.Block", "unsupported", False),
    }
    main, *others = report["sheets"]
    assert {("Reshape", "MatMul", "4x3xf32"), ("MatMul", "If", "4x5xf32")} <= edges(main)
    assert [sheet["title"] for sheet in others] == ["Block", "If: else_branch", "If: then_branch"]
    assert main["boxes"][3]["constants"] == [["3x5xf32", "c1"]]


@pytest.mark.parametrize(
    "content",
    [b"", b"PK\x03\x04zip", layers().SerializeToString()[:900], CONTROL[:300], "module {\n}"],
    ids=["empty", "zip", "short onnx", "short mlir", "no function"],
)
def test_what_is_no_model_gets_no_page(write, content):
    write(content, status=2)
    assert not Path("page.html").exists()


def test_a_shape_must_name_an_input(write):
    write(layers(), "--shape", "y=1", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--target", GPU)])
def test_hostile_names_stay_text(write, visit, flags):
    net = Net()
    value = net.input(HOSTILE[0], (4, 4))
    for name in HOSTILE:
        value = net.MatMul(value, value)
        net.nodes[-1].name = name
    title = "<img src=x onerror=window.hacked=1>\udcff'\".onnx"
    write(net.model(value), *flags, name=title)
    page = visit()
    shown = page.run("""return JSON.stringify([document.querySelector("h1").textContent,
        ...[...document.querySelectorAll(".box")].map((box) => {
          box.click();
          return document.getElementById("details").textContent;
        })])""")
    heading, *details = json.loads(shown)
    assert heading == title
    assert all(any(name in text for text in details) for name in HOSTILE)
    page.find("onerror")
    assert page.run("return [window.hacked, document.images.length, document.scripts.length]") == [
        None, 0, 3
    ]  # fmt: skip


@pytest.mark.slow
def test_the_page_may_load_and_run_nothing_else(write, driver):
    write(layers())
    Path("other.js").write_text("window.hacked = 1")
    page = Page(driver, Path("page.html"))
    assert page.run("return performance.getEntriesByType('resource')") == []
    refused = driver.execute_async_script("""
        addEventListener("securitypolicyviolation", (event) => arguments[0](event.disposition));
        document.body.append(Object.assign(document.createElement("script"), { src: "other.js" }));
    """)
    assert refused == "enforce" and page.run("return window.hacked") is None
    driver.get_log("browser")


def deep(net, count):
    """Residual blocks, which all read one mask."""
    value, mask = net.input("x", (4,)), net.input("mask", (4,))
    while len(net.nodes) < count:
        left, right = net.Relu(net.Abs(value)), net.Neg(net.Mul(value, mask))
        value = net.Add(value, net.Sub(left, right))
    return value


def wide(net, count):
    source = net.input("x", (4,))
    return net.Sum(*(net.Neg(net.Abs(source)) for _ in range(count // 2)))


def tangled(net, count):
    values = [net.input("x", (4,))]
    for _ in range(count):
        values.append(net.Add(*(values[-n] for n in net.rng.integers(1, len(values) + 1, 2) % 40)))
    return values[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "count"), [(deep, 10_000), (wide, 2000), (tangled, 2000)])
def test_large_graphs(write, visit, shape, count):
    net = Net()
    write(net.model(net.Erf(shape(net, count))))
    page = visit()
    assert 5 < len(page.texts(".box")) < 500
    assert page.find("erf").startswith("Erf")
    assert f"n{count // 2}" in page.find(f"n{count // 2}").split()
    page.type("-" * 8)
    boxes = np.array(
        page.run("""return [...document.querySelectorAll(".box")]
            .map((box) => box.getBoundingClientRect())
            .map((r) => [r.left, r.top, r.right, r.bottom])""")
    )
    overlaps = (boxes[:, None, :2] < boxes[None, :, 2:]).all(-1)
    assert len(boxes) > 30 and (overlaps & overlaps.T).sum() == len(boxes)


@pytest.mark.slow
def test_every_edge_is_drawn_or_named(write, visit):
    net = Net()
    (sheet,) = write(net.model(deep(net, 120)))["sheets"]
    page = visit()
    drawn = page.run("""return view.bands.map((_, n) => view.ready(n))
        .flatMap((band) => band.paths.map(([edge]) => edge.number))""")
    assert len(sheet["starts"]) > 3 and sheet["far"]
    assert sorted([*set(drawn), *sheet["far"]]) == list(range(len(sheet["edges"])))
    assert "↑ mask 4xf32" in page.find("n116")
    before = page.run("return document.querySelector('.selected.box').getBoundingClientRect().y")
    graph = page.driver.find_element("id", "graph")
    ActionChains(page.driver).drag_and_drop_by_offset(graph, 0, 100).perform()
    after = page.run("return document.querySelector('.selected.box').getBoundingClientRect().y")
    assert after - before == pytest.approx(100, abs=2)
