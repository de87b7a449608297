"""Which constants are worth computing while compiling. The others are left to kernels."""

from __future__ import annotations

from collections.abc import Iterable

from tilefit.ir.address import axes_in, points
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Compute, Load, Node, Tensor
from tilefit.ir.reduction import SUM, Reduce
from tilefit.ir.scalar import Apply
from tilefit.ir.term import Term, find, walk

_SPARE_ELEMENTS = 1 << 24
_GROWTH = 4  # as when a byte holds four numbers
_ARRAYS = 8
_PRODUCTS_FOR_AN_ELEMENT = 1 << 10
_MOST_STEPS = 1 << 16  # of those that the interpreter takes one by one


def largest_array(node: Node) -> int:
    """The elements of the largest one that the interpreter makes, or as much work."""
    size = estimate(node.result.size)
    if not isinstance(node, Compute):
        steps = max([size, *(estimate(operand.size) for operand in node.operands)])
        return steps * (_SPARE_ELEMENTS // _MOST_STEPS)
    totals = find(Reduce, node.body)
    # The interpreter sums these products without making an array of them.
    contracted: set[Term] = {
        first
        for total in totals
        if total.reducer is SUM
        and isinstance(first := total.values[0], Apply)
        and first.op == "mul"
    }
    for total in totals:
        terms = points(axes_in(total) | set(total.axes))
        size = max(
            size, terms // (_PRODUCTS_FOR_AN_ELEMENT if total.values[0] in contracted else 1)
        )
        if total.reducer.in_order:
            size = max(size, points(total.axes) * (_SPARE_ELEMENTS // _MOST_STEPS))
    spaces = {term.free for term in walk(node.body) if term not in contracted} if totals else ()
    return max([size, *(points(x for each in free for x in axes_in(each)) for free in spaces)])


class Allowance:
    """It grows with the model's own constants, so that a small file takes little memory."""

    def __init__(self, constants: Iterable[Tensor] = ()) -> None:
        self._counted: set[Tensor] = set()
        self._largest, self._spent = _SPARE_ELEMENTS, 0
        self.add(constants)

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_constant and tensor not in self._counted:
                self._counted.add(tensor)
                self._largest += _GROWTH * estimate(tensor.size)

    def take(self, node: Node) -> bool:
        """Whether to evaluate the node. If so, its result counts against later ones."""
        is_view = isinstance(node, Compute) and node.is_plain and isinstance(node.body, Load)
        spent = self._spent + (0 if is_view else estimate(node.result.size))
        if spent > _ARRAYS * self._largest or largest_array(node) > self._largest:
            return False
        self._spent = spent
        return True
