"""Times one engine on one model, in a process of its own. Prints the figures as JSON.

Run as `python engine.py ENGINE MODEL INPUTS.npz OUTPUT.npy SECONDS`.
"""

from __future__ import annotations

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

THREADS = 2

Inputs = dict[str, Any]
Run = Callable[[Inputs], Any]


def tilefit(path: str) -> Run:
    import tilefit

    model = tilefit.load(path, threads=THREADS)
    return lambda inputs: model(**inputs)


def onnxruntime(path: str) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def openvino(path: str) -> Run:
    import openvino

    # Without the precision hint it would compute in bf16 on some CPUs.
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


def iree(path: str) -> Run:
    from iree import runtime

    runtime.flags.parse_flags(f"--task_topology_group_count={THREADS}")
    module = runtime.load_vm_flatbuffer_file(path, driver="local-task")
    return lambda inputs: module.main_graph(*inputs.values()).to_host()


ENGINES = {load.__name__: load for load in (tilefit, onnxruntime, openvino, iree)}


def main(engine: str, model: str, inputs_file: str, output_file: str, seconds: str) -> None:
    inputs = dict(np.load(inputs_file))
    run = ENGINES[engine](model)
    np.save(output_file, run(inputs))
    times: list[float] = []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    # Unlike getrusage, this does not inherit the parent's peak.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps({"seconds": statistics.median(times), "peak_bytes": int(peak) * 1024}))


if __name__ == "__main__":
    main(*sys.argv[1:])
