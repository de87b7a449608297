"""Which ops PyTorch rewrites for us. Those that have a lowering stay whole."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tilefit.frontends.pytorch.fx import op_name
from tilefit.frontends.pytorch.importer import is_supported

# Core ATen keeps these, though PyTorch can write them with the ops that we have.
_FURTHER = (
    "_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional "
    "_native_batch_norm_legit_functional addmv col2im dist embedding_dense_backward "
    "is_same_size ldexp narrow_copy native_group_norm_backward native_layer_norm_backward "
    "new_empty_strided permute_copy tril_indices triu_indices unbind_copy "
    "cauchy exponential geometric log_normal as_strided_copy"
)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = torch._decomp.get_decompositions(
        [getattr(torch.ops.aten, x) for x in _FURTHER.split()]
    )
    table = further | torch.export.default_decompositions().materialize()
    # Only its parts show that it may update its running statistics.
    whole = {op for op in table if is_supported(op_name(op))} - {
        torch.ops.aten.instance_norm.default
    }
    return {op: rule for op, rule in table.items() if op not in whole}
