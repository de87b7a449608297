"""Tells wrong values from those that rounding explains, by the spread of noisy interpreter runs."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from random_graphs.arrays import F32, F64, HALVES, is_float
from tilefit.ir import dtypes
from tilefit.ir.graph import Compute, Tensor
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import TRANSCENDENTAL, Apply
from tilefit.ir.term import find
from tilefit.reference.interpreter import run_node, run_unit
from tilefit.tools.debug.agreement import Tolerance, disagreement

_ULPS = 32  # of f32 or f64, within which values agree without more ado
_FUNCTION_ULPS = 7  # what docs/usage.md allows `tanh` and `erf`
_SUMS = ("MatMul", "Gemm", "Einsum", "Conv", "Reduce", "AveragePool", "GlobalAveragePool")
_PATIENCE = 16  # times as many noisy runs, before a value is called wrong


def _eps(dtype):
    """Of the type that arithmetic on this one is done in."""
    return float(np.finfo(F64 if dtype == F64 else F32).eps)


class _Ulps(Tolerance):
    """For each element by its own size, so that one huge value does not excuse the others."""

    def around(self, expected):
        bound = Tolerance(_ULPS * _eps(expected.dtype), self.atol).around(expected)
        return bound + np.finfo(F64 if expected.dtype == F64 else F32).tiny  # it may be flushed


def _unrounded(node, arrays, symbols, noise=lambda term, values: values):
    """As if no f16 or bf16 tensor were ever stored."""
    if not isinstance(node, Compute):
        arrays = {tensor: x.astype(tensor.dtype.numpy) for tensor, x in arrays.items()}
    elif node.result.dtype.numpy in HALVES:
        node = replace(node, result=Tensor(dtypes.F32, node.result.shape))
    return run_node(node, arrays, symbols, noise)


def _loosely(noise, rng, exact, node, arrays, symbols):
    """Runs a node in one of the ways that docs/usage.md allows."""
    plain, result = exact.get(node.result), _unrounded(node, arrays, symbols, noise)
    if rng.random() < 0.5:
        result = result.astype(node.result.dtype.numpy)
    if not is_float(result.dtype):
        return result
    body = node.body if isinstance(node, Compute) else getattr(node, "combine", 0)
    ops = {term.op for term in find(Apply, body)}
    if ops & set(TRANSCENDENTAL):
        error = _FUNCTION_ULPS * _eps(result.dtype) * rng.uniform(-1, 1, result.shape)
        result = np.asarray(result * (1 + error), result.dtype)
    if plain is not None and plain.shape == result.shape:
        # What noise moves across zero may be just zero, which noise itself would seldom give.
        crosses = np.sign(result) * np.sign(plain) < 0
        result = np.where(crosses & (rng.random(result.shape) < 0.3), np.zeros_like(result), result)
    is_sum = any(origin.label.startswith(_SUMS) for origin in node.origins)
    if ops & {"min", "max"} or is_sum or find(Reduce, body) or not isinstance(node, Compute):
        # Which of two zeros is the larger, or what a sum of them is, nobody says.
        result = np.where((result == 0) & (rng.random(result.shape) < 0.5), -result, result)
    return result


def _distance(a, b):
    apart = np.abs(a.astype(F64) - b.astype(F64))
    same = (a == b) | ((a != a) & (b != b))
    return np.where(same, 0, np.nan_to_num(np.maximum(apart, 1e-300), nan=np.inf, posinf=np.inf))


class Judge:
    """Holds the interpreter's results for one call, and compares others with them."""

    def __init__(self, unit, inputs):
        self._run, self._rng = partial(run_unit, unit, inputs), np.random.default_rng(0)
        self._exact, self._runs = {}, []
        self.expected = self._run(run=self._recorded)
        self.excused = 0  # elements that are far off, and only noise explains

    def _recorded(self, node, arrays, symbols):
        self._exact[node.result] = run_node(node, arrays, symbols)
        return self._exact[node.result]

    def _noisy(self, number, noise):
        while len(self._runs) <= number:
            loosely = partial(_loosely, noise, self._rng, self._exact)
            results = self._run(run=_unrounded if len(self._runs) == 1 else loosely)
            pairs = zip(results, self.expected, strict=True)
            self._runs.append([x.astype(wanted.dtype) for x, wanted in pairs])
        return self._runs[number]

    def _compare(self, actual, view, tolerance, batch):
        """Each trial is the farthest of `batch` runs."""
        expected, numbers = view(self.expected), iter(range(1 << 30))

        def rerun(noise):
            farthest = expected
            for _ in range(batch):
                runs = zip(view(self._noisy(next(numbers), noise)), farthest, expected, strict=True)
                farthest = [np.where(_distance(a, c) > _distance(b, c), a, b) for a, b, c in runs]
            return farthest

        return disagreement(view(actual), expected, rerun, tolerance)

    def objection(self, actual, share_of_largest=0.0, signed_zeros=True):
        """Describes the first result that is wrong, if any is."""
        for got, wanted in zip(actual, self.expected, strict=True):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"{got.shape} of {got.dtype}, not {wanted.shape} of {wanted.dtype}"
        zeros = {
            n: (got == 0) & (wanted == 0)
            for n, (got, wanted) in enumerate(zip(actual, self.expected, strict=True))
            if signed_zeros and is_float(got.dtype)
        }

        def view(results):
            return [*results, *(np.signbit(results[n]) & both for n, both in zeros.items())]

        with np.errstate(all="ignore"):
            for batch in (1, _PATIENCE):
                if not (problem := self._compare(actual, view, _Ulps(0, share_of_largest), batch)):
                    self.excused += sum(map(_count_far, actual, self.expected))
                    return None
        return problem


def _count_far(actual, expected):
    if not is_float(expected.dtype):
        return int((actual != expected).sum())
    sizes = np.abs(np.nan_to_num(expected.astype(F64), nan=0, posinf=0, neginf=0))
    share = max(1e-3, 4 * float(ml_dtypes.finfo(expected.dtype).eps))
    return int((_distance(actual, expected) > share * sizes.max(initial=1e-3)).sum())
