"""`--iree-hal-dump-executable-*-to`."""

import os
from pathlib import Path

import onnx
import pytest

from support.iree_tools import CPU, ours
from support.models import Net
from tilefit.artifact.file import read_module

DUMP = "--iree-hal-dump-executable"


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    net = Net()
    product = net.MatMul(net.input("x", (4, 8)), net.weights(8, 16))
    onnx.save(net.model(net.Softmax(product)), tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)


def compiled(flags):
    assert not ours(f"compile m.onnx -o m.vmfb {flags}").err
    contents = read_module(Path("m.vmfb"))
    return contents, [kernel.name for kernel in contents.header.kernels if kernel.launches]


@pytest.mark.parametrize(
    ("backend", "binary", "listing"),
    [
        (CPU, "o", "ll"),
        ("--iree-hal-target-backends=vulkan-spirv", "spv", "spv.txt"),
        ("--iree-hal-target-backends=rocm --iree-rocm-target=gfx942", "hsaco", "s"),
    ],
)
def test_all_files_go_to_one_folder_unless_a_kind_has_its_own(backend, binary, listing):
    contents, kernels = compiled(f"{backend} {DUMP}-files-to=all {DUMP}-binaries-to=own/binaries")
    assert len(kernels) == 2 and not list(Path("all").glob(f"*.{binary}"))
    for name in kernels:
        files = [f"module_{name}{end}" for end in (".mlir", "_benchmark.mlir", f".{listing}")]
        assert {*files, f"configured_module_{name}.mlir"} <= set(os.listdir("all"))
        content = Path(f"own/binaries/module_{name}.{binary}").read_bytes()
        assert content == contents.objects[f"{name}.{binary}"]
    assert Path("all/graph0/00-import.txt").is_file() and not Path("all/kernels").exists()


def test_each_benchmark_compiles_and_is_timed_on_its_own():
    _, kernels = compiled(f"{CPU} {DUMP}-benchmarks-to=b {DUMP}-configurations-to=c")
    assert sorted(os.listdir("b")) == sorted(f"module_{name}_benchmark.mlir" for name in kernels)
    for name in kernels:
        ours(f"compile c/configured_module_{name}.mlir {CPU} -o k.vmfb")
        ours(f"compile b/module_{name}_benchmark.mlir {CPU} -o k.vmfb")
        assert "BM_" in ours("benchmark-module --module=k.vmfb --benchmark_min_time=1x").out
