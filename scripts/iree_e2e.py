"""Runs the files of IREE's tests/e2e on a target, and prints those that fail and a tally."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path

from tilefit.api import compile_quietly
from tilefit.compiler.request import Request
from tilefit.frontends.options import ImportOptions
from tilefit.iree.check_module import failures
from tilefit.runtime.loading import open_module
from tilefit.runtime.parameters import Parameters
from tilefit.tools.calling import Call


def problems(path: Path, target: str, device: str | None) -> list[str]:
    contents = compile_quietly(Request(path, target, {}, ImportOptions()))
    module = open_module(contents, device, None, False, Parameters())
    return [
        f"@{signature.names[0]}: {problem}"
        for number, signature in enumerate(contents.header.signatures)
        for problem in failures(Call(module, number, []))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="files, or folders of them")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device", help="such as simulator")
    parser.add_argument("--passed", type=Path, help="a list of files to skip, which it extends")
    parser.add_argument("--verbose", action="store_true", help="print each failure in full")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found = (sorted(path.rglob("*.mlir")) if path.is_dir() else [path] for path in options.paths)
    files, failed = [file.resolve() for each in found for file in each], 0
    with options.passed.open("a+") if options.passed else tempfile.TemporaryFile("w+") as log:
        log.seek(0)
        passed = log.read().splitlines()
        for file in (file for file in files if str(file) not in passed):
            try:
                wrong = problems(file, options.target, options.device)
            except Exception as error:
                wrong = [f"{type(error).__name__}: {error}".replace(str(file), "")]
            if wrong:
                text = "\n".join(wrong) if options.verbose else " ".join(wrong[0].split())[:240]
                print(f"{file.parent.name}/{file.name}: {text}", flush=True)
                failed += 1
            else:
                print(file, file=log, flush=True)
    print(f"{len(files) - failed} of {len(files)} files pass")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
