"""One width of panel for each weight, so that all products with it share one packed copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tilefit.ir.address import points
from tilefit.ir.evaluation import estimate
from tilefit.ir.patterns.accesses import is_constant, main_load
from tilefit.ir.patterns.contraction import Contraction
from tilefit.schedule.cpu.cost import panel_width
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.originals import Originals
from tilefit.transforms.share_layouts import root_of

_FEWEST_ELEMENTS = 4096


class PanelWidths:
    def __init__(self, target: CpuTarget, originals: Originals) -> None:
        self._target, self._originals = target, originals
        self._wishes: defaultdict[Hashable, set[tuple[int, int]]] = defaultdict(set)

    def choose(self, found: Contraction, group: int) -> int:
        """The product with the most rows decides, of those that have asked so far.

        One instruction takes `group` elements of the reduction.
        """
        width, access = panel_width(found, group, self._target), main_load(found.rhs)
        if access is None or not is_constant(found.rhs):
            return width
        if estimate(access.tensor.size) < _FEWEST_ELEMENTS:
            return width
        sizes = points(found.batch), points(found.columns), points(found.total.axes), group
        wishes = self._wishes[self._originals.of(root_of(access.tensor)), found.total.dtype, sizes]
        wishes.add((points(found.rows), width))
        return max(wishes)[1]

    @property
    def have_differed(self) -> bool:
        """If so, packing again gives each weight one width."""
        return any(len({width for _, width in x}) > 1 for x in self._wishes.values())
