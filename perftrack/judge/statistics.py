"""Inference over process pairs.

Repeats within one process share its memory placement and its clocks, so they are not independent. Each
pair of fresh processes gives one number, the log of head's time over base's, and only those are counted.
Decisions take those logs with the sign that makes worse positive.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

SCREENING_PAIRS = 3
PAIRS_PER_LOOK = 4
LOOKS = 4
"""How many rounds of confirming pairs a series can get, with a decision after each."""
FAMILY_ERROR_RATE = 0.05
"""An upper bound on the chance of any false alarm in one run, even with a threshold of zero."""

Finding = Literal["worse", "better", "same", "undecided"]


@dataclass(frozen=True)
class Ratio:
    """Head over base, with its 95% confidence interval."""

    value: float
    low: float
    high: float


def log_rise(base: float, head: float) -> float:
    """The log of the ratio, positive if the value rose. Negative values have a ratio too."""
    if has_ratio(base, head) and base != head:
        return math.copysign(math.log(abs(head)) - math.log(abs(base)), head - base)
    # From, to or across zero, it counts as a thousandfold change.
    return 0.0 if base == head else math.copysign(math.log(1000), head - base)


def has_ratio(base: float, head: float) -> bool:
    return base == head or min(base, head) > 0 or max(base, head) < 0


def estimate(log_ratios: Sequence[float]) -> Ratio:
    return ratio_within(statistics.fmean(log_ratios), _margin(log_ratios, 0.025))


def ratio_within(log_ratio: float, margin: float) -> Ratio:
    return Ratio(*(math.exp(min(log_ratio + step, 700)) for step in (0, -margin, margin)))


def student(degrees: float, tail: float) -> float:
    """How many standard errors leave this much probability above them."""
    return float(stdtrit(degrees, 1 - tail))


def is_suspect(log_ratios: Sequence[float], threshold: float, resolution: float = 0.0) -> bool:
    """Whether screening calls for confirmation. Half the threshold, so that noise hides no slowdown."""
    mean, limit = statistics.fmean(log_ratios), math.log1p(max(threshold, resolution))
    return mean > limit / 2 or mean < -limit


def decide(
    log_ratios: Sequence[float], threshold: float, series_count: int, resolution: float = 0.0
) -> Finding:
    """Takes the confirming pairs alone: screening picks extreme values, so its pairs are biased.

    A change must reach the threshold, and differ from zero at a level that is corrected for the number of
    series and looks (Bonferroni).
    A change known to be under `resolution`, a share of the base, counts as none.
    """
    mean, limit = statistics.fmean(log_ratios), math.log1p(threshold)
    if abs(mean) >= limit and abs(mean) > _margin(log_ratios, FAMILY_ERROR_RATE / (series_count * LOOKS)):
        return "worse" if mean > 0 else "better"
    limit = math.log1p(max(threshold, resolution))
    return "same" if -limit < mean < limit - _margin(log_ratios, 0.01) else "undecided"


def _margin(values: Sequence[float], tail: float) -> float:
    if len(values) < 2:
        return math.inf
    return student(len(values) - 1, tail) * statistics.stdev(values) / math.sqrt(len(values))
