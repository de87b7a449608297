"""A complex number as two scalars, and its functions. Branch cuts are those of C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilefit.ir.dtypes import DType
from tilefit.ir.scalar import Scalar, apply, cast, const, select
from tilefit.ops.scalars import formulas as real


@dataclass(frozen=True)
class Complex:
    real: Scalar
    imag: Scalar

    @property
    def dtype(self) -> DType:
        """That of its parts."""
        return self.real.dtype

    def _like(self, other: Complex | Scalar | complex) -> Complex:
        return as_complex(other, self.dtype)

    def __add__(self, other: Complex | Scalar | complex) -> Complex:
        other = self._like(other)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex | Scalar | complex) -> Complex:
        other = self._like(other)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex | Scalar | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex | Scalar | float) -> Complex:
        """By Smith's method, in which no square overflows."""
        if not isinstance(other, Complex):
            return Complex(self.real / other, self.imag / other)
        is_steep = abs(other.real) < abs(other.imag)
        top, bottom = (choose(is_steep, _clockwise(z), z) for z in (self, other))
        slope = select(apply("eq", bottom.imag, 0), 0, bottom.imag / bottom.real)
        turned = Complex(top.real + top.imag * slope, top.imag - top.real * slope)
        return turned / (bottom.real + bottom.imag * slope)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __abs__(self) -> Scalar:
        return real.hypot(self.real, self.imag)


def as_complex(value: Complex | Scalar | complex, dtype: DType) -> Complex:
    """With parts of this type."""
    if isinstance(value, Complex):
        return Complex(cast(value.real, dtype), cast(value.imag, dtype))
    if isinstance(value, Scalar):
        return Complex(cast(value, dtype), const(0, dtype))
    return Complex(const(value.real, dtype), const(value.imag, dtype))


def choose(condition: Scalar, a: Complex, b: Complex) -> Complex:
    return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def equal(a: Complex, b: Complex) -> Scalar:
    return apply("eq", a.real, b.real) & apply("eq", a.imag, b.imag)


def is_zero(z: Complex) -> Scalar:
    return equal(z, as_complex(0, z.dtype))


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def _clockwise(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _anticlockwise(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def angle(z: Complex) -> Scalar:
    return real.atan2(z.imag, z.real)


def polar(size: Scalar, turn: Scalar) -> Complex:
    imag = select(apply("eq", turn, 0), turn, size * apply("sin", turn))  # the size may be infinite
    return Complex(size * apply("cos", turn), imag)


def sign(z: Complex) -> Complex:
    return choose(is_zero(z), z, z / abs(z))


def reciprocal(z: Complex) -> Complex:
    return as_complex(1, z.dtype) / z


def exp(z: Complex) -> Complex:
    return polar(apply("exp", z.real), z.imag)


def expm1(z: Complex) -> Complex:
    half = apply("sin", z.imag * 0.5)
    return Complex(real.expm1(z.real) * apply("cos", z.imag) - 2 * half * half, exp(z).imag)


def log(z: Complex) -> Complex:
    return Complex(apply("log", abs(z)), angle(z))


def log1p(z: Complex) -> Complex:
    whole = log(Complex(z.real + 1, z.imag))
    small = real.log1p(z.real * (z.real + 2) + z.imag * z.imag) * 0.5
    return Complex(select(abs(z) < 0.5, small, whole.real), whole.imag)


def sqrt(z: Complex) -> Complex:
    large = apply("sqrt", abs(z) * 0.5 + abs(z.real) * 0.5)
    small = select(is_zero(z), 0, abs(z.imag) / (2 * large))
    root = choose(z.real < 0, Complex(small, large), Complex(large, small))
    return Complex(root.real, real.copy_sign(root.imag, z.imag))


def power(z: Complex, exponent: Complex) -> Complex:
    result = choose(is_zero(z) & (exponent.real > 0), z, exp(log(z) * exponent))
    return choose(is_zero(exponent), as_complex(1, z.dtype), result)


def sinh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(real.sinh(x) * apply("cos", y), real.cosh(x) * apply("sin", y))


def cosh(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(real.cosh(x) * apply("cos", y), real.sinh(x) * apply("sin", y))


def tanh(z: Complex) -> Complex:
    """By the sum formula. Neither factor overflows, as a quotient of `sinh` and `cosh` would."""
    t, u, c = apply("tanh", z.real), real.tan(z.imag), real.cosh(z.real)
    return Complex(t * (1 + u * u), u / c / c) / (1 + t * t * u * u)


# By their names in C, as `FLOAT_FUNCTIONS`.
COMPLEX_FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, sqrt, sinh, cosh, tanh)},
    "rsqrt": lambda z: reciprocal(sqrt(z)),
    "sin": lambda z: _clockwise(sinh(_anticlockwise(z))),
    "cos": lambda z: cosh(_anticlockwise(z)),
    "tan": lambda z: _clockwise(tanh(_anticlockwise(z))),
}
