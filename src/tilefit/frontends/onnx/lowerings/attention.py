"""Attention, its linear kin, and rotary position embeddings."""

from __future__ import annotations

from functools import partial

from tilefit.frontends.onnx.attributes import choice, positive, result_type
from tilefit.frontends.onnx.table import Node, lowers
from tilefit.ir.dtypes import BOOL, F32, F64, I32
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Shape, minimum, mod
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, apply, cast, const, index_value, select, within
from tilefit.ops.attention import masked_softmax, merge_heads, share_heads, split_heads
from tilefit.ops.builder import compute, fail, over, require, require_at_most
from tilefit.ops.checks import extents_of, require_shape
from tilefit.ops.elementwise import broadcast_to, convert, elementwise, full, number
from tilefit.ops.flow.loops import recur
from tilefit.ops.indexing import take
from tilefit.ops.matrix import matmul, transpose_matrices
from tilefit.ops.movement import concatenate, move_axis, narrow, reshape
from tilefit.ops.reductions import softmax


def _heads(node: Node, position: int, name: str, count: str) -> Tensor:
    """An operand as (batch, head, token, feature)."""
    x = node[position]
    if x.rank == 3:
        return split_heads(x, positive(node, count, None))
    extents_of(x, 4, name)
    return x


def _masked(scores: Tensor, mask: Tensor, node: Node) -> Tensor:
    """A mask that is too short hides the remaining keys."""
    if mask.rank and (mask.shape[-1] != 1 or node.opset > 23):
        length = mask.shape[-1]
        require_at_most(length, scores.shape[-1], "the mask is longer than the keys")
    else:
        length = scores.shape[-1]
    wide, lowest = broadcast_to(mask, (*scores.shape[:-1], length)), scores.dtype.lowest

    def element(*at: Index) -> Scalar:
        if mask.dtype is BOOL:
            return select(within([(at[-1], length)], wide[at], False), scores[at], lowest)
        return scores[at] + within([(at[-1], length)], cast(wide[at], scores.dtype), lowest)

    return compute(scores.shape, element)


def _reach(node: Node) -> tuple[int, int]:
    """How many keys a query sees before and after its own, or -1 for all."""
    before, after = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(before, after) < -1:
        fail("a window size must be -1 or more")
    return min(before, int(I32.highest)), 0 if node.get("is_causal") else min(
        after, int(I32.highest)
    )


def _banded(scores: Tensor, node: Node, past: Index) -> Tensor:
    (before, after), lengths = _reach(node), node.optional(6)
    if lengths:
        require_shape(lengths, scores.shape[:1], "nonpad_kv_seqlen")

    def element(item: Index, head: Index, query: Index, key: Index) -> Scalar:
        score, lag = scores[item, head, query, key], index_value(query + past - key)
        if lengths:
            lag += lengths[item] - index_value(scores.shape[2])
            score = select(index_value(key) < lengths[item], score, score.dtype.lowest)
        score = select(lag > before, score.dtype.lowest, score) if before >= 0 else score
        return select(lag < -after, score.dtype.lowest, score) if after >= 0 else score

    return compute(scores.shape, element) if lengths or max(before, after) >= 0 else scores


def _scale(given: float | None, query: Tensor) -> Scalar:
    real = query.dtype.compute
    return 1 / apply("sqrt", number(query.shape[-1], real)) if given is None else const(given, real)


@lowers("Attention")
def attention(node: Node) -> tuple[Tensor, ...]:
    query = _heads(node, 0, "Q", "q_num_heads")
    key, value = (_heads(node, n, name, "kv_num_heads") for n, name in ((1, "K"), (2, "V")))
    (batch, heads, _, depth), real = query.shape, query.dtype.compute
    require_shape(key, (batch, *key.shape[1:3], depth), "K")
    require_shape(value, (*key.shape[:3], value.shape[3]), "V")
    past: Index = 0
    if node.optional(4) or node.optional(5):
        if node.optional(6):
            fail("`nonpad_kv_seqlen` cannot be used with `past_key`")
        past = extents_of(node[4], 4, "past_key")[2]
        require_shape(node[5], (*value.shape[:2], past, value.shape[3]), "past_value")
        key, value = concatenate([node[4], key], 2), concatenate([node[5], value], 2)
    keys, values = (convert(share_heads(x, heads), real) for x in (key, value))
    products, factor = (
        matmul(convert(query, real), transpose_matrices(keys)),
        _scale(node.get("scale"), query),
    )
    scaled = capped = elementwise(lambda product: product * factor, products)
    if (cap := node.get("softcap", 0.0)) > 0:
        capped = elementwise(lambda score: apply("tanh", score / cap) * cap, scaled)
    scores = _banded(_masked(capped, node[3], node) if node.optional(3) else capped, node, past)
    precise = convert(scores, F64) if result_type(node, "softmax_precision", F32) is F64 else scores
    may_see_nothing = node.optional(3) or node.optional(6) or _reach(node)[0] >= 0
    weights = masked_softmax(precise, -1) if may_see_nothing else softmax(precise, [-1])
    result = convert(matmul(convert(weights, real), values), query.dtype)
    stages = dict(enumerate((scaled, capped, scores, weights)))
    stage = stages.get(node.get("qk_matmul_output_mode", 0)) or fail(
        "unknown `qk_matmul_output_mode`"
    )
    return (
        merge_heads(result) if node[0].rank == 3 else result,
        key,
        value,
        convert(stage, query.dtype),
    )


