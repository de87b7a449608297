"""Finds what a node gives and its lowering never read. That is an error, unless it is harmless."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tilefit.ops.builder import refuse
from tilefit.wording import quote

T = TypeVar("T")

# Attributes by name, and inputs by position, that cannot change a result where they go unread.
_RESIZING = {"cubic_coeff_a", "exclude_outside", "antialias", "nearest_mode"}  # each for some modes
_HARMLESS: dict[str, set[str | int]] = {
    "Attention": {"q_num_heads", "kv_num_heads"},  # operands of rank 4 show them
    "Cast": {"round_mode"},  # only for f8E8M0
    "CastLike": {"round_mode"},
    "Dropout": {"ratio", "seed", 1},  # only for training
    "LinearAttention": {"chunk_size"},  # a hint for speed
    "MaxPool": {"storage_order"},  # only for the indices
    "Optional": {"type"},  # of the value that is absent
    "Range": {"stash_type"},  # only for 16-bit floats, whose steps are taken in f32
    # A region and a fill are only for a crop. Sizes leave the scales empty, and have the policy.
    "Resize": {*_RESIZING, "extrapolation_value", "keep_aspect_ratio_policy", 1, 2},
    "RotaryEmbedding": {"num_heads"},  # an input of rank 4 shows it
    "Split": {"num_outputs"},  # `split` shows it
    "SplitToSequence": {"keepdims"},  # only without `split`
    "TfIdfVectorizer": {"weights"},  # not for plain counts
    "TopK": {"sorted"},  # any order will do, so a sorted one does
    "com.microsoft.Attention": {"rotary_embedding_dim"},  # only with `do_rotary`
    "com.microsoft.EmbedLayerNormalization": {"mask_index_type"},  # only for shape inference
    # Each is only for some activations.
    "com.microsoft.FusedGemm": {"activation_alpha", "activation_beta", "activation_gamma"},
    "com.microsoft.GatherBlockQuantized": {"bits"},  # a type that is not ui8 shows them
    "com.microsoft.GroupQueryAttention": {
        *("rotary_interleaved", 7, 8, 9),  # only with `do_rotary`
        *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),  # only with their weights
        *(12, 13),  # scales, only for a quantised cache
        "smooth_softmax",  # a sink implies it
    },
    "com.microsoft.MatMulBnb4": {"training_mode"},  # only for gradients
    "com.microsoft.MatMulNBits": {"accuracy_level"},  # the least that will do
    "com.microsoft.QAttention": {"rotary_embedding_dim"},
    "com.microsoft.QEmbedLayerNormalization": {"mask_index_type"},
    "com.microsoft.RotaryEmbedding": {"num_heads"},
}


class Attributes(Mapping[str, Any]):
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self.unread = given, dict(given)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return self._given[name]

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


class Inputs(Sequence[T]):
    def __init__(self, given: Sequence[T]) -> None:
        self._given, self.unread = given, {n for n, x in enumerate(given) if x is not None}

    def __getitem__(self, at: Any) -> Any:
        positions = range(len(self))[at]
        self.unread -= set(positions) if isinstance(at, slice) else {positions}
        return self._given[at]

    def __len__(self) -> int:
        return len(self._given)


def _is_default(op_type: str, opset: int, name: str, value: Any) -> bool:
    """Then the node means the same without the attribute."""
    import onnx

    if not onnx.defs.has(op_type, opset):
        return False
    attribute = onnx.defs.get_schema(op_type, opset).attributes.get(name)
    if attribute is None or not attribute.default_value.type:
        return False
    default = onnx.helper.get_attribute_value(attribute.default_value)
    return bool(value == (default.decode() if isinstance(default, bytes) else default))


def refuse_unread(op: str, opset: int, inputs: Inputs[Any], attributes: Attributes) -> None:
    harmless = _HARMLESS.get(op, set())
    for name, value in attributes.unread.items():
        is_private = name.startswith("__")  # ONNX leaves such names to tools, for their own notes
        if not (
            value is None or name in harmless or is_private or _is_default(op, opset, name, value)
        ):
            refuse(f"the attribute {quote(name)} is not supported here, and would be ignored")
    for position in sorted(inputs.unread - harmless):
        refuse(f"input {position} is not supported here, and would be ignored")
