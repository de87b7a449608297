"""Between several indices and one: row-major addresses, and spaces of axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tilefit.ir.evaluation import estimate
from tilefit.ir.index import (
    Axis,
    Division,
    Index,
    Mod,
    by_variable,
    floordiv,
    mod,
    polynomial,
    product,
    terms,
    total,
)
from tilefit.ir.term import Term, find, free


def axis(name: str, extent: Index) -> Index:
    """An axis, or 0 if it could take no other value."""
    return 0 if extent == 1 else Axis(name, extent)


def axes_over(prefix: str, shape: Iterable[Index]) -> tuple[Index, ...]:
    return tuple(axis(f"{prefix}{position}", extent) for position, extent in enumerate(shape))


def only_axes(indices: Iterable[Index]) -> tuple[Axis, ...]:
    return tuple(index for index in indices if isinstance(index, Axis))


def volume(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def points(axes: Iterable[Axis]) -> int:
    """The typical size of a space."""
    return estimate(volume(axes))


def axes_in(term: Term | int) -> frozenset[Axis]:
    return frozenset(variable for variable in free(term) if isinstance(variable, Axis))


def stride_along(index: Index, axis: Axis) -> Index | None:
    """How much `index` grows with each step of `axis`; None if that is not one fixed amount."""
    stride: Index = 0
    if isinstance(index, int) or axis not in index.free:
        return 0
    for varying, coefficient in by_variable(index).items():
        if varying == (axis,):
            stride = coefficient
        elif any(axis in atom.free for atom in varying):
            return None
    return stride


def typical_stride(address: Index, along: Axis) -> int:
    """How far an address moves with each step, at the least if that varies. For ordering axes."""
    stride = stride_along(address, along)
    if stride is not None:
        return abs(estimate(stride))
    moving = (k for atoms, k in by_variable(address).items() if any(along in a.free for a in atoms))
    return min(abs(estimate(coefficient)) for coefficient in moving)


def outermost_first(axes: Iterable[Axis], address: Index) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: -(typical_stride(address, axis) or 1 << 62)))


def contiguous_run(address: Index, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, outermost first, that together step through consecutive addresses."""
    strides = {stride_along(address, axis): axis for axis in axes}
    run: tuple[Axis, ...] = ()
    while (following := strides.pop(volume(run), None)) is not None:
        run = (following, *run)
    return run


def permute(items: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    """A shape or its indices, with the dimensions in that order."""
    return tuple(items[dimension] for dimension in order)


def linearize(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    return _linearized(tuple(indices), tuple(shape))


@lru_cache(1 << 12)
def _linearized(indices: tuple[Index, ...], shape: tuple[Index, ...]) -> Index:
    parts: list[Index] = []
    stride: Index = 1
    for index, extent in zip(reversed(indices), reversed(shape), strict=True):
        parts.append(index * stride)
        stride = stride * extent
    return recombine(total(parts))


def delinearize(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `linearize`, for a position inside the shape."""
    first = next((at for at, extent in enumerate(shape) if extent != 1), len(shape))
    indices: list[Index] = [0] * len(shape)
    for at in reversed(range(first, len(shape))):
        indices[at] = position if at == first else mod(position, shape[at])
        position = floordiv(position, shape[at])
    return tuple(indices)


def unravel(position: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The value of each axis at one position of their flattened space."""
    return dict(zip(axes, delinearize(position, [axis.extent for axis in axes]), strict=True))


def recombine(index: Index) -> Index:
    """Undo needless divisions: `x // n * n + x % n` is `x`."""
    if isinstance(index, int) or not index.kinds & Mod.bit:
        return index
    return _recombined(index)


@lru_cache(1 << 12)
def _recombined(index: Index) -> Index:
    divisions = len(find(Division, index))
    if divisions < 2:
        return index
    for remainder in find(Mod, index):
        holding = {atoms: k for atoms, k in terms(index).items() if atoms.count(remainder) == 1}
        scale = polynomial(
            {tuple(a for a in atoms if a is not remainder): k for atoms, k in holding.items()}
        )
        spelled = remainder.dividend - remainder.dividend // remainder.divisor * remainder.divisor
        simpler = index + (spelled - remainder) * scale
        if len(find(Division, simpler)) < divisions - 1:
            return recombine(simpler)
    return index
