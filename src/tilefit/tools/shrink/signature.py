"""What makes two faults the same one."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

from tilefit import errors
from tilefit.errors import InternalError

_PACKAGE = str(Path(errors.__file__).parent)
_MOST_WORDS = 8


def signature(fault: BaseException) -> tuple[object, ...]:
    """The type of its first cause, and the last of our lines that this passed."""
    while isinstance(fault, InternalError) and (cause := fault.__cause__ or _restated(fault)):
        fault = cause
    lines = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(fault.__traceback__)]
    ours = [place for place in lines if place[0].startswith(_PACKAGE)]
    # One line of a verifier reports many rules. Words with digits name sizes, types and kernels.
    message = str(fault.args[0]) if isinstance(fault, InternalError) and fault.args else ""
    words = [word for word in message.split() if not re.search(r"\d", word)]
    return type(fault), tuple(ours[-1:]), tuple(words[:_MOST_WORDS])


def _restated(fault: InternalError) -> InternalError | None:
    return fault.__context__ if isinstance(fault.__context__, InternalError) else None
