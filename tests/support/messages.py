"""Checks that a message gives the facts that a user needs, whatever its wording."""

import re


def assert_mentions(text, *facts):
    """Each stands in the text, in this order, and not as a part of a longer word or number."""
    pattern = ".*".join(rf"(?<!\w)(?<!\d[.,]){re.escape(str(x))}(?!\w|[.,]\d)" for x in facts)
    assert re.search(pattern, str(text), re.S), f"{facts} are not all in:\n{text}"
