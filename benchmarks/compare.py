"""Compares tilefit with its peers: answers, speed, peak memory and compile time.

`run.py` starts this inside an environment that has them all.
"""

from __future__ import annotations

import argparse
import compileall
import json
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import jax_models
import language_models
import programs
from measure import TOOLS, run
from models import MODELS
from parts import EXTRA_PARTS, INT8_MODELS, OTHER_MODELS, PARTS, Bench, Figures
from summary import draw_chart, print_summary

import tilefit


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run.py", description=__doc__.splitlines()[0])
    add, extra = parser.add_argument, ", ".join(EXTRA_PARTS)
    add("cache", type=Path, help=argparse.SUPPRESS)
    add(
        "--parts",
        nargs="*",
        choices=[*PARTS, *EXTRA_PARTS],
        default=list(PARTS),
        help=f"the default is all but {extra}",
    )
    add(
        "--models",
        nargs="+",
        choices=[
            *MODELS,
            *OTHER_MODELS,
            *INT8_MODELS,
            *programs.MODELS,
            *language_models.MODELS,
            *jax_models.MODELS,
        ],
        help="measure only these",
    )
    add("--rounds", type=int, default=5, help="turns that each engine gets")
    add("--seconds", type=float, default=0.4, help="length of a turn")
    add("--target", default="cpu", help="what tilefit compiles for; the peers use the whole CPU")
    add("--precise", action="store_true", help="compile with --precise")
    add("--iree", action="store_true", help="also time IREE's code, which is slow")
    add("--keep", type=Path, metavar="FILE.json", help="add the figures to those of earlier runs")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups")
    add("--here", action="store_true", help="use this Python as it is, and install nothing")
    return parser.parse_args()


def main() -> int:
    options = _options()
    # As pip does for the peers. An editable install may have no bytecode.
    compileall.compile_dir(Path(tilefit.__file__).parent, quiet=1)
    print(re.findall(r"device cpu.*", run(TOOLS / "tilefit", "targets"))[0])
    print(", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "openvino", "iree-base-compiler")))
    results: dict[str, Figures] = {}
    if options.keep and options.keep.exists():
        results = json.loads(options.keep.read_text())
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        bench = Bench(options, Path(folder))
        for part in options.parts:
            if figures := (PARTS | EXTRA_PARTS)[part](bench):
                results[part] = results.get(part, {}) | figures
            if options.keep:
                options.keep.write_text(json.dumps(results, indent=1))
    print_summary(results)
    if options.chart:
        draw_chart(results, options.chart)
    if bench.wrong:
        print(f"\nToo far from ONNX Runtime's answer: {', '.join(bench.wrong)}", file=sys.stderr)
    return int(bool(bench.wrong))


if __name__ == "__main__":
    sys.exit(main())
