"""The graph passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilefit.ir.dtypes import I8, U8
from tilefit.ir.graph import Graph
from tilefit.schedule.cpu.passes.allow_winograd import allow_winograd
from tilefit.schedule.cpu.passes.arrange_attention import arrange_attention
from tilefit.schedule.cpu.passes.pack_operands import pack_operands
from tilefit.schedule.cpu.passes.panels import PanelWidths
from tilefit.schedule.gpu.passes.arrange_factors import arrange_factors
from tilefit.schedule.gpu.passes.split_depth import split_depth
from tilefit.schedule.gpu.passes.split_serial import split_serial
from tilefit.targets import Target
from tilefit.targets.cpu import CpuTarget
from tilefit.targets.gpu import GpuTarget
from tilefit.transforms.align_small_operands import align_small_operands
from tilefit.transforms.choose_layouts import choose_layouts
from tilefit.transforms.classify import classify
from tilefit.transforms.constant_pool import ConstantPool
from tilefit.transforms.fold import fold
from tilefit.transforms.fuse import NO_CUTBACKS, Cutbacks, Fusion, fuse
from tilefit.transforms.fuse_attention import fuse_attention
from tilefit.transforms.inline_views import inline_views
from tilefit.transforms.integer_products import use_integer_products
from tilefit.transforms.regular_indices import find_regular_indices
from tilefit.transforms.simplify_quantized import simplify_quantized
from tilefit.transforms.split_axes import split_axes
from tilefit.transforms.split_reductions import FOR_CPUS, for_gpu, split_reductions

Passes = dict[str, Callable[[Graph], Graph]]

_LARGEST_CPU_HEAD = 1024  # a task keeps whole queries and results in scratch
_OTHER_BINDINGS = 8  # the result, the fault word, and room for pages


def panel_widths(target: Target, pool: ConstantPool) -> PanelWidths | None:
    if isinstance(target, GpuTarget):
        return None
    return PanelWidths(target, pool)


def fusion_limits(target: Target, cutbacks: Cutbacks) -> Fusion:
    limits = Fusion(cutbacks=cutbacks, narrow_factors=isinstance(target, CpuTarget))
    if isinstance(target, GpuTarget) and target.binding_count:
        return limits._replace(loads=min(limits.loads, target.binding_count - _OTHER_BINDINGS))
    return limits


def graph_passes(
    target: Target, cutbacks: Cutbacks = NO_CUTBACKS, widths: PanelWidths | None = None
) -> Passes:
    """The graphs of a module share `widths`."""
    fusion = fusion_limits(target, cutbacks)
    if isinstance(target, GpuTarget):
        return _for_gpu(target, fusion)
    return _for_cpu(target, fusion, widths)


def _for_cpu(target: CpuTarget, fusion: Fusion, shared: PanelWidths | None) -> Passes:
    byte_types = (U8, I8) if target.dot == (U8, I8) else (I8, I8)
    widths = shared or PanelWidths(target, ConstantPool())
    return {
        "fold": fold,
        "regular-indices": find_regular_indices,
        "inline-views": inline_views,
        "fuse-attention": partial(fuse_attention, largest_head=_LARGEST_CPU_HEAD),
        "integer-products": partial(use_integer_products, types=byte_types),
        "fuse": partial(fuse, limits=fusion),
        "simplify-quantized": partial(simplify_quantized, reorder=not target.precise),
        "split-axes": split_axes,
        "choose-layouts": choose_layouts,
        "classify": classify,
        "arrange-attention": arrange_attention,
        "split-reductions": partial(split_reductions, sizes=FOR_CPUS),
        **({} if target.precise else {"allow-winograd": allow_winograd}),
        "pack-operands": partial(pack_operands, target=target, widths=widths),
        "align-small-operands": align_small_operands,
    }


def _for_gpu(target: GpuTarget, fusion: Fusion) -> Passes:
    units = target.machine.units
    matrix_types = {instruction.operand for instruction in target.matrices}
    return {
        "fold": fold,
        "regular-indices": find_regular_indices,
        "inline-views": inline_views,
        "fuse-attention": fuse_attention,
        "integer-products": partial(use_integer_products, types=(I8, I8)),
        "fuse": partial(fuse, limits=fusion),
        "simplify-quantized": partial(simplify_quantized, reorder=False),
        "split-axes": split_axes,
        "choose-layouts": choose_layouts,
        "classify": classify,
        "arrange-factors": partial(arrange_factors, matrix_types=matrix_types),
        "split-serial": partial(split_serial, many_lines=units * 128),
        "split-depth": partial(split_depth, units=units),
        "split-reductions": partial(split_reductions, sizes=for_gpu(units)),
        "align-small-operands": align_small_operands,
    }
