"""Each instruction set: run where it can be, emulated where not, and refused where it cannot."""

import platform
import re
import subprocess
import sys

import numpy as np
import pytest
from models.test_dynamic_shapes import encoder
from schedule.cpu.test_schedules import mixed_model

import tilefit
from support.arm_harness import run_on_arm
from support.models import Net, assert_close, onnx_runtime, tool
from support.random_graphs import RandomGraph
from tilefit.backends.cpu.codegen import assemble, llvm_module
from tilefit.backends.cpu.link import link
from tilefit.backends.cpu.objects import read_object
from tilefit.errors import InternalError
from tilefit.runtime import host
from tilefit.targets.cpu import TARGETS

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates an older x86 CPU")


@pytest.mark.parametrize("build", [encoder, mixed_model])
def test_aarch64(build, tmp_path):
    net, result = build()
    model, inputs = net.model(result), net.feed(batch=3, length=37, n=5)
    results = run_on_arm(tilefit.compile(model, "cpu:aarch64"), inputs, tmp_path)
    assert_close(results, onnx_runtime(model, inputs))


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_random_graphs_on_aarch64(seed, tmp_path):
    graph = RandomGraph(seed)
    model, inputs = graph.net.model(*graph.outputs), graph.net.feed(**graph.sizes)
    results = run_on_arm(tilefit.compile(model, "cpu:aarch64"), inputs, tmp_path)
    assert_close(results, onnx_runtime(model, inputs), 1e-4)


@on_x86
@pytest.mark.parametrize(("target", "status"), [("cpu:x86-64-v2", 0), ("cpu:x86-64-v3", 2)])
def test_a_cpu_without_avx(target, status, tmp_path):
    net, result = mixed_model()
    model, inputs = net.model(result), net.feed(n=2)
    tilefit.compile(model, target).save(tmp_path / "m.tfit")
    np.save(tmp_path / "x.npy", inputs[0])
    np.save(tmp_path / "y.npy", onnx_runtime(model, inputs)[0])
    plain_blas = "OPENBLAS_CORETYPE=Nehalem"  # or NumPy may pick kernels that this CPU lacks
    emulator = [
        tool("qemu-x86_64"),
        "-cpu",
        "Nehalem",
        "-E",
        plain_blas,
        sys.executable,
        "-m",
        "tilefit",
    ]
    command = [*emulator, "run", "m.tfit", "--input", "@x.npy", "--expect", "@y.npy"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert ("this CPU lacks avx, avx2, fma" in done.stderr) == bool(status)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_loads_exactly_where_it_runs(name):
    net, result = encoder()
    model, inputs = net.model(result), net.feed(batch=2, length=21)
    module = tilefit.compile(model, name, limits={"stack": 2048})
    assert max(kernel.stack_bytes for kernel in module._contents.header.kernels) <= 2048
    if host.runs(TARGETS[name]):
        assert_close([tilefit.load(module)(*inputs)], onnx_runtime(model, inputs))
    else:
        with pytest.raises(tilefit.Error, match=f"the module is for {re.escape(name)}, and this"):
            tilefit.load(module)


def function_with_stack(size, target, body="store volatile i8 1, ptr %array"):
    text = f"define hidden void @f() #0 {{\n%array = alloca [{size} x i8]\n{body}\nret void\n}}"
    return read_object(
        assemble(llvm_module(f"{text}\ndeclare hidden void @g()", target), target).result()
    )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("size", [100, 40_000])
def test_stack_frames_are_read_from_the_binary(name, size):
    assert size <= function_with_stack(size, TARGETS[name]).frames["f"] <= size + 32


def test_an_undefined_symbol_is_caught_before_it_is_called():
    with pytest.raises(InternalError, match="calls g, which nothing defines"):
        link([function_with_stack(8, host.best_target(), "call void @g()")])


def test_a_fault_in_llvm_ends_only_its_worker():
    target = host.best_target()
    for _ in range(9):
        with pytest.raises(InternalError, match="LLVM stopped"):
            assemble("this is no IR", target).result()
    assert function_with_stack(64, target).frames["f"] >= 64


def test_a_relative_of_a_listed_chip_compiles_without_the_device():
    net = Net()
    model = net.model(net.MatMul(net.input("x", (20, 32)), net.weights(32, 24)))
    module, inputs = tilefit.compile(model, "rocm:gfx1151"), net.feed()
    assert all(b"amdhsa--gfx1151" in code for code in module._contents.objects.values())
    assert_close([tilefit.load(module, "simulator")(*inputs)], onnx_runtime(model, inputs))
