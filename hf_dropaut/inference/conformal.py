"""Split conformal prediction (Papadopoulos et al. 2002), as arithmetic.

A score says how badly a prediction missed the truth. A new row from the source of n scored ones is as likely to take
any rank among them as any other. So with a chance of at least c, its score is no higher than the ceil(c (n + 1))-th.
"""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from ..errors import DropAutError

COVERAGES = (*(Fraction(percent, 100) for percent in range(1, 100)), Fraction(995, 1000), Fraction(999, 1000))
ROUNDING = 1e-4  # of a score. Rows that tie with the threshold must not fall out when another batch rounds differently.
NORMAL_REACH = 1.96  # 95% of a normal variable lies within this many standard deviations
MOST_FROM_SAMPLES = 0.5  # the share of a variance that may follow the Monte Carlo samples


def thresholds(scores: np.ndarray) -> dict[str, float]:
    """For each coverage that so many rows can vouch for, the score that gives it."""
    ordered = np.sort(scores)
    ranks = {coverage: math.ceil(coverage * (len(ordered) + 1)) for coverage in COVERAGES}
    found = {f"{float(c):g}": float(ordered[rank - 1]) for c, rank in ranks.items() if rank <= len(ordered)}
    return {coverage: score for coverage, score in found.items() if math.isfinite(score)}


def threshold_for(saved: Mapping[str, float], coverage: float) -> float:
    """The threshold of the lowest saved coverage that is enough."""
    enough = [name for name in saved if float(name) >= coverage]
    if not enough:
        highest = max(map(float, saved), default=0)
        raise DropAutError(
            f"A coverage of {coverage:g} needs more validation rows than this model's run had. "
            f"Ask for {highest:g} or less, or train with more validation rows."
        )
    return saved[min(enough, key=float)] * (1 + ROUNDING)


def calibrated_deviation(variance: float, usual_variance: float, deviation: float) -> float:
    """A row's standard deviation, whose square is that of `deviation` on average.

    Dropout samples differ far less than a model errs, so their `variance` only says which rows are the less certain.
    """
    if not (usual_variance and deviation):
        return deviation
    share = min(usual_variance / deviation**2, MOST_FROM_SAMPLES)
    return deviation * math.sqrt(1 - share + share * variance / usual_variance)
