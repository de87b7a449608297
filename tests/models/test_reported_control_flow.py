"""Programs with control flow, state and dynamic ranks, on the CPU and on a GPU."""

from dataclasses import replace

import pytest

from support.gpu import lavapipe
from support.onnx_cases import Verdict, judge, program_cases

ABSENT = pytest.param(None, id="none", marks=pytest.mark.skip("../shared/cases/programs is absent"))


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
@pytest.mark.parametrize("case", program_cases() or [ABSENT], ids=lambda case: case.name)
def test_a_case_is_right(case, target):
    device = None if target == "cpu" else lavapipe()
    assert judge(replace(case, target=target, device=device)) == Verdict("right")