@lowers("RotaryEmbedding")
def rotary_embedding(node: Node) -> Tensor:
    x, is_interleaved = _heads(node, 0, "X", "num_heads"), node.get("interleaved")
    batch, _, tokens, features = x.shape
    turned = node.get("rotary_embedding_dim") or features
    require_at_most(0, minimum(turned, features - turned), "`rotary_embedding_dim` is out of range")
    require(mod(turned, 2), "an odd number of features cannot be rotated", turned)
    half = turned // 2

    def table(position: int, name: str) -> Tensor:
        angles = take(node[position], node[3], 0) if node.optional(3) else node[position]
        require_shape(angles, (*extents_of(angles, 3, name)[:2], half), name)
        return broadcast_to(angles, (batch, tokens, half))

    cosines, sines = table(1, "cos_cache"), table(2, "sin_cache")

    def rotated(item: Index, head: Index, token: Index, *place: Index) -> Scalar:
        pair, side = place if is_interleaved else place[::-1]
        own, other = (
            x[item, head, token, 2 * pair + n if is_interleaved else n * half + pair]
            for n in (side, 1 - side)
        )
        crossed = other * sines[item, token, pair]
        return own * cosines[item, token, pair] + select(index_value(side) < 1, -crossed, crossed)

    pairs = compute((*x.shape[:3], *((half, 2) if is_interleaved else (2, half))), rotated, x.dtype)
    parts = [reshape(pairs, (*x.shape[:3], 2 * half)), narrow(x, 3, 2 * half, features - 2 * half)]
    result = concatenate(parts, 3)
    return merge_heads(result) if node[0].rank == 3 else result


def _gate(node: Node, position: int, name: str, *, is_wanted: bool) -> Tensor | None:
    gate = node.optional(position)
    if (gate is not None) != is_wanted:
        fail(f"`update_rule` {'needs' if is_wanted else 'takes no'} `{name}`")
    if gate:
        require_shape(gate, (*node[0].shape[:2], extents_of(gate, 3, name)[2]), name)
    return gate


@lowers("LinearAttention")
def linear_attention(node: Node) -> list[Tensor]:
    rule = choice(node, "update_rule", "gated_delta", "linear", "gated", "delta")
    readers, writers = (positive(node, f"{kind}_num_heads", None) for kind in ("q", "kv"))
    heads = positive(node, "v_num_heads") if node.get("v_num_heads") else writers
    query = share_heads(split_heads(node[0], readers), max(readers, heads))
    key, value = share_heads(split_heads(node[1], writers), heads), split_heads(node[2], heads)
    (batch, outputs, tokens, depth), width = query.shape, value.shape[3]
    require_shape(key, (batch, heads, tokens, depth), "key")
    require_shape(value, (batch, heads, tokens, width), "value")
    past = node.optional(3) or full((batch, heads, depth, width), 0, query.dtype)
    require_shape(past, (batch, heads, depth, width), "past_state")
    decay = _gate(node, 4, "decay", is_wanted="gated" in rule)
    rate = _gate(node, 5, "beta", is_wanted="delta" in rule)
    if decay:
        decay = elementwise(partial(apply, "exp"), split_heads(decay, heads))
        decay = broadcast_to(decay, key.shape)
    rate = rate and broadcast_to(rate, (batch, tokens, heads))
    factor = _scale(node.get("scale") or None, query)

    def advance(token: Index, state: Tensor) -> list[Tensor]:
        def decayed(at: Shape, row: Index, column: Index) -> Scalar:
            old = state[*at, row, column]
            return old * decay[*at, token, row] if decay else old

        def correction(item: Index, head: Index, column: Index) -> Scalar:
            at, wanted = (item, head), value[item, head, token, column]
            if rate is None:
                return wanted
            held = over(SUM, [depth], lambda row: decayed(at, row, column) * key[*at, token, row])
            return (wanted - held) * rate[item, token, head]

        update = compute((batch, heads, width), correction)

        def updated(item: Index, head: Index, row: Index, column: Index) -> Scalar:
            written = key[item, head, token, row] * update[item, head, column]
            return decayed((item, head), row, column) + written

        new = compute(state.shape, updated)
        shared = share_heads(new, outputs)

        def read(item: Index, head: Index, column: Index) -> Scalar:
            def term(row: Index) -> Scalar:
                return query[item, head, token, row] * shared[item, head, row, column]

            return over(SUM, [depth], term) * factor

        return [new, compute((batch, outputs, width), read), *[new] * (node.output_count > 2)]

    last, result, *states = recur(tokens, [convert(past, F32)], advance)
    result = convert(merge_heads(move_axis(result, 0, 2)), query.dtype)
    return [
        result,
        *(convert(x, past.dtype) for x in (last, *(move_axis(y, 0, 1) for y in states))),
    ]
