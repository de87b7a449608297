"""The graph passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilefit.ir.graph import Graph
from tilefit.schedule.cpu.tiles import panel_width
from tilefit.targets.cpu import CpuTarget
from tilefit.transforms.axes import split_axes
from tilefit.transforms.fold import fold
from tilefit.transforms.fuse import fuse
from tilefit.transforms.layout import choose_layouts
from tilefit.transforms.pack import pack_operands
from tilefit.transforms.small_operands import align_small_operands
from tilefit.transforms.split_reductions import split_reductions
from tilefit.transforms.views import inline_views

FUSION_LIMITS = (
    80,
    10,
    0,
)  # the most ops that fusion puts in a kernel, in the order they are tried


def graph_passes(
    target: CpuTarget, most_fused: int = FUSION_LIMITS[0]
) -> dict[str, Callable[[Graph], Graph]]:
    return {
        "fold": fold,
        "inline-views": inline_views,
        "fuse": partial(fuse, most_ops=most_fused),
        "split-axes": split_axes,
        "choose-layouts": choose_layouts,
        "split-reductions": split_reductions,
        "pack-operands": partial(pack_operands, panel_width=partial(panel_width, target=target)),
        "align-small-operands": align_small_operands,
    }
