"""Compares tilefit with its peers: answers, speed, peak memory and compile time.

`run.py` starts this inside an environment that has them all.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from engine import THREADS
from models import MODELS

HERE, TOOLS = Path(__file__).parent, Path(sys.executable).parent
TOLERANCE = 1e-3
PUBLISHED = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
PUBLISHED_SIZES = [(1, 1), (1, 16), (1, 128), (3, 37), (8, 64), (2, 512)]
MLIR_FORMS = ("linalg", "torch", "raw")
IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
Figures = dict[str, dict[str, float]]  # by engine


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def timed(*command: object) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def compile_times(source: Path, base: Path, *, with_iree: bool) -> dict[str, float]:
    """Whole processes, best of two, taking turns."""
    ours, theirs = [], []
    for _ in range(2):
        ours.append(timed(TOOLS / "tilefit", "compile", source, "-o", f"{base}.tfit"))
        if with_iree:
            seconds = timed(TOOLS / "iree-import-onnx", source, "-o", f"{base}.mlir")
            compiling = (TOOLS / "iree-compile", f"{base}.mlir", *IREE_FLAGS, "-o", f"{base}.vmfb")
            theirs.append(seconds + timed(*compiling))
            Path(f"{base}.mlir").unlink()
    return {"tilefit": min(ours), "iree": min(theirs, default=np.nan)}


def distance(answer: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(answer - expected).max() / np.abs(expected).max())


def measure(files: dict[str, object], inputs: Path, rounds: int, seconds: float) -> Figures:
    """The engines take turns. A figure is the median over the rounds."""
    samples: dict[str, list[dict[str, float]]] = {engine: [] for engine in files}
    answers = {engine: inputs.with_suffix(f".{engine}.npy") for engine in files}
    for number in range(rounds):
        for engine, file in files.items():
            if engine != "iree" or number == 0:  # it is far behind, and slow to measure
                command = (HERE / "engine.py", engine, file, inputs, answers[engine], seconds)
                samples[engine].append(json.loads(run(sys.executable, *command)))
    expected = np.load(answers["onnxruntime"])
    return {
        engine: {
            **{key: statistics.median(each[key] for each in taken) for key in taken[0]},
            "error": distance(np.load(answers[engine]), expected),
        }
        for engine, taken in samples.items()
    }


def print_table(heading: str, rows: list[list[object]]) -> None:
    print(f"\n| {heading} |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def milliseconds(figures: Figures, engine: str) -> str:
    return f"{figures[engine]['seconds'] * 1e3:.4g}" if engine in figures else "-"


def compare_models(options: argparse.Namespace) -> list[float]:
    speeds, costs, ratios, errors = [], [], [], []
    for name in options.models:
        print(f"measuring {name}", file=sys.stderr)
        base = options.cache / name
        source = base.with_suffix(".onnx")
        if not source.exists():
            run(sys.executable, HERE / "models.py", name, options.cache)
        compiling = compile_times(source, base, with_iree=not options.no_iree)
        files = {"tilefit": f"{base}.tfit", "onnxruntime": source, "openvino": source}
        files |= {} if options.no_iree else {"iree": f"{base}.vmfb"}
        figures = measure(files, base.with_suffix(".npz"), options.rounds, options.seconds)
        best_peer = min(figures[peer]["seconds"] for peer in ("onnxruntime", "openvino"))
        ratios.append(best_peer / figures["tilefit"]["seconds"])
        errors.append(figures["tilefit"]["error"])
        times = [milliseconds(figures, e) for e in ("tilefit", "onnxruntime", "openvino", "iree")]
        speeds.append([name, *times, f"{ratios[-1]:.2f}x", f"{errors[-1]:.0e}"])
        peaks = [f"{figures[e]['peak_bytes'] / 1e6:.0f}" for e in ("tilefit", "onnxruntime")]
        seconds = [f"{each:.1f}" for each in compiling.values()]
        costs.append([name, *seconds, f"{compiling['iree'] / compiling['tilefit']:.1f}x", *peaks])
    speeds.append(["geometric mean", *[""] * 4, f"{statistics.geometric_mean(ratios):.2f}x", ""])
    print_table("Model | tilefit, ms | ONNX Runtime | OpenVINO | IREE | Speed-up | Error", speeds)
    print_table("Model | Compile, s | IREE | Speed-up | Peak memory, MB | ONNX Runtime", costs)
    return errors


def compare_forms(options: argparse.Namespace) -> list[float]:
    """Each model as MLIR, against its own ONNX form."""
    rows, errors = [], []
    for name in options.models:
        base, files = options.cache / name, {}
        for form in MLIR_FORMS:
            source = base.with_suffix(f".{form}.mlir")
            if not source.exists():
                run(sys.executable, HERE / "models.py", name, options.cache, form)
            files[form] = base.with_suffix(f".{form}.tfit")
            run(TOOLS / "tilefit", "compile", source, "-o", files[form])
        ratios, error = time_together(base, [base.with_suffix(".tfit"), *files.values()], options)
        errors.append(error)
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios), f"{error:.0e}"])
    print_table(f"Time over ONNX form's | {' | '.join(MLIR_FORMS)} | Error", rows)
    return errors


def time_together(
    base: Path, modules: list[Path], options: argparse.Namespace
) -> tuple[list[float], float]:
    """Modules share one thread pool, so they can take turns call by call in one process."""
    import tilefit

    inputs = list(np.load(base.with_suffix(".npz")).values())
    expected = np.load(base.with_suffix(".onnxruntime.npy"))
    models = [tilefit.load(module, threads=THREADS) for module in modules]
    error = max(distance(model(*inputs), expected) for model in models)
    turns: list[list[float]] = []
    while len(turns) < options.rounds or np.sum(turns) < options.rounds * options.seconds:
        turns.append([timeit.timeit(partial(model, *inputs), number=1) for model in models])
    times = np.array(turns)
    return list(np.median(times[:, 1:] / times[:, :1], axis=0)), error


def compare_published(options: argparse.Namespace) -> list[float]:
    """One module with dynamic extents, at several sizes."""
    from huggingface_hub import hf_hub_download

    source, base = Path(hf_hub_download(*PUBLISHED)), options.cache / "published"
    run(TOOLS / "tilefit", "compile", source, "-o", f"{base}.tfit")
    rows, errors, generator = [], [], np.random.default_rng(0)
    for batch, length in PUBLISHED_SIZES:
        ids = generator.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
        np.savez(base, input_ids=ids, attention_mask=mask.astype(np.int64), token_type_ids=ids * 0)
        files = {"tilefit": f"{base}.tfit", "onnxruntime": source}
        figures = measure(files, base.with_suffix(".npz"), options.rounds, options.seconds / 4)
        ratio = figures["onnxruntime"]["seconds"] / figures["tilefit"]["seconds"]
        errors.append(figures["tilefit"]["error"])
        times = [milliseconds(figures, engine) for engine in files]
        rows.append([f"{batch}x{length}", *times, f"{ratio:.2f}x", f"{errors[-1]:.0e}"])
    print_table("Batch x length | tilefit, ms | ONNX Runtime | Speed-up | Error", rows)
    return errors


def main() -> int:
    parser = argparse.ArgumentParser("benchmarks/run.py", description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each engine gets")
    parser.add_argument("--seconds", type=float, default=2.0, help="length of a turn")
    parser.add_argument("--no-iree", action="store_true", help="leave IREE out, to save time")
    parser.add_argument("--no-mlir", action="store_true", help="leave the MLIR forms out")
    options = parser.parse_args()
    print(run(TOOLS / "tilefit", "targets").splitlines()[-1])
    print(", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "openvino", "iree-base-compiler")))
    errors = compare_models(options) + compare_published(options)
    errors += [] if options.no_mlir else compare_forms(options)
    if not all(error <= TOLERANCE for error in errors):
        print(f"\nAn answer is further than {TOLERANCE} from ONNX Runtime's.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
