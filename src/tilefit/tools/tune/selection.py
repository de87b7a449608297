"""Whether a candidate plan is right, and faster beyond noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median

from tilefit.ir.dtypes import Array, DType
from tilefit.tools.comparing import Tolerance, compare, finite_magnitudes

Sample = Callable[[], float]

_SCREENING_ROUNDS = 4
_CONFIRMING_ROUNDS = 12
_MOST_LOST_ROUNDS = 1  # an equal plan gets through about once in 300 tries
_WORTHWHILE = 0.97  # of the time to beat
_HOPELESS = 1.25
_OF_THE_LARGEST = 1e-4  # what another order of sums, or Winograd's method, may change
FEWEST_SAMPLES = 2 * (_SCREENING_ROUNDS + _CONFIRMING_ROUNDS)  # that a win takes


def same_results(actual: Array, expected: Array, dtype: DType) -> bool:
    if actual.tobytes() == expected.tobytes():
        return True
    if not dtype.is_float:
        return False
    # A narrow result may round the other way, and a narrow operand on the way to it.
    step = 2.0 ** (1 - dtype.encoding.fraction) if dtype.is_narrow and dtype.encoding else 0
    largest = finite_magnitudes(expected).max(initial=0)
    tolerance = Tolerance(rtol=step, atol=largest * max(_OF_THE_LARGEST, step / 8))
    return compare(actual, expected, tolerance) is None


def _round(samples: Sequence[Sample], number: int) -> list[float]:
    """Each goes first in turn, so that none has the warmer cache or clock."""
    order = [(number + n) % len(samples) for n in range(len(samples))]
    times = {position: samples[position]() for position in order}
    return [times[position] for position in range(len(samples))]


def _is_promising(candidate: Sample, best: Sample) -> bool:
    rounds = []
    for number in range(_SCREENING_ROUNDS):
        rounds.append(_round((candidate, best), number))
        if number and all(own > other * _HOPELESS for own, other in rounds):
            return False
    return median(own - other * _WORTHWHILE for own, other in rounds) < 0


def race(candidate: Sample, incumbents: Sequence[Sample]) -> tuple[float, float] | None:
    """The seconds of the candidate and of the first incumbent, if it beats them all.

    The last is the fastest. Some candidates screen well by luck, so only fresh rounds count.
    """
    if not _is_promising(candidate, incumbents[-1]):
        return None
    rounds, lost = [], 0
    for number in range(_CONFIRMING_ROUNDS):
        own, *others = _round((candidate, *incumbents), number)
        rounds.append((own, min(others), others[0]))
        lost += own >= min(others)
        if lost > _MOST_LOST_ROUNDS:
            return None
    # On a busy machine, the system's time slices can fall on one side round after round.
    own, best, first = map(min, zip(*rounds, strict=True))
    is_steady = median(times[0] - times[1] * _WORTHWHILE for times in rounds) < 0
    return (own, first) if is_steady and own < best * _WORTHWHILE else None
