"""Applies the keys `regressions_thresholds` and `regressions_first_commits` of asv.conf.json."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perftrack.errors import PerftrackError
from perftrack.judge.kinds import threshold_of
from perftrack.project.commits import CommitLog
from perftrack.store.benchmarks import SeriesKey


@dataclass(frozen=True)
class Policy:
    """What counts as a change in one series."""

    threshold: float
    ignored_until: float = -1
    """Regressions up to this position on the branch are not open."""


def policies(conf: Any, series: Sequence[SeriesKey], log: CommitLog, branch: str) -> list[Policy]:
    """One for each series, by row."""
    for pattern, threshold in conf.regressions_thresholds.items():
        if not isinstance(threshold, int | float) or threshold <= 0:
            raise PerftrackError(f"regressions_thresholds: '{pattern}' needs a number above 0: {threshold!r}")
    first_positions = {}
    for pattern, revision in conf.regressions_first_commits.items():
        if revision is None:
            first_positions[pattern] = math.inf
        elif log.repository.has(revision):
            first_positions[pattern] = log.positions[branch].get(log.repository.resolve(revision), -1)
        else:
            raise PerftrackError(f"regressions_first_commits: '{revision}' is not a commit.")

    def largest(settings: Mapping[str, float], key: SeriesKey, default: float) -> float:
        try:
            found = [
                value for pattern, value in settings.items() if re.match(pattern, f"{key.name}@{branch}")
            ]
        except re.error as error:
            raise PerftrackError(
                f"asv.conf.json: '{error.pattern!s}' is not a regular expression: {error}"
            ) from error
        return max(found, default=default)

    return [
        Policy(
            largest(conf.regressions_thresholds, key, threshold_of(key.benchmark)),
            largest(first_positions, key, -1),
        )
        for key in series
    ]
