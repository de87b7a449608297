"""Runs public suites of models and judges their outputs.

    python -m support.onnx_suites [--suite node|onnx_ops|reports|values] [--record] [REGEX ...]

TILEFIT_TARGET and TILEFIT_DEVICE choose where they run. The exit status is 1 if a case is wrong or
crashes, or if its verdict is not the one in onnx_failures.txt, where right cases are left out.
"""

import argparse
import multiprocessing
import re
import sys
from collections import Counter
from pathlib import Path

from support.onnx_cases import SUITES, Verdict, judge

FAILURES = Path(__file__).with_name("onnx_failures.txt")
LISTED_KINDS = ("refused", "disputed", "inexact")
SECONDS_FOR_A_CASE = 600


def listed_failures():
    return dict(line.split(": ", 1) for line in FAILURES.read_text().splitlines())


def is_expected(name, verdict, listed):
    return verdict.kind == listed.get(name, "right").partition(":")[0]


def _work(cases, pipe):
    for case in cases:
        pipe.send(judge(case))


def verdicts(cases):
    """Each case with its verdict. They run in a child, so that a crash costs only one."""
    left = list(cases)
    while left:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_work, args=(left, writer))
        child.start()
        writer.close()
        try:
            while left and reader.poll(SECONDS_FOR_A_CASE):
                verdict = reader.recv()
                yield left.pop(0), verdict
        except EOFError:
            pass
        finally:
            child.join(2)
            child.kill()
            child.join()
        if left:
            yield left.pop(0), Verdict("crashed", f"the process hung or ended: {child.exitcode}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="run cases with such names")
    parser.add_argument("--suite", choices=SUITES, action="append")
    parser.add_argument("--record", action="store_true", help="update the list of failures")
    arguments = parser.parse_args()
    pattern, listed, status = re.compile("|".join(arguments.patterns)), listed_failures(), 0
    for suite in arguments.suite or SUITES:
        counts = Counter()
        for case, verdict in verdicts(c for c in SUITES[suite]() if pattern.search(c.name)):
            counts[verdict.kind] += 1
            if verdict.kind != "right":
                print(f"{verdict.kind:9}{case.name}: {verdict.reason}", flush=True)
            if arguments.record:
                listed.pop(case.name, None)
                listed |= {case.name: str(verdict)} if verdict.kind in LISTED_KINDS else {}
            status |= not is_expected(case.name, verdict, listed)
        kinds = ", ".join(f"{counts[kind]} {kind}" for kind in Verdict.KINDS)
        print(f"{suite}: {counts.total()} cases: {kinds}", flush=True)
    if arguments.record:
        FAILURES.write_text("".join(f"{name}: {why}\n" for name, why in sorted(listed.items())))
    return status


if __name__ == "__main__":
    sys.exit(main())
