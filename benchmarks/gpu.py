"""Checks tilefit on a GPU, and times it against PyTorch: `python benchmarks/gpu.py [--help]`.

It needs a PyTorch for that GPU, transformers and diffusers. The exit status is 1 if a case fails.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

try:
    import torch
except ImportError:
    sys.exit("this needs PyTorch, in its build for your GPU: see docs/guides/gpus.md")
import gpu_cases
from models import Example, to_onnx

import tilefit
from tilefit.runtime import devices
from tilefit.tools.timing import sample_for, time_calls, time_on_device

TESTS = Path(__file__).resolve().parents[1] / "tests"
# How far an answer may be from PyTorch's in f32, over the largest value.
TYPES = {"f16": (torch.float16, 2e-2), "f32": (torch.float32, 1e-3)}
WARM_UP_CALLS = 3  # cuDNN picks its algorithms, and tilefit builds its graph
HEADING = "Case | Type | tilefit, ms | Its kernels | PyTorch | Speed-up | Error | PyTorch's error"


class Figures(NamedTuple):
    seconds: float
    kernel_seconds: float | None
    their_seconds: float
    error: float
    their_error: float


def driver_settings() -> dict[str, str]:
    """If PyTorch brings its own HIP, tensors can only be shared through that one."""
    home = Path(torch.__file__).parent
    return {"ROCM_PATH": str(home)} if (home / "lib/libamdhip64.so").exists() else {}


def conforms(options: argparse.Namespace) -> bool:
    chosen = {"TILEFIT_TARGET": options.target, "TILEFIT_DEVICE": options.device}
    command = [sys.executable, "-m", "support.onnx_suites", options.conformance]
    environment = os.environ | driver_settings() | chosen
    return subprocess.run(command, cwd=TESTS, env=environment, check=False).returncode == 0


def compare(example: Example, dtype: torch.dtype, options: argparse.Namespace) -> Figures:
    place, (model, named) = options.torch_device, example
    named = {k: x.to(place, dtype if x.is_floating_point() else x.dtype) for k, x in named.items()}
    # From the same rounded weights and inputs, so that only the arithmetic differs.
    model = model.eval().to(place, dtype).float()
    expected = model(*(x.float() if x.is_floating_point() else x for x in named.values()))
    model.to(dtype)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's
        to_onnx(model, named, Path(folder, "model.onnx"))
        module = tilefit.compile(Path(folder, "model.onnx"), options.target)
    gpu_cases.use_fused_attention(model)
    compiled = tilefit.load(module, options.device, keep_on_device=True)["main"]
    is_shared = place != "cpu" and not options.device.startswith("vulkan")
    our_inputs = list(named.values())
    if not is_shared:
        our_inputs = [compiled._module.keep(x.cpu().numpy()) for x in our_inputs]

    def ours() -> Any:
        return compiled(*our_inputs)

    def theirs() -> Any:
        result = model(*named.values())
        if place != "cpu":
            torch.cuda.synchronize()
        return result

    def distance(answer: Any) -> float:
        return float((answer.to(expected) - expected).abs().max() / expected.abs().max())

    for _ in range(WARM_UP_CALLS):
        ours(), theirs()
    our_times, their_times = [], []
    for _ in range(options.rounds):
        our_times += sample_for(options.seconds, partial(time_on_device, compiled._module, ours))
        their_times += sample_for(options.seconds, partial(time_calls, theirs))
    answer = torch.from_dlpack(ours()) if is_shared else torch.from_numpy(ours().numpy())
    on_device = [each.device for each in our_times if each.device is not None]
    return Figures(
        statistics.median(each.wall for each in our_times),
        statistics.median(on_device) if on_device else None,
        statistics.median(their_times),
        distance(answer),
        distance(theirs()),
    )


def benchmark(options: argparse.Namespace) -> bool:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"\n| {HEADING} |\n" + "|---" * (HEADING.count("|") + 1) + "|")
    ratios: dict[str, list[float]] = {name: [] for name in options.types}
    failures = []
    for name, build in gpu_cases.cases(tiny=options.tiny).items():
        for type_name in options.types if re.search(options.cases, name) else ():
            dtype, tolerance = TYPES[type_name]
            torch.manual_seed(0)
            try:
                with torch.no_grad():
                    figures = compare(build(), dtype, options)
            except (tilefit.Error, ImportError, OSError, torch.OutOfMemoryError) as error:
                failures.append(f"{name} in {type_name}: {error}")
                continue
            ratios[type_name].append(figures.their_seconds / figures.seconds)
            times = ["-" if each is None else f"{each * 1e3:.4g}" for each in figures[:3]]
            errors = [f"{each:.0e}" for each in figures[3:]]
            row = [name, type_name, *times, f"{ratios[type_name][-1]:.2f}x", *errors]
            print(f"| {' | '.join(row)} |", flush=True)
            if not figures.error <= tolerance:
                failures.append(f"{name} in {type_name}: the error is over {tolerance}")
    for type_name, values in ratios.items():
        if values:
            mean = statistics.geometric_mean(values)
            print(f"| geometric mean | {type_name} | | | | {mean:.2f}x | | |")
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks/gpu.py", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", default="rocm" if torch.version.hip else "cuda", help="as `tilefit run` takes")
    add("--target", help="by default, that of the first device of the kind")
    add("--only", choices=["conformance", "benchmark"])
    add("--conformance", default="", metavar="REGEX", help="check only such cases")
    add("--cases", default="", metavar="REGEX", help="time only such cases")
    add("--types", nargs="+", choices=list(TYPES), default=list(TYPES))
    add("--rounds", type=int, default=5, help="turns that each side gets")
    add("--seconds", type=float, default=0.2, help="length of a turn")
    add("--tiny", action="store_true", help="time small operators only, to try the set-up")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    kind, _, number = options.device.partition(":")
    options.target = options.target or kind
    number = "0" if kind == "vulkan" else number or "0"
    options.torch_device = f"cuda:{number}" if torch.cuda.is_available() else "cpu"
    try:
        with mock.patch.dict(os.environ, driver_settings()):
            name = devices.open_device(options.device).name
    except tilefit.Error as error:
        parser.exit(2, f"error: {error}\n")
    theirs = "the CPU, so the ratios say nothing of GPU libraries"
    if options.torch_device != "cpu":
        torch.cuda.set_device(options.torch_device)
        theirs = torch.cuda.get_device_name()
    print(f"tilefit {tilefit.__version__} on {name}; PyTorch {torch.__version__} on {theirs}")
    sys.stdout.flush()
    steps = {"conformance": conforms, "benchmark": benchmark}
    passed = [step(options) for name, step in steps.items() if options.only in (None, name)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
