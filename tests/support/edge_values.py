"""The values at the edges of each type, and strict comparisons."""

import numpy as np

from tilefit.ir.dtypes import BOOL, I8, I16, I32, I64, U8, U16, U32, U64

INTEGERS = [I8, U8, I16, U16, I32, U32, I64, U64]


def edges(dtype):
    rng = np.random.default_rng(0)
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_float:
        sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 127.5, 128, 255.9, 256, 32768, 65535.5, 1e-30, 3e38]
        sizes += [2.0**n + d for n in (23, 31, 32, 63, 64) for d in (-(2.0 ** (n - 24)), 0)]
        sizes += [np.inf, np.nan, *2 ** rng.uniform(0, 64, 6)]
        return np.array([*sizes, *np.negative(sizes)], dtype.numpy)
    bits = 8 * dtype.size
    sizes = [0, 1, 2, 3, 7, *(2**n + d for n in (7, 16, 31, 32, bits - 1) for d in (-1, 0, 1))]
    sizes += [
        (1 << 24) + 1,
        (1 << 55) + (1 << 31),
        (1 << 55) + (1 << 31) + 1,
        (3 << 31) + (1 << 56),
    ]
    sizes += [
        int(x) >> n for x, n in zip(rng.integers(0, 1 << 63, 7), range(0, 35, 5), strict=True)
    ]
    patterns = sorted({sign * size % (1 << bits) for size in sizes for sign in (1, -1)})
    return np.array(patterns, f"u{dtype.size}").view(dtype.numpy)


def pairs_of(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def assert_same(actual, expected, what):
    np.testing.assert_array_equal(actual, expected, err_msg=str(what), strict=True)
    if expected.dtype.kind == "f":
        is_number = ~np.isnan(expected)
        signs = np.signbit(actual[is_number]), np.signbit(expected[is_number])
        np.testing.assert_array_equal(*signs, err_msg=f"signs of {what}")


def ulps(actual, exact):
    """The largest error. What is not a normal number must be as NumPy rounds it, or zero."""
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    is_tiny = np.abs(rounded) < np.finfo(np.float32).tiny
    is_normal = np.isfinite(rounded) & ~is_tiny
    assert (np.abs(actual[is_tiny]) <= np.finfo(np.float32).tiny).all()
    is_special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(actual[is_special], rounded[is_special], "special values")
    errors = np.abs(actual[is_normal] - exact[is_normal])
    return (errors / 2.0 ** (np.frexp(exact[is_normal])[1] - 24)).max()
