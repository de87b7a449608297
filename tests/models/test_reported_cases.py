"""Small reported models, on the CPU and on a GPU.

The programs have control flow, state and dynamic ranks. The others each once gave a wrong value.
"""

from dataclasses import replace

import pytest

from support.gpu import lavapipe
from support.onnx_cases import Verdict, judge, program_cases, value_cases

CASES = [*program_cases(), *value_cases()]
ABSENT = pytest.param(None, id="none", marks=pytest.mark.skip("../shared/cases is absent"))


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
@pytest.mark.parametrize("case", CASES or [ABSENT], ids=lambda case: case.name)
def test_a_case_is_right(case, target):
    device = None if target == "cpu" else lavapipe()
    assert judge(replace(case, target=target, device=device)) == Verdict("right")
