"""Stores the parts of a body that few axes change, in the order in which vectors will read them.

That computes a per-channel factor once, not for each pixel, and lays constants out for the lanes.
"""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir.address import axes_in, contiguous_run, outermost_first, points
from tilefit.ir.dtypes import DType
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import PRODUCTS, Compute, Graph, Load
from tilefit.ir.index import Axis
from tilefit.ir.narrow_floats import is_stored, moved, narrowed_type
from tilefit.ir.patterns.accesses import is_constant, main_address
from tilefit.ir.patterns.contraction import packed_contraction
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import Apply, Const, Dynamic, Scalar, Within, is_costly
from tilefit.ir.term import Term, find, rewrite, walk
from tilefit.transforms.outline import Outliner, rewrite_nodes

_GOOD_RUN = 32
_SMALL = 16  # how many times over a small operand is read


def align_small_operands(graph: Graph) -> Graph:
    return rewrite_nodes(graph, _align)


def _vector_axes(node: Compute) -> tuple[Axis, ...]:
    """The axes that a kernel would like to treat as one, across its lanes."""
    if node.kind in PRODUCTS:
        return packed_contraction(node.body, node.axes).columns
    run = contiguous_run(node.address, node.axes)
    while points(run[1:]) >= _GOOD_RUN:
        run = run[1:]
    return run


def _is_slow(value: Scalar, vector: tuple[Axis, ...]) -> bool:
    varying = [access for access in find(Load, value) if not access.free.isdisjoint(vector)]
    if any(contiguous_run(access.address, vector) != vector for access in varying):
        return True
    is_decoded = is_constant(value) and not isinstance(value, Load)
    return bool(varying) and (is_decoded or any(map(is_costly, walk(value))))


def _is_free(value: Scalar, axes: tuple[Axis, ...]) -> bool:
    """Whether the copy is a constant that only takes another's place."""
    if not isinstance(value, Load) or not is_constant(value):
        return False
    return points(axes) <= estimate(value.tensor.size)


def _type_of_bits(value: Scalar, node: Compute) -> DType | None:
    """The narrow float type in which the node only moves this value, whose bits must then last."""
    ends = [(term.operands[0], narrowed_type(term)) for term in find(Apply, node.body)]
    for end, dtype in [(node.body, node.result.dtype), *ends]:
        if dtype and dtype.encoding:
            kept = {x for x in moved(end, dtype) if isinstance(x, Const) or is_stored(x, dtype)}
            if value.dtype is dtype.compute and kept.issuperset(moved(value, dtype)):
                return dtype
    return None


def _align(node: Compute, outliner: Outliner) -> Compute:
    if node.kind in ("row", "attention") or node.guard:
        return node
    is_tiled = node.kind in PRODUCTS
    reductions = [] if is_tiled else find(Reduce, node.body)
    vector = _vector_axes(node)
    scope = list(dict.fromkeys([*node.axes, *(a for total in reductions for a in total.axes)]))
    uses = points(node.axes) * max((points(total.axes) for total in reductions), default=1)

    def step(term: Term) -> Term | None:
        if isinstance(term, Within | Dynamic) or (is_tiled and isinstance(term, Reduce)):
            return term
        if not isinstance(term, Scalar) or find(Reduce, term):
            return None
        if not _is_slow(term, vector):
            return term
        others = [axis for axis in scope if axis in axes_in(term) and axis not in vector]
        axes = (*outermost_first(others, main_address(term)), *vector)
        if _is_free(term, axes) or points(axes) * _SMALL <= uses:
            return outliner.laid_out(term, axes, axes, _type_of_bits(term, node))
        return None

    return replace(node, body=rewrite(node.body, step))
