"""Special functions and functions of bits, against Python's and NumPy's own."""

import math

import numpy as np
import pytest

from support.library import run_ops
from support.mlir import sample
from tilefit.ops.elementwise import elementwise
from tilefit.ops.scalars import bits, special


def each(formulas, *arrays):
    return run_ops(lambda *xs: [elementwise(formula, *xs) for formula in formulas], *arrays)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_special_functions(dtype, tolerance):
    x = np.array([0.01, 0.3, 0.99, 1, 2, 3.5, 8.9, 9.1, 40, -0.4, -5.25], dtype)
    formulas = [special.lgamma, special.digamma, special.bessel_i1e]
    lgamma, digamma, bessel = each(formulas, x)
    exact = x.astype(float)
    terms = [
        (exact / 2) ** (2 * k + 1) / float(math.factorial(k)) ** 2 / (k + 1) for k in range(80)
    ]
    np.testing.assert_allclose(lgamma, list(map(math.lgamma, exact)), tolerance, tolerance)
    np.testing.assert_allclose(bessel, sum(terms) * np.exp(-abs(exact)), tolerance)
    at_3_5 = 46 / 15 - np.euler_gamma - math.log(4)
    np.testing.assert_allclose(
        digamma[3:6], [-np.euler_gamma, 1 - np.euler_gamma, at_3_5], tolerance
    )
    slopes = [(math.lgamma(v + 1e-5) - math.lgamma(v - 1e-5)) / 2e-5 for v in exact]
    np.testing.assert_allclose(digamma, slopes, 1e-5)
    (got,) = each([special.polygamma], np.array([1, 1, 3], dtype), np.array([1, 0.5, 1], dtype))
    np.testing.assert_allclose(got, [math.pi**2 / 6, math.pi**2 / 2, math.pi**4 / 15], tolerance)
    y = np.array([0, 1e-9, 0.2, -0.7, 0.999, 1 - np.finfo(dtype).epsneg, 1, 2], dtype)
    (got,) = each([special.erf_inverse], y)
    np.testing.assert_allclose(list(map(math.erf, got)), [*y[:-1], np.nan], tolerance)
    assert math.erfc(got[5]) == pytest.approx(1 - y[5], rel=30 * tolerance, abs=0)


@pytest.mark.parametrize("element", ["i8", "ui32", "i64"])
def test_bit_counts(element):
    x = sample(40, element=element)
    width = 8 * x.itemsize
    x >>= (np.arange(40) * 2 % width).astype(x.dtype)
    ones, zeros = each([bits.count_ones, bits.leading_zeros], x)
    patterns = [int(value) % (1 << width) for value in x]
    assert ones.tolist() == [n.bit_count() for n in patterns]
    assert zeros.tolist() == [width - n.bit_length() for n in patterns]


def test_neighbours_and_shorter_formats():
    x = np.float32([0, -0.0, 1, -1, np.inf, 3.14159, 65520, 1e-5, np.nan, 2049])
    y = np.float32([-1, 0, 2, 0, 0, 3.14159, -np.inf, 1, 1, np.nan])
    (got,) = each([lambda a, b: bits.next_after(a, b, a.dtype)], x, y)
    np.testing.assert_array_equal(got, np.nextafter(x, y))
    (got,) = each([lambda a: bits.with_precision(a, 5, 10)], x)
    np.testing.assert_array_equal(got, [0, 0, 1, -1, np.inf, 3.140625, np.inf, 0, np.nan, 2048])
