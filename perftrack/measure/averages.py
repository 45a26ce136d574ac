"""Averages of timing samples."""

import statistics
from collections.abc import Sequence


def midmean(samples: Sequence[float]) -> float:
    """The mean of the middle half. Like a median it ignores outliers, but it resolves less than a tick."""
    quarter = len(samples) // 4
    return statistics.fmean(sorted(samples)[quarter : len(samples) - quarter])
