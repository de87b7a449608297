"""The activation functions of neural networks."""

from __future__ import annotations

import math

from tilefit.ir.dtypes import DType
from tilefit.ir.scalar import Scalar, apply, cast, select
from tilefit.ops.scalars.formulas import clip, expm1, log1p


def relu(x: Scalar) -> Scalar:
    return apply("max", x, 0)


def leaky_relu(x: Scalar, slope: Scalar | float) -> Scalar:
    return select(x < 0, x * slope, x)


def thresholded_relu(x: Scalar, threshold: float) -> Scalar:
    return select(x > threshold, x, 0)


def elu(x: Scalar, alpha: Scalar | float, exponent: Scalar | None = None) -> Scalar:
    """Some variants give the negative side an `exponent` other than `x`."""
    return select(x < 0, alpha * expm1(x if exponent is None else exponent), x)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


def hard_sigmoid(x: Scalar, slope: float = 1 / 6, offset: float = 0.5) -> Scalar:
    return clip(x * slope + offset, 0, 1)


def swish(x: Scalar, alpha: float = 1) -> Scalar:
    return x * sigmoid(x if alpha == 1 else x * alpha)


def hard_swish(x: Scalar) -> Scalar:
    return x * hard_sigmoid(x)


def softplus(x: Scalar) -> Scalar:
    return relu(x) + log1p(apply("exp", -abs(x)))


def softsign(x: Scalar) -> Scalar:
    return x / (1 + abs(x))


def mish(x: Scalar) -> Scalar:
    return x * apply("tanh", softplus(x))


def gelu(x: Scalar, *, with_tanh: bool) -> Scalar:
    if with_tanh:
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def swiglu(
    gate: Scalar,
    value: Scalar,
    *,
    alpha: float = 1,
    beta: float = 0,
    limit: float | None = None,
    gate_type: DType | None = None,
) -> Scalar:
    """`swish(gate) * (value + beta)`, within a limit. The swish is rounded to any `gate_type`."""
    if limit is not None:
        gate, value = apply("min", gate, limit), clip(value, -limit, limit)
    gate = swish(gate, alpha)
    if gate_type:
        gate = cast(cast(gate, gate_type), gate.dtype)
    return gate * (value + beta if beta else value)
