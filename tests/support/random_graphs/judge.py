"""Tells wrong values from those that rounding explains, by the spread of noisy interpreter runs."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

import tilefit
from support.random_graphs.arrays import F32, F64, HALVES, is_float
from tilefit.interpreter.evaluate import run_node, run_unit
from tilefit.ir import dtypes
from tilefit.ir.graph import Compute, Tensor
from tilefit.ir.reduction import Reduce
from tilefit.ir.scalar import TRANSCENDENTAL, Apply, Const
from tilefit.ir.term import find
from tilefit.tools.debug.agreement import ScaledTolerance, disagreement

_ULPS = 32  # of f32 or f64, within which values agree without more ado
_FUNCTION_ULPS = 7  # what docs/reference/numerics.md allows `tanh` and `erf`
_SUMS = ("MatMul", "Gemm", "Einsum", "Conv", "Reduce", "AveragePool", "GlobalAveragePool")
_NOISE_ULPS = 16
_WINOGRAD_ERROR = 2e-5  # of the largest result at a pixel
_ROUNDED_ONCE = ("Add", "Sub", "Mul")
_DECIDING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Cast"}
_DECIDING |= {"Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "ArgMax", "ArgMin", "TopK"}
_DECIDING |= {"QuantizeLinear", "Mod"}
_PATIENCE = 16  # times as many noisy runs, before a value is called wrong


def _eps(dtype):
    """Of the type that arithmetic on this one is done in."""
    return float(np.finfo(F64 if dtype == F64 else F32).eps)


class _Ulps(ScaledTolerance):
    """For each element by its own size, so that one huge value does not excuse the others."""

    def around(self, expected):
        bound = ScaledTolerance(_ULPS * _eps(expected.dtype), self.atol).around(expected)
        return bound + np.finfo(F64 if expected.dtype == F64 else F32).tiny  # it may be flushed


def _links(unit):
    """The f16 and bf16 tensors that may go unrounded: one op reads each, and decides nothing."""
    readers, stored = defaultdict(set), {x for graph in unit.graphs for x in graph.outputs}
    for node in (node for graph in unit.graphs for node in graph.nodes):
        for tensor in node.operands:
            readers[tensor].add(node.origins)
    return {
        tensor
        for tensor, (origins, *others) in readers.items()
        if tensor.dtype.numpy in HALVES
        and not (others or tensor in stored or any(origin.op in _DECIDING for origin in origins))
    }


def _exactly(term, values):
    return values


def _unrounded(links, node, arrays, symbols, noise=_exactly):
    """With all the extra precision that is allowed."""
    if not isinstance(node, Compute):
        arrays = {tensor: x.astype(tensor.dtype.numpy) for tensor, x in arrays.items()}
    elif node.result in links:
        node = replace(node, result=Tensor(dtypes.F32, node.result.shape))
    return run_node(node, arrays, symbols, noise)


def _shaken(rng, values, share):
    return np.asarray(values * (1 + share * rng.uniform(-1, 1, values.shape)), values.dtype)


def _noise(rng, term, values):
    if values.dtype.kind != "f" or isinstance(term, Const):
        return values
    shaken = _shaken(rng, values, _NOISE_ULPS * _eps(values.dtype))
    return np.where(np.isinf(shaken), values, shaken)


def _loosely(rng, links, winograd, exact, node, arrays, symbols):
    """Runs a node in one of the ways that docs/reference/numerics.md allows."""
    op, plain = node.origins[0].op if node.origins else "", exact.get(node.result)
    run = partial(_unrounded, links, node, arrays, symbols)
    result = run() if op in _ROUNDED_ONCE else run(partial(_noise, rng))
    if not is_float(result.dtype):
        return result
    body = node.body if isinstance(node, Compute) else getattr(node, "combine", 0)
    ops = {term.op for term in find(Apply, body)}
    if ops & set(TRANSCENDENTAL):
        result = _shaken(rng, result, _FUNCTION_ULPS * _eps(result.dtype))
    if op in ("Div", "Pow", "Sqrt"):  # whole results are exact
        result = np.where((own := run()) == np.floor(own), own, result)
    if op == "Softmax" and node.result.dtype.numpy in HALVES:
        # A matrix unit takes weights that are rounded before they are normalised.
        result = _shaken(rng, result, float(ml_dtypes.finfo(node.result.dtype.numpy).eps) / 2)
    if winograd and op == "Conv" and result.ndim == 4 and find(Reduce, body):
        sizes = np.abs(np.nan_to_num(result.astype(F64), nan=0, posinf=0, neginf=0))
        error = _WINOGRAD_ERROR * sizes.max(1, keepdims=True) * rng.uniform(-1, 1, result.shape)
        result = np.where(error == 0, result, result + error).astype(result.dtype)
    if rng.random() < 0.5:
        result = result.astype(node.result.dtype.numpy)
    if op not in _ROUNDED_ONCE and plain is not None and plain.shape == result.shape:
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

    def __init__(self, unit, inputs, winograd=False):
        self._run, self._exact, self._runs = partial(run_unit, unit, inputs), {}, []
        links, rng = _links(unit), np.random.default_rng(0)
        self._unrounded = partial(_unrounded, links)
        self._loosely = partial(_loosely, rng, links, winograd, self._exact)
        self.expected = self._run(run=self._recorded)
        self.excused = 0  # elements that are far off, and only noise explains

    def _recorded(self, node, arrays, symbols):
        self._exact[node.result] = run_node(node, arrays, symbols)
        return self._exact[node.result]

    def _noisy(self, number):
        while len(self._runs) <= number:
            try:
                results = self._run(run=self._unrounded if len(self._runs) == 1 else self._loosely)
            except tilefit.Error:  # noise has changed a size, which excuses nothing
                results = self.expected
            pairs = zip(results, self.expected, strict=True)
            self._runs.append([x.astype(y.dtype) if x.shape == y.shape else y for x, y in pairs])
        return self._runs[number]

    def _compare(self, actual, view, tolerance, batch):
        """Each trial is the farthest of `batch` runs."""
        expected, numbers = view(self.expected), iter(range(1 << 30))

        def rerun(_):
            farthest = expected
            for _ in range(batch):
                runs = zip(view(self._noisy(next(numbers))), farthest, expected, strict=True)
                farthest = [np.where(_distance(a, c) > _distance(b, c), a, b) for a, b, c in runs]
            return farthest

        return disagreement(view(actual), expected, rerun, tolerance)

    def objection(self, actual, signed_zeros=True):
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
                if not (problem := self._compare(actual, view, _Ulps(0, 0), batch)):
                    self.excused += sum(map(_count_far, actual, self.expected))
                    return None
        return problem


def _count_far(actual, expected):
    if not is_float(expected.dtype):
        return int((actual != expected).sum())
    sizes = np.abs(np.nan_to_num(expected.astype(F64), nan=0, posinf=0, neginf=0))
    share = max(1e-3, 4 * float(ml_dtypes.finfo(expected.dtype).eps))
    return int((_distance(actual, expected) > share * sizes.max(initial=0)).sum())
