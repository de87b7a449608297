"""The checks that other tests rely on can fail."""

import numpy as np
import pytest

from support.messages import assert_mentions
from support.models import assert_close


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e30])
def test_closeness_scales_with_the_expected_values(size):
    expected = np.float32([1, -0.5, 0, np.inf, np.nan]) * np.float32(size)
    assert_close([expected * np.float32(1 + 1e-5)], [expected])
    for wrong in (expected * np.float32(1.001), np.where(np.isfinite(expected), 0, expected)):
        with pytest.raises(AssertionError):
            assert_close([wrong], [expected])


def test_only_zeros_are_close_to_zeros():
    with pytest.raises(AssertionError):
        assert_close([np.float32([1e-30])], [np.float32([0])])


@pytest.mark.quick
@pytest.mark.parametrize("facts", [("limit", "needs"), (24,), ("1,0",), (4,), ("need",)])
def test_a_fact_is_mentioned_only_whole_and_in_its_place(facts):
    text = "it needs 1,024 B, and the limit is 4.5."
    assert_mentions(text, "needs", "1,024 B", 4.5)
    with pytest.raises(AssertionError):
        assert_mentions(text, *facts)
