"""Cuts the depth of a product of bytes into the groups that a dot instruction takes.

A group is four bytes of the left operand that lie side by side. A last group that overhangs
reads something harmless, since the right operand is zero there.
"""

from __future__ import annotations

from dataclasses import replace

from tilefit.ir import index as ix
from tilefit.ir.address import axes_in, axes_over, axis, only_axes, outermost_first, stride_along
from tilefit.ir.dtypes import I32, DType
from tilefit.ir.evaluation import estimate
from tilefit.ir.graph import Load
from tilefit.ir.index import Axis, Index
from tilefit.ir.patterns.accesses import main_address
from tilefit.ir.patterns.contraction import Contraction
from tilefit.ir.reduction import SUM, Reduce
from tilefit.ir.scalar import Apply, Dynamic, Scalar, Within, cast, const, within
from tilefit.ir.term import find, substitute
from tilefit.transforms.outline import Outliner
from tilefit.transforms.simplify_quantized import simplified, widened_byte

_MANY_CHANNELS = 16


def in_groups(
    found: Contraction, dot: tuple[DType, DType], outliner: Outliner
) -> Contraction | None:
    """The contraction of the bytes themselves, whose last axis of depth runs through a group."""
    lhs, rhs, size = widened_byte(found.lhs), widened_byte(found.rhs), 4 // dot[0].size
    if (
        isinstance(rhs, Load)
        and not rhs.tensor.is_constant
        and (ready := _already_in_groups(found, rhs, dot))
    ):
        return ready
    if lhs is None or rhs is None or (size == 4 and {lhs.dtype, rhs.dtype} != set(dot)):
        return None
    dtype, guard = lhs.dtype if size == 4 else dot[0], replace(found, lhs=lhs).guarded_lhs
    channel = _channel(guard.value, found)
    group, member = axis("group", ix.ceildiv(channel.extent, size)), Axis("member", size)
    others = [each for each in found.total.axes if each is not channel]
    if not others and group == 0:
        return None
    position = group * size + member
    at, inside = {channel: position}, [(position, channel.extent)]
    is_ready = lhs.dtype is dtype and _lies_in_groups(guard, channel, size, has_taps=bool(others))
    left = substitute(lhs, at) if is_ready else _copied(guard, channel, position, dtype, outliner)
    address = main_address(lhs if left is None else left)
    depth = (*outermost_first(others, address), *only_axes([group]), member)
    if left is None or not _is_walkable(left, depth[-2], member):
        axes = (*found.batch, *found.rows, *depth)
        left = outliner.store(cast(within(inside, substitute(lhs, at), 0), dtype), axes)[axes]
    right = within(inside, substitute(rhs, at), 0)
    total = Reduce(SUM, depth, (cast(left, I32) * cast(right, I32),), 0)
    return replace(found, total=total, lhs=left, rhs=right)


def _already_in_groups(
    found: Contraction, rhs: Load, dot: tuple[DType, DType]
) -> Contraction | None:
    """As `in_groups`, where the operands are laid out as that leaves them."""
    size, depth = 4 // dot[0].size, outermost_first(found.total.axes, rhs.address)
    if not isinstance(found.lhs, Apply) or found.lhs.op != "cast" or len(depth) < 2:
        return None
    (lhs,), (*_, inner, member) = found.lhs.operands, depth
    fits = {lhs.dtype, rhs.dtype} == set(dot) if size == 4 else lhs.dtype is dot[0]
    if not fits or member.extent != size or rhs.indices[-1] is not member:
        return None
    lanes = axes_in(rhs.indices[-2])
    if not lanes or not lanes.issubset(found.columns) or not _is_walkable(lhs, inner, member):
        return None
    return replace(found, total=Reduce(SUM, depth, found.total.values, 0), lhs=lhs, rhs=rhs)


def _channel(value: Scalar, found: Contraction) -> Axis:
    """The longest axis of the depth that no window slides along, or else the innermost."""
    moving = [axes_in(index) for access in find(Load, value) for index in access.indices]
    depth = outermost_first(found.total.axes, main_address(value))
    pure = [a for a in depth if all(x.isdisjoint(found.rows) for x in moving if a in x)]
    return max(reversed(pure), key=lambda a: min(estimate(a.extent), 64), default=depth[-1])


def _is_plain(guard: Within) -> bool:
    access = guard.value
    is_stored = isinstance(access, Load) and not access.tensor.dtype.is_narrow
    return is_stored and not axes_in(guard.fill) and not find(Dynamic, guard)


def _lies_in_groups(guard: Within, channel: Axis, size: int, *, has_taps: bool) -> bool:
    if not _is_plain(guard) or channel.extent % size != 0:
        return False
    is_short = has_taps and estimate(channel.extent) < _MANY_CHANNELS
    return stride_along(main_address(guard.value), channel) == 1 and not is_short


def _is_walkable(left: Scalar, inner: Axis, member: Axis) -> bool:
    """Whether a pointer can step from group to group, also through a row of padding."""
    access, bounds = (left.value, left.bounds) if isinstance(left, Within) else (left, ())
    if not isinstance(access, Load) or stride_along(access.address, member) != 1:
        return False
    if any(not axes_in(index).isdisjoint((inner, member)) for index, _ in bounds):
        return False
    stride = stride_along(access.address, inner)
    return stride == member.extent if bounds else stride is not None


def _copied(
    guard: Within, channel: Axis, position: Index, dtype: DType, outliner: Outliner
) -> Scalar | None:
    """A copy with the channel innermost. With few channels, its padding is really there."""
    access = guard.value
    if not isinstance(access, Load) or not _is_plain(guard):
        return None
    source, dimensions = access.tensor, range(access.tensor.rank)
    (last, *more) = [d for d in dimensions if channel in axes_in(access.indices[d])] or [-1, -1]
    if more or stride_along(access.indices[last], channel) != 1:
        return None
    sides = list(zip(access.indices, source.shape, strict=True))
    is_short = estimate(channel.extent) < _MANY_CHANNELS
    padded = [d for d in dimensions if d == last or (is_short and sides[d] in guard.bounds)]
    indices = [substitute(index, {channel: position}) for index in access.indices]
    starts: list[Index] = [0] * source.rank
    shape = list(source.shape)
    for d in padded:
        starts[d], end = ix.bounds(indices[d])
        shape[d] = ix.maximum(end + 1 - starts[d], 0)
    axes = axes_over("p", shape)
    at = [index + start for index, start in zip(axes, starts, strict=True)]
    fill = guard.fill if guard.bounds else const(0, source.dtype)
    value = within([(at[d], source.shape[d]) for d in padded], source[at], fill)
    order = [d for d in sorted(dimensions, key=lambda d: d == last) if isinstance(axes[d], Axis)]
    copy = outliner.store(cast(value, dtype), only_axes(axes[d] for d in order))
    kept = [bound for bound in guard.bounds if bound not in [sides[d] for d in padded]]
    bounds = [(substitute(index, {channel: position}), extent) for index, extent in kept]
    read = copy[[indices[d] - starts[d] for d in order]]
    return within(bounds, read, simplified(cast(fill, dtype)))
