"""A seeded sample of the public suites, and all reports. `onnx_suites.py` runs them whole."""

import os
import random
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx_cases import SUITES, judge, node_cases, report_cases
from onnx_suites import is_expected, listed_failures

from tilefit.tools.suite.layouts import Tolerance

ROOT = Path(__file__).resolve().parents[1]
SEED, PARTS, CASES_IN_A_PART = int(os.environ.get("TILEFIT_SAMPLE_SEED", 0)), 4, 10


def assert_right_or_listed(cases):
    listed = listed_failures()
    verdicts = {case.name: judge(case) for case in cases}
    assert {name: v for name, v in verdicts.items() if not is_expected(name, v, listed)} == {}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("suite", ["node", "onnx_ops"])
def test_a_sample(suite, part):
    cases = SUITES[suite]() or pytest.skip("../shared is absent")
    assert_right_or_listed(random.Random(SEED).sample(cases, PARTS * CASES_IN_A_PART)[part::PARTS])


@pytest.mark.parametrize("case", report_cases(), ids=lambda case: case.name)
def test_a_reported_case(case):
    assert_right_or_listed([case])


def test_the_judge_tells_failures_apart():
    case = next(case for case in node_cases() if case.name == "node/test_abs")
    inputs, (expected,) = case.values()
    assert judge(case).kind == "right"
    for other in (expected * 1.01, expected[0], expected.astype(np.float64)):
        assert judge(replace(case, values=lambda other=other: (inputs, [other]))).kind == "wrong"
    off = np.where(expected == expected.min(), expected + np.spacing(expected.max()), expected)
    exacting = replace(case, values=lambda: (inputs, [off]), tolerance=Tolerance(0, 0))
    assert judge(exacting).kind == "inexact"
    assert judge(replace(case, source=b"no model")).kind == "refused"
    assert judge(replace(case, values=lambda: 1 / 0)).kind == "crashed"


def test_the_table_of_operators_is_current():
    script = runpy.run_path(str(ROOT / "scripts/operator_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/operator_table.py"
