"""`inspect`, `debug`, `tune` and reproducers, on models that loop and keep state."""

import json
import re
import tempfile

import numpy as np
import onnx
import pytest

import tilefit
from support.control_flow import loop
from support.faults import DEVICES, has, in_schedule, plant, reproduce
from support.models import as_list, assert_close, kernels, onnx_runtime
from support.stateful import CONTROL, OVERWRITING, program
from tilefit.cli.main import main
from tilefit.compiler import pipeline

WEIGHTS = (np.random.default_rng(0).standard_normal((200, 200)) / 14).astype(np.float32)
RECURRENT = loop(
    "(int64 n, float[9, 200] x, float[9, p] past) => (float[9, 200] y, float[9, t] present)",
    "x, past",
    "float[9, 200] h, float[9, k] log",
    ("y, present", "float[9, 200] h2, float[9, l] log2"),
    "s = MatMul (h, w) [squash] h2 = Erf (s) log2 = Concat <axis = 1> (log, h2)",
    w=WEIGHTS,
)
STATE = ["--state", "past=present"]
INPUTS = ["--input", "i64=3", "9x200xf32=0.5"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    onnx.save(RECURRENT, "m.onnx")
    for name, text in {"control": CONTROL, "overwriting": OVERWRITING}.items():
        (tmp_path / f"{name}.mlir").write_text(text)
    (tmp_path / "cache.mlir").write_text(program("insert_slice in a loop", "f16"))


@pytest.mark.parametrize("target", ["cpu", "rocm:gfx942"])
def test_inspect_shows_globals_and_gives_each_kernel_as_a_model(target, tmp_path, capsys):
    assert main(["compile", "cache.mlir", "--target", target, "-o", "m.tfit"]) == 0
    capsys.readouterr()
    assert main(["inspect", "m.tfit", "--json", "--verify", "--html", "page.html"]) == 0
    report, page = json.loads(capsys.readouterr().out), (tmp_path / "page.html").read_text()
    assert "@cache" in [port["name"] for port in report["functions"][1]["state"]]
    assert "state @cache" in page and "repeat" in page
    (name,) = (x["name"] for x in report["kernels"] if x["name"].startswith("ordered"))
    assert main(["inspect", "m.tfit", "--kernel", name, "--reproducer", "kernel.mlir"]) == 0
    rows, new = np.zeros((128, 3), np.float16), np.float16([[1, 2, 3]])
    assert tilefit.load(tilefit.compile("kernel.mlir"))(rows, [15], new)[5].tolist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_debug_follows_rounds_and_state(device, monkeypatch, capsys):
    flags = DEVICES[device]
    assert main(["debug", "control.mlir", "--input", "2x1xf32=3", "i64=5", "i32=30", *flags]) == 0
    words = ["debug", "cache.mlir", "--input", "2x1x3xf16=2", "1xi64=7", *flags]
    assert main(words) == 0
    words = ["debug", "m.onnx", *STATE, *INPUTS, "9x2xf32=1", *flags]
    assert main(words) == 0
    plant(monkeypatch, "squash", lambda nest: nest.body * 1.01)
    capsys.readouterr()
    assert main(words) == 1
    assert "Erf 'squash'" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_tune_times_the_kernels_of_a_loop(capsys):
    assert main(["tune", "m.onnx", *STATE, *INPUTS, "--time", "30", "-o", "t.json"]) == 0
    assert re.search("candidate plans for [1-9]", capsys.readouterr().out)
    module = tilefit.compile("m.onnx", state={"past": "present"}, tuning="t.json")
    inputs = [np.array(2), WEIGHTS[:9]]
    expected = onnx_runtime(RECURRENT, [*inputs, WEIGHTS[:9, :0]])[:1]
    assert kernels(module)
    assert_close(as_list(tilefit.load(module)(*inputs)), expected)


def with_state(patch):
    def broken(unit, real=pipeline.donate):
        assert not unit.state, "planted"
        return real(unit)

    patch.setattr(pipeline, "donate", broken)


@pytest.mark.parametrize(
    ("model", "most_ops"),
    [
        ("m.onnx --state past=present", 2),
        ("control.mlir", 1),
        ("overwriting.mlir", 1),
        ("control.mlir --state limit=result1", 1),
    ],
)
def test_a_reproducer_keeps_the_state_that_its_fault_needs(model, most_ops):
    assert reproduce(f"compile {model} -o m.tfit", with_state).ops <= most_ops


def test_a_reproducer_drops_the_state_that_its_fault_does_not_need():
    report = reproduce(
        "compile m.onnx --state past=present -o m.tfit", in_schedule(lambda x: has(x.body, "erf"))
    )
    assert report.ops == 1 and "--state" not in report.command
