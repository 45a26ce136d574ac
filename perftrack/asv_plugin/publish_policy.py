"""asv's step fitting, and its settings for regressions, as the report takes them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from asv import step_detect
from asv.repo import NoSuchNameError

from perftrack.errors import PerftrackError
from perftrack.report.changes import Policy, default_threshold
from perftrack.report.model import SeriesKey

# The first pass costs the square of this for each point. Merging then makes pieces of any length.
_LONGEST_FIRST_PIECE = 10


def partition(values: list[float], penalty: float) -> list[int]:
    """asv's fit at one penalty. Its `detect_steps` searches for the penalty, at ten times the cost."""
    weights = [1.0] * len(values)
    costs = step_detect.get_mu_dist(values, weights)
    pieces = step_detect.solve_potts(values, weights, penalty, max_size=_LONGEST_FIRST_PIECE, mu_dist=costs)
    return list(step_detect.merge_pieces(penalty, *pieces, costs, max_size=2 * _LONGEST_FIRST_PIECE)[0])


def policies(
    conf: Any, repo: Any, series: Sequence[SeriesKey], branch: str, positions: Mapping[str, int]
) -> list[Policy]:
    """From `regressions_thresholds` and `regressions_first_commits`, by row."""
    for pattern, threshold in conf.regressions_thresholds.items():
        if not isinstance(threshold, int | float) or threshold <= 0:
            raise PerftrackError(f"regressions_thresholds: '{pattern}' needs a number above 0: {threshold!r}")
    settled = {
        pattern: math.inf if revision is None else positions.get(_resolve(repo, revision), -1)
        for pattern, revision in conf.regressions_first_commits.items()
    }
    found = []
    for key in series:
        name = f"{key.name}@{branch}"
        thresholds = _matching(conf.regressions_thresholds, name)
        threshold = max(thresholds, default=default_threshold(key.benchmark))
        found.append(Policy(threshold, max(_matching(settled, name), default=-1)))
    return found


def _resolve(repo: Any, revision: str) -> str:
    try:
        return str(repo.get_hash_from_name(revision))
    except NoSuchNameError:
        raise PerftrackError(f"regressions_first_commits: '{revision}' is not a commit.") from None


def _matching(settings: Mapping[str, float], name: str) -> Iterator[float]:
    for pattern, value in settings.items():
        try:
            if re.match(pattern, name):
                yield value
        except re.error as error:
            raise PerftrackError(
                f"asv.conf.json: '{pattern}' is not a regular expression: {error}"
            ) from error
