"""Folders of cases, and a way to run `tilefit suite` with faults planted in its processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from support.models import Net

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)


def unary(path, op="Relu"):
    net = Net()
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(net.model(getattr(net, op)(net.input("x", (2, 3)))), path)
    return path


def data_set(folder, inputs, outputs, number=0):
    """Each is a mapping from names to arrays."""
    folder = folder / f"test_data_set_{number}"
    folder.mkdir(parents=True)
    for kind, arrays in (("input", inputs), ("output", outputs)):
        for n, (name, array) in enumerate(arrays.items()):
            onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{kind}_{n}.pb")


def planted(folder, code):
    """An environment whose Python processes all run `code` first."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "SUITE_TEST": str(folder)}


def start(*words, env=None):
    command = [sys.executable, "-m", "tilefit", *map(str, words)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True)


def tilefit(*words, env=None):
    process = start(*words, env=env)
    out, err = process.communicate(timeout=300)
    assert "Traceback" not in err
    return process.returncode, out + err


def records(path, target="cpu"):
    return {c["case"]: c for c in json.loads(path.read_text())["cases"] if c["target"] == target}


def outcomes(path, target="cpu"):
    return {
        name: (c["failure"], c["stage"]) if c["status"] == "failed" else c["status"]
        for name, c in records(path, target).items()
    }


def processes_of(env):
    mark, found = f"SUITE_TEST={env['SUITE_TEST']}\0".encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path.parent.name] * (mark in path.read_bytes())
    return found


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
