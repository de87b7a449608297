"""docs/extending.md is true: each guide is applied to a copy of the package, and run."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilefit
from support import manual
from support.paths import ROOT
from tilefit.system import processor

_, *SECTIONS = re.split(r"^## ", (ROOT / "docs" / "extending.md").read_text(), flags=re.M)
GUIDES = dict(section.split("\n", 1) for section in SECTIONS)


def python(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(folder / "src")}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def patch(folder, diff):
    for hunk in diff.split("--- ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        path = folder / name.strip()
        assert path.read_text().count(old) == 1, f"{path.name} no longer has: {old}"
        path.write_text(path.read_text().replace(old, new))


def follow(title, folder):
    def command(words):
        return python(folder, "-m", *words)

    shutil.copytree(Path(tilefit.__file__).parent, folder / "src" / "tilefit")
    runners = {
        "python": lambda block: python(folder, "-c", block.text),
        "diff": lambda block: patch(folder, block.text),
        "console": lambda block: manual.replay(block.text, command),
    }
    manual.follow(GUIDES[title], folder, runners)


def check_run(folder, arguments, inputs, expected):
    for number, array in enumerate(inputs):
        np.save(folder / f"{number}.npy", array)
    given = [f"@{number}.npy" for number in range(len(inputs))]
    python(folder, "-m", "tilefit", "run", *arguments, "--input", *given, "--output", "@y.npy")
    np.testing.assert_allclose(np.load(folder / "y.npy"), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_adding_an_op(tmp_path):
    assert GUIDES["Add an op"].count("np.testing.assert_") == 3  # it checks its own values
    follow("Add an op", tmp_path)


@pytest.mark.slow
def test_adding_a_pass(tmp_path):
    follow("Add a pass", tmp_path)
    before, after = (
        next(tmp_path.glob(f"ir/graph0/*-{name}.txt")).read_text()
        for name in ("inline-views", "reciprocals")
    )
    assert "0.125" not in before and "0.125" in after


@pytest.mark.slow
def test_adding_a_chip(tmp_path):
    follow("Add a chip", tmp_path)
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((50, 64), (64, 45)))
    expected = a.astype(np.float64) @ b
    simulated = ["layer.mlir", "--target", "cuda:sm_87", "--device", "simulator"]
    check_run(tmp_path, simulated, [a, b], expected)
    if "avx" in processor.features():
        check_run(tmp_path, ["cpu.tfit"], [a, b], expected)


@pytest.mark.slow
def test_adding_a_front_end(tmp_path):
    follow("Add a front end", tmp_path)
    x, scale, bias = np.float32([[0.5, -1, 0.1], [0.31, -1.7, 2.9], [0.013, 0.27, 0.41]])
    check_run(tmp_path, ["gate.chain"], [x], np.vectorize(math.erf)(x * scale) + bias)
    assert '"title":"math.erf","subtitle":"line 3"' in (tmp_path / "gate.html").read_text()
    script = f"""if True:
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        from support.faults import in_pass, reproduce
        report = reproduce("compile gate.chain -o gate.tfit", in_pass("erf(", " * "))
        print(report.text, report.path.read_text())
        report.path.unlink()
        report.path.parent.rmdir()
    """
    shown = python(tmp_path, "-c", script)
    assert "saved 2 ops" in shown and "math.erf %v2 : tensor<3xf32>" in shown
    assert "arith.addf" not in shown and "0.31" not in shown


@pytest.mark.slow
def test_adding_a_schedule(tmp_path):
    follow("Add a schedule", tmp_path)
    x = np.random.default_rng(0).standard_normal((3, 4999), np.float32)
    check_run(tmp_path, ["tanh.mlir"], [x], np.tanh(x))
