"""The small models in `../shared/cases/values`, each of which once gave a wrong value or none."""

from dataclasses import replace

import pytest

from support.gpu import lavapipe
from support.onnx_cases import Verdict, judge, value_cases

ABSENT = pytest.param(None, id="none", marks=pytest.mark.skip("../shared/cases/values is absent"))


@pytest.mark.parametrize("target", ["cpu", "vulkan:lavapipe"])
@pytest.mark.parametrize("case", value_cases() or [ABSENT], ids=lambda case: case.name)
def test_a_case_is_right(case, target):
    device = None if target == "cpu" else lavapipe()
    assert judge(replace(case, target=target, device=device)) == Verdict("right")
