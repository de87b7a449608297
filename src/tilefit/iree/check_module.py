"""Run each function of a module as a test, as iree-check-module does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np

from tilefit.errors import Error, InternalError
from tilefit.ir.dtypes import Array
from tilefit.ir.expectations import Expectation, expectation_of
from tilefit.iree.flags import Flag, Given, Ignored, Syntax
from tilefit.iree.loading import MODULE_FLAGS, Loaded, list_devices
from tilefit.iree.tensors import format_element, format_tensor
from tilefit.tools.calling import Call
from tilefit.tools.comparing import type_of
from tilefit.wording import counted, quote

_MOST_PRINTED = 64
_FLAGS = (
    Flag("expect_failure", "succeed only if a test fails"),
    Flag("gtest_filter=", "the tests to run, as in 'module.add*:*.sub-*.add_f16'"),
    Ignored("gtest_color= gtest_brief gtest_print_time"),
)
SYNTAX = Syntax("check-module", "", (*MODULE_FLAGS, *_FLAGS))


def _differing(check: Expectation, lhs: Array, rhs: Array) -> Array:
    if check.test == "expect_eq":  # by their bits
        bits = f"u{lhs.itemsize}"
        return np.asarray(lhs.view(bits) != rhs.view(bits))
    x, y = lhs.astype(np.float64), rhs.astype(np.float64)
    return np.asarray(~np.isclose(x, y, rtol=check.rtol, atol=check.atol, equal_nan=True))


def _problem(check: Expectation, operands: Sequence[Array]) -> str | None:
    if len(operands) == 1:
        holds = operands[0].all() != (check.test == "expect_false")
        return None if holds else f"the value is {format_tensor(operands[0], _MOST_PRINTED)}"
    lhs, rhs = operands
    if type_of(lhs) != type_of(rhs):
        return f"lhs is {type_of(lhs)}, and rhs is {type_of(rhs)}"
    if not (wrong := np.flatnonzero(_differing(check, lhs, rhs))).size:
        return None
    left, right = (format_element(x.flat[wrong[0]]) for x in operands)
    shown = (f"\n  {s}hs: {format_tensor(x, _MOST_PRINTED)}" for s, x in (("l", lhs), ("r", rhs)))
    return f"element {wrong[0]} is {left}, not {right}{''.join(shown)}"


def failures(call: Call) -> Iterator[str]:
    """Runs a test, and describes each check that fails."""
    try:
        results = call.run()
    except InternalError:
        raise
    except Error as error:
        yield str(error)
        return
    checks: dict[Expectation, list[Array]] = {}
    for port, result in zip(call.signature.outputs, results, strict=True):
        if check := expectation_of(port.name):
            checks.setdefault(check, []).append(np.asarray(result))
    for check, operands in checks.items():
        if problem := _problem(check, operands):
            yield f"line {check.line}: check.{check.test} fails: {problem}"


def _is_chosen(name: str, patterns: str) -> bool:
    def among(listed: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in listed.split(":"))

    wanted, _, unwanted = patterns.partition("-")
    return among(wanted or "*") and not among(unwanted)


def execute(given: Given) -> int:
    if list_devices(given):
        return 0
    loaded, tests = Loaded(given), {}
    for number, signature in enumerate(loaded.signatures):
        if _is_chosen(name := f"module.{signature.names[0]}", given.text("gtest_filter")):
            if signature.inputs or not all(expectation_of(x.name) for x in signature.outputs):
                raise Error(f"the test {quote(name)} must have no arguments and no results")
            tests[name] = number
    print(f"[==========] Running {counted(len(tests), 'test')} from 1 test suite.")
    failed = []
    for name, number in tests.items():
        print(f"[ RUN      ] {name}", flush=True)
        loaded.reset()
        if problems := list(failures(loaded.call(number, []))):
            failed.append(name)
        print(*problems, f"[{'  FAILED  ' if problems else '       OK '}] {name}", sep="\n")
    print(f"[  PASSED  ] {counted(len(tests) - len(failed), 'test')}.")
    if failed:
        print(f"[  FAILED  ] {counted(len(failed), 'test')}, listed below:")
        print(*(f"[  FAILED  ] {name}" for name in failed), sep="\n")
    if given.switch("expect_failure"):
        print("Test failed as expected" if failed else "Test passed but expected failure")
    return int(bool(failed) != given.switch("expect_failure"))
