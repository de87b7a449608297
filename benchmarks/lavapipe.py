"""Compares tilefit with IREE on lavapipe.

`run.py --vulkan` starts this inside an environment that has both.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from engine import onnxruntime
from iree import runtime
from measure import HERE, TOLERANCE, TOOLS, distance, print_table, run
from parts import IREE_TARGETS

import tilefit
from tilefit.runtime.devices import list_devices
from tilefit.tools.timing import time_calls

OPERATORS = {
    "matmul": """(float[16384,512] x, float[512,512] w, float[512] b) => (float[16384,512] y) {
        y = Gemm <transB = 1> (x, w, b) }""",
    "attention": """(float[8,1024,64] q, float[8,64,1024] k, float[8,1024,64] v)
        => (float[8,1024,64] y) { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }""",
}
MODELS = ["mobilenet_v2", "resnet50", "minilm"]


def prepare(name: str, cache: Path) -> Path:
    """The path of the case's files, without their suffixes."""
    base = cache / name
    if name in OPERATORS:
        header = '<ir_version: 8, opset_import: ["" : 17]> main_graph'
        model = onnx.parser.parse_model(f"{header} {OPERATORS[name]}")
        shapes = {
            x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input
        }
        random = np.random.default_rng(0)
        np.savez(base, **{x: random.standard_normal(s, np.float32) for x, s in shapes.items()})
        onnx.save(model, f"{base}.onnx")
    elif not base.with_suffix(".onnx").exists():
        run(sys.executable, HERE / "models.py", name, cache)
    return base


def compile_both(base: Path) -> bool:
    """Whether IREE could too."""
    target, text = "vulkan:lavapipe", Path(f"{base}.gpu.mlir")
    run(TOOLS / "tilefit", "compile", f"{base}.onnx", "--target", target, "-o", f"{base}.gpu.tfit")
    run(TOOLS / "iree-import-onnx", f"{base}.onnx", "-o", text)
    command = [TOOLS / "iree-compile", text, *IREE_TARGETS[target], "-o", f"{base}.gpu.vmfb"]
    failed = subprocess.run(command, capture_output=True, check=False).returncode
    text.unlink()
    return not failed


def iree_answer(base: Path, inputs: dict[str, Any]) -> Any:
    """By its command line, since its Python binding cannot fetch a result from lavapipe."""
    flags = [f"--module={base}.gpu.vmfb", "--device=vulkan", "--function=main_graph"]
    with tempfile.TemporaryDirectory() as folder:
        for number, array in enumerate(inputs.values()):
            np.save(f"{folder}/{number}.npy", array)
            flags.append(f"--input=@{folder}/{number}.npy")
        run(TOOLS / "iree-run-module", *flags, f"--output=@{folder}/answer.npy")
        return np.load(f"{folder}/answer.npy")


def compare_runs(base: Path, device: int, rounds: int) -> tuple[list[object], float]:
    inputs = dict(np.load(f"{base}.npz"))
    expected = onnxruntime(f"{base}.onnx")(inputs)[0]
    iree_compiled = compile_both(base)
    model = tilefit.load(f"{base}.gpu.tfit", f"vulkan:{device}")
    calls: list[Callable[[], Any]] = [lambda: model(**inputs)]
    errors = [distance(calls[0](), expected)]
    if iree_compiled:
        module = runtime.load_vm_flatbuffer_file(f"{base}.gpu.vmfb", driver="vulkan")
        calls.append(lambda: module.main_graph(*inputs.values()))
        calls[1]()
        errors.append(distance(iree_answer(base, inputs), expected))
    turns = [[time_calls(call) for call in calls] for _ in range(rounds)]
    ours, *theirs = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
    against = (
        [f"{theirs[0]:.0f}", f"{theirs[0] / ours:.1f}x"] if theirs else ["does not compile", ""]
    )
    return [base.name, f"{ours:.0f}", *against, " and ".join(f"{e:.0e}" for e in errors)], errors[0]


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks/run.py --vulkan", description=__doc__)
    parser.add_argument("cache", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--cases", nargs="+", choices=[*OPERATORS, *MODELS], default=[*OPERATORS, *MODELS]
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets")
    options = parser.parse_args()
    names = list_devices("vulkan")
    if len(names) != 1 or not names[0].startswith("llvmpipe"):
        sys.exit("lavapipe must be the only Vulkan device; see scripts/install-vulkan")
    results = [
        compare_runs(prepare(name, options.cache), 0, options.rounds) for name in options.cases
    ]
    print_table("Case | tilefit, ms | IREE | Speed-up | Errors", [row for row, _ in results])
    return int(not all(error <= TOLERANCE for _, error in results))


if __name__ == "__main__":
    sys.exit(main())
