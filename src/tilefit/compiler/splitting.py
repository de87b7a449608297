"""Takes apart the kernels that no plan makes fit, a step at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tilefit.compiler.build import OverLimitError
from tilefit.compiler.scheduled import Step, origins_of
from tilefit.errors import Location
from tilefit.transforms.fuse import Fusion

# The most ops in each part. The first step only gives each result a kernel of its own.
_STEPS = (Fusion().ops, 10, 0)


class UnfitError(Exception):
    """Every launch of the kernels that are over a limit."""

    def __init__(self, launches: Sequence[tuple[Step, OverLimitError]]) -> None:
        self.launches = launches


class Splits:
    """They are kept by the source's ops, which last from one compilation to the next."""

    def __init__(self) -> None:
        self.caps: dict[Location, int] = {}
        self._causes: dict[Location, str] = {}

    def add(self, unfit: UnfitError) -> None:
        """Raises the error of a kernel that has no parts left."""
        before = dict(self.caps)
        for step, error in unfit.launches:
            origins = origins_of(step.nodes)
            now = max((before.get(x, _STEPS[0] + 1) for x in origins), default=0)
            steps = _STEPS if len(step.nodes) > 1 else _STEPS[1:]
            smaller = [most for most in steps if most < now]
            if not smaller:
                raise error from None
            for origin in origins:
                self.caps[origin] = min(self.caps.get(origin, smaller[0]), smaller[0])
                self._causes.setdefault(origin, str(error))

    def cause(self, step: Step) -> str | None:
        return next(filter(None, map(self._causes.get, origins_of(step.nodes))), None)
