"""What a build is told beyond its target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilefit.compiler.build import Job
from tilefit.schedule.nest import Nest
from tilefit.schedule.plan import Candidate
from tilefit.targets import Target


@dataclass(frozen=True)
class Steering:
    chip: Target  # the target before the user's limits
    tuned: Callable[[Nest], Candidate[Any] | None] = lambda nest: None  # a plan to try first
    review: Callable[[Iterable[Job]], None] = lambda jobs: None  # once the module is complete
    explains: bool = True  # whether the notes tell of each kernel's choice and model
    # Whether the parts of a nest with several results should be kernels of their own.
    prefers: Callable[[Sequence[Nest], Nest], bool] = lambda parts, whole: False
