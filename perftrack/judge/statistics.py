"""Inference over process pairs.

Repeats within one process share its memory placement and its clocks, so they are not independent. Each
pair of fresh processes gives one number, the log of head's time over base's, and only those are counted.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

from perftrack.judge.kinds import is_worse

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


def estimate(log_ratios: Sequence[float]) -> Ratio:
    mean, margin = statistics.fmean(log_ratios), _margin(log_ratios, 0.025)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(min(mean + margin, 700)))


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
        return "worse" if is_worse(mean) else "better"
    limit = math.log1p(max(threshold, resolution))
    return "same" if -limit < mean < limit - _margin(log_ratios, 0.01) else "undecided"


def _margin(values: Sequence[float], tail: float) -> float:
    if len(values) < 2:
        return math.inf
    return float(stdtrit(len(values) - 1, 1 - tail)) * statistics.stdev(values) / math.sqrt(len(values))
