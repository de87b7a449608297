"""Linear attention, which keeps a matrix for each head in place of a cache."""

from __future__ import annotations

from functools import partial

from tilefit.ir.dtypes import F32
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Shape
from tilefit.ir.reduction import SUM
from tilefit.ir.scalar import Scalar, apply
from tilefit.ops.attention.dot_product import score_scale
from tilefit.ops.attention.heads import share_heads
from tilefit.ops.builder import compute, over
from tilefit.ops.elementwise import broadcast_to, convert, elementwise
from tilefit.ops.flow.loops import recur
from tilefit.ops.movement import move_axis


def recurrent_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor,
    *,
    scale: float | None = None,
    log_decay: Tensor | None = None,
    rate: Tensor | None = None,
    every_state: bool = False,
) -> list[Tensor]:
    """The result and the last state; with `every_state`, also the state after each token.

    The operands are (batch, head, token, feature), and a state is (batch, head, key's feature,
    value's feature). `log_decay` broadcasts to the keys. A `rate`, which broadcasts to (batch,
    token, head), asks for the delta rule: a token writes only what the state does not hold yet.
    """
    (batch, heads, tokens, key_size), value_size = key.shape, value.shape[3]
    outputs, gain = query.shape[1], score_scale(query, scale)
    decay = log_decay and broadcast_to(elementwise(partial(apply, "exp"), log_decay), key.shape)
    rates = rate and broadcast_to(rate, (batch, tokens, heads))

    def advance(token: Index, state: Tensor) -> list[Tensor]:
        def decayed(at: Shape, row: Index, column: Index) -> Scalar:
            old = state[*at, row, column]
            return old * decay[*at, token, row] if decay else old

        def correction(item: Index, head: Index, column: Index) -> Scalar:
            at, wanted = (item, head), value[item, head, token, column]
            if rates is None:
                return wanted
            held = over(SUM, [key_size], lambda k: decayed(at, k, column) * key[*at, token, k])
            return (wanted - held) * rates[item, token, head]

        update = compute((batch, heads, value_size), correction)

        def updated(item: Index, head: Index, row: Index, column: Index) -> Scalar:
            written = key[item, head, token, row] * update[item, head, column]
            return decayed((item, head), row, column) + written

        new = compute(state.shape, updated)
        shared = share_heads(new, outputs)

        def read(item: Index, head: Index, column: Index) -> Scalar:
            def term(row: Index) -> Scalar:
                return query[item, head, token, row] * shared[item, head, row, column]

            return over(SUM, [key_size], term) * gain

        return [new, compute((batch, outputs, value_size), read), *[new] * every_state]

    last, result, *states = recur(tokens, [convert(past, F32)], advance)
    states = [last, *(move_axis(each, 0, 1) for each in states)]
    return [
        convert(move_axis(result, 0, 2), query.dtype),
        *(convert(x, past.dtype) for x in states),
    ]
