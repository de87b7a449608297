"""The shims, and whole scripts that are run through them."""

import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from iree_tools import CPU, ours
from support import Net

COMMANDS = Path(__file__).parents[2] / "shared" / "cases" / "budget" / "commands.txt"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a script with shims on PATH whose folder and Python both have awkward names."""
    monkeypatch.chdir(tmp_path)
    python = tmp_path / """it's "a" $python"""
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        export = ours("shims " + shlex.quote("""my "bin's" folder""")).out

    def run(script, status=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        done = subprocess.run(
            ["sh", "-ec", f"{export}OUT={shlex.quote(str(tmp_path))}\n{script}"], **options
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_the_tools_form_a_pipe(shell):
    net = Net()
    onnx.save(net.model(net.Mul(net.input("x", (2,)), [2.0, 3.0])), "a model.onnx")
    Path("numpy.py").write_text("raise SystemExit('the wrong numpy')")
    done = shell(
        f"iree-import-onnx 'a model.onnx' | iree-compile - {CPU}"
        "| iree-run-module --module=- '--input=2xf32=1 2'"
    )
    assert (done.stdout, done.stderr) == ("EXEC @net\nresult[0]: hal.buffer_view\n2xf32=2 6\n", "")


def test_a_module_is_not_written_to_a_terminal(shell):
    outer, inner = pty.openpty()
    with open(outer, "rb"), open(inner, "wb") as terminal:
        assert "name a file with -o" in shell("iree-compile m.mlir", 1, stdout=terminal).stderr


def test_only_our_own_shims_are_replaced(tmp_path):
    line = f"shims '{tmp_path}'"
    ours(line)
    ours(line)
    assert len(os.listdir(tmp_path)) == 4
    (tmp_path / "iree-compile").unlink()
    (tmp_path / "iree-run-module").write_text("the real one")
    assert "is not one of tilefit's shims" in ours(line, 1).err
    assert (tmp_path / "iree-run-module").read_text() == "the real one"
    assert not (tmp_path / "iree-compile").exists()


@pytest.mark.skipif(not COMMANDS.exists(), reason="the shared cases are absent")
def test_the_cpu_lines_of_users_scripts(shell):
    lines = [line for line in COMMANDS.read_text().splitlines() if line.startswith("iree-")]
    on_cpu = [line for line in lines if "=llvm-cpu" in line or "--device=local" in line]
    printed = shell("\n".join(on_cpu), cwd=COMMANDS.parent).stdout
    assert "[SUCCESS]" in printed
    assert "BM_forward/process_time/real_time" in printed
