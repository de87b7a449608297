"""Programs that import `onnxruntime`, and get tilefit."""

import subprocess
import sys

import onnxruntime  # noqa: F401  (the real one)
import pytest

import tilefit
import tilefit.onnxruntime as ort

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.transformers.io_binding_helper import TypeHelper
import neighbour

def engine():
    return onnxruntime.get_build_info().split()[0]

if __name__ == "__main__":
    assert InferenceSession is onnxruntime.InferenceSession
    assert Fail is onnxruntime.capi._pybind_state.Fail
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert importlib.metadata.metadata("onnxruntime")["Summary"].startswith("tilefit")
    assert importlib.util.find_spec("onnxruntime.quantization") is None
    assert not {"onnx", "llvmlite", "rich", "torch"} & sys.modules.keys()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(engine(), pool.apply_async(engine).get(60), *sys.argv[1:])
    print(TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__)
    sys.exit(3)
"""


def run(*words, **options):
    command = [sys.executable, "-m", "tilefit.onnxruntime", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.slow
def test_a_script_and_its_children_get_tilefit(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    done = run(tmp_path / "program.py", "-m", "--help")
    assert (done.stdout, done.returncode) == ("tilefit tilefit -m --help\nfloat64\n", 3), (
        done.stderr
    )


@pytest.mark.slow
def test_a_module_and_a_missing_program(tmp_path):
    (tmp_path / "app.py").write_text("import onnxruntime, sys; print(onnxruntime, sys.argv[1:])")
    done = run("-m", "app", "-x", cwd=tmp_path)
    assert "'tilefit.onnxruntime'" in done.stdout and "['-x']" in done.stdout
    done = run("missing.py", cwd=tmp_path)
    assert done.returncode == 2 and "missing.py" in done.stderr and "Traceback" not in done.stderr


def test_it_is_too_late_once_the_real_one_is_imported():
    with pytest.raises(tilefit.Error, match="imported already"):
        ort.install()
