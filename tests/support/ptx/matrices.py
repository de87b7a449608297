"""`ldmatrix` and `mma`, by the manual's formulas for the row and column of each element."""

from functools import cache

import numpy as np

from support.ptx.errors import PtxError
from support.ptx.table import TYPES, instruction
from support.ptx.threads import WARP

LANE = np.arange(WARP)[:, None]
GROUP, MEMBER = LANE >> 2, LANE % 4  # the manual's groupID and threadID_in_group
HIGH = 4 * (LANE >= 16)


def _accumulator(i):
    return GROUP + 8 * (i >= 2), MEMBER * 2 + (i & 1)


# Where element i of a thread lies in A, which is M by K, in B, which is K by N, and in C.
LAYOUTS = {
    ("m8n8k4", "f16"): (
        lambda i: (LANE % 4 + HIGH, i),
        lambda i: (i, LANE % 4 + HIGH),
        lambda i: ((LANE & 1) + (i & 2) + HIGH, (i & 4) + (LANE & 2) + (i & 1)),
    ),
    ("m16n8k8", "f16"): (
        lambda i: (GROUP + 8 * (i >= 2), MEMBER * 2 + (i & 1)),
        lambda i: (MEMBER * 2 + i, GROUP),
        _accumulator,
    ),
    ("m16n8k16", "f16"): (
        lambda i: (GROUP + 8 * np.isin(i, (2, 3, 6, 7)), MEMBER * 2 + (i & 1) + 8 * (i >= 4)),
        lambda i: (MEMBER * 2 + (i & 1) + 8 * (i >= 2), GROUP),
        _accumulator,
    ),
    ("m16n8k8", "tf32"): (
        lambda i: (GROUP + 8 * (i & 1), MEMBER + 4 * (i >= 2)),
        lambda i: (MEMBER + 4 * i, GROUP),
        _accumulator,
    ),
    ("m8n8k16", "s8"): (
        lambda i: (GROUP, MEMBER * 4 + i),
        lambda i: (MEMBER * 4 + i, GROUP),
        lambda i: (GROUP, MEMBER * 2 + i),
    ),
    ("m16n8k32", "s8"): (
        lambda i: (GROUP + 8 * (i % 8 >= 4), MEMBER * 4 + (i & 3) + 16 * (i >= 8)),
        lambda i: (MEMBER * 4 + (i & 3) + 16 * (i >= 4), GROUP),
        _accumulator,
    ),
}
LAYOUTS |= {(shape, "bf16"): LAYOUTS[shape, "f16"] for shape in ("m16n8k8", "m16n8k16")}


@cache
def _places(shape, kind, role, count):
    """The product, row and column of each element of each lane."""
    # In m8n8k4 alone, lanes 4n to 4n + 3 and the same ones from 16 on have a product of their own.
    product = LANE % 16 // 4 * (shape == "m8n8k4")
    places = np.broadcast_arrays(product, *LAYOUTS[shape, kind][role](np.arange(count)))
    return tuple(places), tuple(x.max() + 1 for x in places)


def _require_whole_warps(threads):
    warps = threads.active.reshape(-1, WARP)
    if (warps.any(axis=1) != warps.all(axis=1)).any():
        raise PtxError("only part of a warp gets here")


def multiply(threads, results, *operands, shape, kind):
    _require_whole_warps(threads)
    total = "s32" if kind == "s8" else "f32"
    matrices = []
    for role, (registers, type_) in enumerate(zip(operands, (kind, kind, total), strict=True)):
        words = np.stack([threads.each(name, "b32") for name in registers], axis=1)
        if type_ == "tf32":
            words, type_ = words >> 13 << 13, "f32"
        elements = words.view(TYPES[type_]).reshape(threads.count // WARP, WARP, -1)
        places, extents = _places(shape, kind, role, elements.shape[2])
        matrices.append(np.empty((len(elements), *extents)))
        matrices[-1][:, *places] = elements
    a, b, c = matrices
    d = (a @ b + c)[:, *places].reshape(threads.count, -1)
    d = (d.astype(np.int64) if kind == "s8" else d).astype(TYPES[total])
    for name, value in zip(results, d.T, strict=True):
        threads.set(name, value.copy())


for _shape, _kind in LAYOUTS:
    _total = "s32" if _kind == "s8" else "f32"
    _types = rf"{_total}\.(?P<kind>{_kind})\.{_kind}\.{_total}"
    instruction(rf"mma\.sync\.aligned\.(?P<shape>{_shape})\.row\.col\.{_types}", "warp")(multiply)


@instruction(
    r"ldmatrix\.sync\.aligned\.m8n8\.x(?P<count>[124])(?P<transposed>\.trans)?\.shared\.b16", "warp"
)
def load_matrices(threads, results, address, count, transposed):
    """Threads 8n to 8n + 7 give the rows of matrix n, and each four threads get one row of it."""
    _require_whole_warps(threads)
    gives = threads.active
    if threads.entry.target != "sm_75":  # where even unused addresses must be valid
        gives = gives & (threads.numbers % WARP < 8 * int(count))
    matrices = threads.load("shared", address, 16, gives).view(np.uint16).reshape(-1, 4, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    for number, name in zip(range(int(count)), results, strict=True):
        threads.set(name, matrices[:, number].flatten().view(np.uint32))
