"""What a build is told beyond its target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilefit.schedule.candidates import Candidate
from tilefit.schedule.nest import Nest
from tilefit.targets import Target


@dataclass(frozen=True)
class Steering:
    chip: Target  # the target before the user's limits
    tuned: Callable[[Nest], Candidate[Any] | None] = lambda nest: None  # a plan to try first
    explains: bool = True  # whether the notes tell of each kernel's choice and model
