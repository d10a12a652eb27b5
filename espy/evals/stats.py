"""Intervals and paired tests. Each takes one score for each item, so repeats never count as more items."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ALPHA = 0.05
_Z = 1.959963984540054
# The 97.5% points of Student's t, for 1 to 6 degrees of freedom. Above that, a series gives them.
_T = (12.706204736, 4.302652730, 3.182446305, 2.776445105, 2.570581836, 2.446911851)
_MAX_EXACT_STEPS = 300_000  # The work after which an exact test gives way to the normal approximation.


class Estimate(NamedTuple):
    """A mean, and its 95% interval."""

    value: float
    low: float
    high: float


def mean_of(scores: Sequence[float]) -> Estimate:
    """Wilson's interval if every score is 0 or 1, and otherwise Student's."""
    count = len(scores)
    mean = math.fsum(scores) / count
    if all(score in (0, 1) for score in scores):
        pull = _Z**2 / count
        centre = (mean + pull / 2) / (1 + pull)
        margin = _Z * math.sqrt((mean * (1 - mean) + pull / 4) / count) / (1 + pull)
        return Estimate(mean, min(max(centre - margin, 0.0), mean), max(min(centre + margin, 1.0), mean))
    margin = _margin(math.fsum((score - mean) ** 2 for score in scores), count)
    if _are_fractions(scores):
        return Estimate(mean, max(mean - margin, 0.0), min(mean + margin, 1.0))
    return Estimate(mean, mean - margin, mean + margin)


def difference_of(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The mean of `first` less `second`, item by item.

    If every difference is a whole win, loss or tie, the interval is Bonett and Price's (2012), which adds
    one win and one loss. Otherwise it is Student's.
    """
    count = len(first)
    total = math.fsum(_gaps(first, second))
    mean = total / count
    bounded = _are_fractions(first) and _are_fractions(second)
    if bounded and all(abs(gap) in (0, 1) for gap in _gaps(first, second)):
        centre = total / (count + 2)
        unequal = (math.fsum(map(abs, _gaps(first, second))) + 2) / (count + 2)
        margin = _Z * math.sqrt((unequal - centre**2) / (count + 2))
    else:
        centre = mean
        margin = _margin(math.fsum((gap - mean) ** 2 for gap in _gaps(first, second)), count)
    limit = 1.0 if bounded else math.inf
    return Estimate(mean, min(max(centre - margin, -limit), mean), max(min(centre + margin, limit), mean))


def paired_p(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p of the paired permutation test. On scores of 0 and 1, it is McNemar's exact test."""
    scale = max(map(abs, _gaps(first, second)), default=0.0)
    if scale < 1e-12:
        return 1.0
    # In whole units, sums that should be equal are equal. This one divides by every number up to 16.
    unit = scale / (720_720 * 10**6)
    observed = 0
    squares = 0
    sizes: Counter[int] = Counter()
    for gap in _gaps(first, second):
        size = round(gap / unit)
        observed += size
        squares += size**2
        if size and len(sizes) <= 64:  # More sizes than this can never be counted exactly.
            sizes[abs(size)] += 1
    chances = _chances_of_sums(sizes)
    if chances is None:
        return math.erfc(abs(observed) / math.sqrt(2 * squares))
    least = abs(observed) - sizes.total()  # Each size may have been rounded by up to one unit.
    return min(math.fsum(chance for total, chance in chances if abs(total) >= least), 1.0)


def holm(ps: Sequence[float]) -> list[float]:
    """Holm's correction: the chance that any of the comparisons is a false alarm stays at `ALPHA`."""
    corrected = [1.0] * len(ps)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        highest = max(highest, ps[index] * (len(ps) - rank))
        corrected[index] = min(highest, 1.0)
    return corrected


def _gaps(first: Sequence[float], second: Sequence[float]) -> Iterator[float]:
    return (one - other for one, other in zip(first, second, strict=True))


def _are_fractions(scores: Sequence[float]) -> bool:
    return min(scores) >= 0 and max(scores) <= 1


def _margin(squared_deviations: float, count: int) -> float:
    if count < 2:
        return math.inf
    return _student(count - 1) * math.sqrt(squared_deviations / (count - 1) / count)


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's expansion about the normal one."""
    if freedom <= len(_T):
        return _T[freedom - 1]
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


def _chances_of_sums(sizes: Counter[int]) -> Iterator[tuple[int, float]] | None:
    """Each sum that the differences give when their signs are coin flips; or `None` if there are too many."""
    if len(sizes) == 1:
        [(size, count)] = sizes.items()
        return _flips(size, count)
    chances = {0: 1.0}
    steps = 0
    for size, count in sizes.items():
        steps += len(chances) * (count + 1)
        if steps > _MAX_EXACT_STEPS or count > 1000:
            return None
        combined: dict[int, float] = {}
        for added, likelihood in _flips(size, count):
            for total, chance in chances.items():
                combined[total + added] = combined.get(total + added, 0.0) + chance * likelihood
        chances = combined
    return iter(chances.items())


def _flips(size: int, count: int) -> Iterator[tuple[int, float]]:
    """Each sum of `count` differences of one size, with its chance."""
    whole = math.lgamma(count + 1) - count * math.log(2)
    for wins in range(count + 1):
        chance = math.exp(whole - math.lgamma(wins + 1) - math.lgamma(count - wins + 1))
        yield size * (2 * wins - count), chance
