"""The benchmark, in one command: `python benchmarks/run.py [--vulkan] [--here] [--help]`.

It keeps its own environment and the exported models in a cache outside the checkout.
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilefit" / "benchmarks"
PEERS = ["onnxruntime", "iree-base-compiler", "iree-base-runtime"]
EXPORTERS = ["torch==2.13.0", "transformers", "diffusers", "onnxscript"]
# llama-cpp-python builds llama.cpp for this machine, which takes some minutes.
FOR_LANGUAGE = ["llama-cpp-python", "onnxruntime-genai", "onnx-ir", "gguf"]


def _own_python() -> Path:
    python, ready = CACHE / "venv/bin/python", CACHE / "venv/ready"

    def install(*arguments: str) -> None:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)

    if not ready.exists():
        print(f"setting up {CACHE}", file=sys.stderr)
        venv.create(CACHE / "venv", with_pip=True)
        install(*PEERS, *EXPORTERS)
        install("--no-deps", "openvino", "torch-mlir")  # without telemetry, or another torch
        ready.touch()
    if "language" in sys.argv:
        install(*FOR_LANGUAGE)
    if "jax" in sys.argv:
        install("jax")
    install(f"{HERE.parent}[vulkan,generate]", "matplotlib")  # the checkout as it is now
    return python


def main() -> int:
    CACHE.mkdir(parents=True, exist_ok=True)
    python = Path(sys.executable) if "--here" in sys.argv else _own_python()
    script = "lavapipe.py" if "--vulkan" in sys.argv else "compare.py"
    command = [
        python,
        HERE / script,
        CACHE,
        *(x for x in sys.argv[1:] if x not in ("--vulkan", "--here")),
    ]
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
