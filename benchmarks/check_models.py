"""Checks whole models: their distance from ONNX Runtime, and whether they compile for GPUs.

`zoo.py` exports the models that the cache lacks. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from run import CACHE
from zoo import MODELS

import tilefit

GPUS = ("vulkan:rdna3", "cuda:sm_80", "rocm:gfx942")
Feed = dict[str, Any]
Run = Callable[[Feed], Sequence[Any]]


def _distance(ours: Any, theirs: Any) -> float:
    """The largest difference, over the largest expected value. Integers must be equal."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    if np.array_equal(ours, theirs):
        return 0.0
    if theirs.dtype.kind != "f":
        return np.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max() / np.abs(theirs).max(), nan=np.inf))


def _generate(run: Run, feed: Feed, tokens: int) -> Iterator[Sequence[Any]]:
    """Greedy decoding, in which each engine reads its own tokens and its own cache."""
    pasts = [name for name in feed if name.startswith("past")]
    for _ in range(tokens if pasts else 1):
        outputs = run(feed)
        yield outputs
        if pasts:
            feed = feed | dict(zip(pasts, outputs[1:], strict=True))
            feed["input_ids"] = outputs[0][:, -1:].argmax(-1)
            feed["attention_mask"] = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), "edge")


def compare(path: Path, target: str, tokens: int) -> float:
    """The worst over all outputs of all the model's inputs, which differ in their shapes."""
    model = tilefit.load(tilefit.compile(path, target), threads=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)

    def ours(feed: Feed) -> Sequence[Any]:
        outputs = model(**feed)
        return outputs if isinstance(outputs, tuple) else [outputs]

    distances = []
    for file in sorted(path.parent.glob(f"{path.stem}.*.npz")):
        runs = ours, lambda feed: session.run(None, feed)
        for step in zip(*(_generate(r, dict(np.load(file)), tokens) for r in runs), strict=True):
            distances += [_distance(*pair) for pair in zip(*step, strict=True)]
    return max(distances)


def flaws(path: Path, target: str, attentions: int) -> list[str]:
    kernels = tilefit.compile(path, target)._contents.header.kernels
    found = [f"{k.name} is a fallback" for k in kernels if k.fallback]
    found += [f"{k.name} spills" for k in kernels if k.spill_bytes]
    fused = sum(k.launches for k in kernels if k.name.startswith("attention"))
    if fused < attentions:
        found.append(f"only {fused} of {attentions} attentions are fused")
    return found


def check(path: Path, options: argparse.Namespace) -> bool:
    entry = MODELS[path.stem]
    distance = compare(path, options.target, options.tokens)
    passed = distance <= entry.tolerance
    print(f"{path.stem}: {distance:.1e} on {options.target}{'' if passed else ', too far'}")
    for target in options.gpus:
        start = time.process_time()
        found = flaws(path, target, entry.attentions)
        seconds = time.process_time() - start  # without LLVM's worker processes
        print(f"  {target}: {'; '.join(found) or 'compiles'} ({seconds:.0f} s)", flush=True)
        passed &= not found
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--target", default="cpu", help="where the models run")
    parser.add_argument("--gpus", nargs="*", default=GPUS, help="what they are compiled for too")
    parser.add_argument("--tokens", type=int, default=50, help="how many a decoder generates")
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--python", default=sys.executable, help="one with torch and transformers")
    options = parser.parse_args()
    folder = options.cache / "zoo"
    if missing := [name for name in options.models if not (folder / f"{name}.onnx").exists()]:
        script = Path(__file__).with_name("zoo.py")
        subprocess.run([options.python, script, folder, *missing], check=True)
    failures = 0
    for name in options.models:
        try:
            failures += not check(folder / f"{name}.onnx", options)
        except tilefit.Error as error:
            print(f"{name}: {error}")
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
