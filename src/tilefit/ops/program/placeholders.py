"""Leaves state as it was where the result that should replace it is only a placeholder."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tilefit.ir.control import Block, Branch
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Symbol
from tilefit.ir.names import as_declared
from tilefit.ops.program.cut import OpenBlock


@dataclass(frozen=True)
class Placeholders:
    """`old` is the state's input. `fixed` are the extents of the other inputs."""

    old: Tensor
    fixed: Collection[Index]
    fresh: Callable[[], Symbol]

    def _is_one(self, tensor: Tensor) -> bool:
        """No call could take it as state. Exporters give one where a branch changes nothing."""
        pairs = zip(self.old.shape, tensor.shape, strict=True)
        return any(
            m == 0 != n and (isinstance(n, int) or as_declared(n) in self.fixed) for n, m in pairs
        )

    def without(self, block: Block, tensor: Tensor) -> Tensor:
        """The tensor, but the old state wherever that would be a placeholder."""
        assert isinstance(block, OpenBlock)
        if self._is_one(tensor):
            return self.old
        branches = (step for step in block.steps if isinstance(step, Branch))
        if not (branch := next((each for each in branches if tensor in each.results), None)):
            return tensor
        sides = branch.then, branch.otherwise
        given = [side.results[branch.results.index(tensor)] for side in sides]
        new = list(map(self.without, sides, given))
        if new == given:
            return tensor
        extents = zip(new[0].shape, new[1].shape, strict=True)
        result = Tensor(tensor.dtype, tuple(n if n == m else self.fresh() for n, m in extents))
        then, otherwise = (
            replace(side, results=(*side.results, x)) for side, x in zip(sides, new, strict=True)
        )
        wider = Branch(branch.condition, then, otherwise, (*branch.results, result))
        block.steps[block.steps.index(branch)] = wider
        return result
