"""The graph under construction, which every op adds to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NoReturn

from tilefit.errors import Error, Location
from tilefit.ir.address import axes_over, only_axes
from tilefit.ir.dtypes import DType
from tilefit.ir.graph import Compute, Graph, Requirement, Tensor, copy_of, plain_compute
from tilefit.ir.index import Index, at_most, maximum
from tilefit.ir.reduction import Reducer, reduce
from tilefit.ir.scalar import Scalar

_current: ContextVar[GraphBuilder] = ContextVar("builder")


class GraphBuilder:
    """Ops called inside `with builder:` add their nodes here, at `builder.location`."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.producers: dict[Tensor, Compute] = {}
        self.requirements: dict[Index, Requirement] = {}

    def __enter__(self) -> GraphBuilder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def add(self, node: Compute) -> Tensor:
        self.producers[node.result] = node
        return node.result

    def finish(
        self, names: Sequence[str], inputs: dict[str, Tensor], outputs: dict[str, Tensor]
    ) -> Graph:
        owned: dict[str, Tensor] = {}
        for name, tensor in outputs.items():
            is_own = tensor in self.producers and tensor not in owned.values()
            owned[name] = tensor if is_own else self.add(copy_of(tensor, ()))
        graph = Graph(tuple(names), inputs, owned, [], list(self.requirements.values()))
        return graph.with_nodes(self.producers.values())


def builder() -> GraphBuilder:
    return _current.get()


def fail(message: str) -> NoReturn:
    raise Error(f"{builder().location}: {message}")


def require(violation: Index, message: str, *extents: Index) -> None:
    """Insist that `violation` is zero: now if that can be told, and otherwise at each call."""
    if violation == 0:
        return
    if at_most(1, violation) or at_most(violation, -1):
        fail(Requirement(violation, message, extents).describe(extents))
    requirement = Requirement(violation, f"{builder().location.label}: {message}", extents)
    builder().requirements.setdefault(violation, requirement)


def require_equal(left: Index, right: Index, message: str) -> None:
    require(left - right, message, left, right)


def require_at_most(small: Index, large: Index, message: str) -> None:
    require(maximum(small - large, 0), message, small, large)


def compute(
    shape: Sequence[Index], element: Callable[..., Scalar], dtype: DType | None = None
) -> Tensor:
    """The tensor whose element at `*indices` is `element(*indices)`."""
    for extent in shape:
        require(maximum(-extent, 0), "an extent is negative", extent)
    body = element(*axes_over("i", shape))
    result = Tensor(dtype or body.dtype, tuple(shape))
    return builder().add(plain_compute(result, body, (builder().location,)))


def over(
    reducer: Reducer,
    shape: Sequence[Index],
    term: Callable[..., Scalar | tuple[Scalar, ...]],
    pick: int = 0,
) -> Scalar:
    """`term(*indices)` combined over all indices in `shape`, for the body of a `compute`."""
    indices = axes_over("r", shape)
    values = term(*indices)
    state = values if isinstance(values, tuple) else (values,)
    return reduce(reducer, only_axes(indices), state, pick)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        fail(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    normal = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normal)) != len(normal):
        fail(f"an axis is repeated in {list(axes)}")
    return normal


def replaced(items: Sequence[Index], position: int, *new: Index) -> tuple[Index, ...]:
    return (*items[:position], *new, *items[position + 1 :])
