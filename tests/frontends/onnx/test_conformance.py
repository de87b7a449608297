"""All of ONNX's node cases, all reports, and a seeded sample of the torch-onnx suite."""

import os
import random
import runpy
from dataclasses import replace

import numpy as np
import pytest

from support.onnx_cases import Verdict, judge, node_cases, onnx_ops_cases, report_cases
from support.onnx_suites import is_expected, listed_failures
from support.paths import ROOT
from tilefit.tools.comparing import Tolerance

SEED, SAMPLE = int(os.environ.get("TILEFIT_SAMPLE_SEED", 0)), 40
PARTS = 32  # so that processes can share the node cases out


def assert_right_or_listed(cases):
    listed = listed_failures()
    verdicts = {case.name: judge(case) for case in cases}
    assert {name: v for name, v in verdicts.items() if not is_expected(name, v, listed)} == {}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_node_cases(part):
    size = -(-len(node_cases()) // PARTS)  # neighbours have most of their code in common
    assert_right_or_listed(node_cases()[part * size : (part + 1) * size])


@pytest.mark.slow
def test_each_listed_failure_names_a_case():
    names = {case.name for case in node_cases()}
    assert len(names) > 2000
    assert {name for name in listed_failures() if name.startswith("node/")} <= names


def test_a_listed_case_that_passes_is_a_failure():
    listed = {"node/test_abs": "refused: no reason"}
    assert is_expected("node/test_abs", Verdict("refused"), listed)
    assert not is_expected("node/test_abs", Verdict("right"), listed)
    assert not is_expected("node/test_add", Verdict("refused"), listed)


@pytest.mark.slow
def test_a_sample_of_the_torch_onnx_cases():
    cases = onnx_ops_cases() or pytest.skip("../shared is absent")
    assert_right_or_listed(random.Random(SEED).sample(cases, SAMPLE))


@pytest.mark.parametrize("case", report_cases(), ids=lambda case: case.name)
def test_a_reported_case(case):
    assert_right_or_listed([case])


@pytest.mark.slow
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
