"""The extents for which a kernel is launched, where others serve the rest."""

from __future__ import annotations

from typing import NamedTuple

from tilefit.ir.index import COMPARISONS, Index


class Guard(NamedTuple):
    extent: Index
    least: int
    most: int | None

    @property
    def condition(self) -> Index:
        """1 where it holds, and 0 elsewhere."""
        reaches = COMPARISONS["ge"](self.extent, self.least)
        return reaches if self.most is None else reaches - COMPARISONS["gt"](self.extent, self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"{self.extent} >= {self.least}"
        relation = "=" if self.least == self.most else "<="
        return f"{self.extent} {relation} {self.most}"


def guards(extent: Index, few: int) -> tuple[Guard, Guard] | None:
    """For many and for a few, if the extent can be either. With none there is nothing to run."""
    both = Guard(extent, few + 1, None), Guard(extent, 1, few)
    step = extent.items[0][1] if not isinstance(extent, int) and len(extent.items) == 1 else 1
    return None if step > few or any(isinstance(x.condition, int) for x in both) else both
