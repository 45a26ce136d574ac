"""Splits one series into levels, and keeps the steps between them that stand out from its noise."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from perftrack.store.columns import Floats, Integers

Partition = Callable[[list[float], float], list[int]]
"""Fits constant pieces to values, at a penalty for each piece, and returns where each piece ends."""

# How many standard errors a step must reach. Fewer are needed if the launched kernels change with it.
_SIGNIFICANT, _SIGNIFICANT_WITH_CAUSE = 5.0, 3.0
_LEAST_NOISE = 0.001
# With so few points noise and steps look alike, so a timing's noise is capped at that of a 4 µs kernel.
_FEW_POINTS, _ASSUMED_NOISE = 4, 0.02
# A series with at most this many points is taken to be at least as noisy as the machine's other timings.
_TOO_FEW_TO_TRUST = 8
_SHORT_HISTORY = 30
_LARGEST_OUTLIER = math.log(1.25)
# A boundary stays plausible while its log likelihood is within this of the fitted one's.
_PLAUSIBLE_LOSS = 6.0


@dataclass(frozen=True)
class Level:
    first: int
    last: int
    value: float


@dataclass(frozen=True)
class Step:
    old: Level
    new: Level
    before: int
    """The last column that surely has the old level."""
    after: int
    """The first column that surely has the new one."""
    size: float
    """The log of new over old; in a series that reaches zero, the share of its largest value."""
    error: float
    """The standard error of `size`."""
    noise: float
    """The standard deviation of one point."""


@dataclass(frozen=True)
class Fit:
    levels: list[Level]
    steps: list[Step]


def fit_series(
    values: Floats,
    spreads: Floats,
    launches: Integers,
    timed: bool,
    threshold: float,
    partition: Partition,
    machine_noise: float = 0.0,
) -> Fit:
    """`values` has NaN for gaps, and `spreads` is the width of each one's 99% interval, where known."""
    columns = np.flatnonzero(~np.isnan(values))
    if not len(columns):
        return Fit([], [])
    values, launches = values[columns], launches[columns]
    y = np.log(values) if values.min() > 0 else values / (np.abs(values).max() or 1.0)
    least = math.log1p(threshold)
    noise = _noise(y, spreads[columns] / np.where(values > 0, values, np.inf), timed)
    if len(y) <= _TOO_FEW_TO_TRUST:
        noise = max(noise, machine_noise)
    if timed:
        y = _without_outliers(y, launches, noise)
    edges = [0, len(y)]
    if np.ptp(y) >= least:
        # The lower bound keeps the fit from following changes far below the threshold.
        penalty = max(0.8 * noise * math.log(len(y)), least / 4)
        edges = _pruned([0, *partition(y.tolist(), penalty)], y, launches, noise, least)
    levels = [
        Level(int(columns[start]), int(columns[end - 1]), float(np.median(values[start:end])))
        for start, end in itertools.pairwise(edges)
    ]
    steps = []
    for index, (old, new) in enumerate(itertools.pairwise(levels)):
        start, edge, end = edges[index : index + 3]
        medians = float(np.median(y[start:edge])), float(np.median(y[edge:end]))
        first, last = _plausible_edges(y[start:end], launches[start:end], edge - start, medians, noise)
        before, after = int(columns[start + first - 1]), int(columns[start + last])
        error = _standard_error(noise, edge - start, end - edge)
        steps.append(Step(old, new, before, after, medians[1] - medians[0], error, noise))
    return Fit(levels, steps)


def widened(step: Step, values: Floats, part: float) -> Step:
    """Widen a step's range of commits, in case it is two steps close together. `part` is the smaller."""
    reach = int(math.pi / 2 * (_SIGNIFICANT * step.noise / part) ** 2)
    columns = np.flatnonzero(~np.isnan(values))
    before, after = np.searchsorted(columns, [step.before, step.after])
    first, last = int(columns[max(before - reach, 0)]), int(columns[min(after + reach, len(columns) - 1)])
    return dataclasses.replace(step, before=max(first, step.old.first), after=min(last, step.new.last))


def _noise(y: Floats, relative_spreads: Floats, timed: bool) -> float:
    """The standard deviation of one point, from the differences of neighbours, which is robust to steps."""
    differences = np.sort(np.abs(np.diff(y)))
    few = len(y) <= _FEW_POINTS
    if len(y) < 2 or (not timed and (few or differences[len(differences) // 4] == 0)):
        return _LEAST_NOISE
    noise = float(differences[(len(differences) - 1) // 2]) / 0.954
    if few:
        noise = min(noise, _ASSUMED_NOISE)
    known = relative_spreads[np.isfinite(relative_spreads)]
    if len(y) < _SHORT_HISTORY and len(known):
        noise = max(noise, float(np.median(known)) / (2 * 2.576))
    return max(noise, _LEAST_NOISE)


def _without_outliers(y: Floats, launches: Integers, noise: float) -> Floats:
    """Smooth out each point that is a little off both its neighbours but launches the kernels of one."""
    if len(y) < 3:
        return y
    middle = np.median([y[:-2], y[1:-1], y[2:]], axis=0)
    distance = np.abs(y[1:-1] - middle)
    same_kernels = (launches[1:-1] == launches[:-2]) | (launches[1:-1] == launches[2:])
    outlier = (distance > 3 * noise) & (distance < _LARGEST_OUTLIER) & same_kernels
    return np.concatenate([y[:1], np.where(outlier, middle, y[1:-1]), y[-1:]])


def _standard_error(noise: float, *counts: int) -> float:
    # A median of many points varies π/2 times as much as their mean.
    return noise * math.sqrt(sum((1 if count < 3 else math.pi / 2) / count for count in counts))


def _pruned(edges: list[int], y: Floats, launches: Integers, noise: float, least: float) -> list[int]:
    """Drop the weakest step until every one left is both large and significant."""

    @functools.cache
    def strength(start: int, edge: int, end: int) -> float:
        size = abs(float(np.median(y[edge:end]) - np.median(y[start:edge])))
        needed = _SIGNIFICANT if launches[edge - 1] == launches[edge] else _SIGNIFICANT_WITH_CAUSE
        return size / max(least, needed * _standard_error(noise, edge - start, end - edge))

    while len(edges) > 2:
        weakest, index = min((strength(*edges[i - 1 : i + 2]), i) for i in range(1, len(edges) - 1))
        if weakest >= 1:
            break
        edges = edges[:index] + edges[index + 1 :]
    return edges


def _plausible_edges(
    y: Floats, launches: Integers, fitted: int, medians: tuple[float, float], noise: float
) -> tuple[int, int]:
    """The earliest and the latest index at which the new level may begin."""
    # A Gaussian likelihood, with points beyond either level clamped to that level.
    weight = abs(medians[1] - medians[0]) / (2 * noise**2)
    loss = weight * np.cumsum(np.abs(y - medians[0]) - np.abs(y - medians[1]))[:-1]
    edges = np.flatnonzero(loss <= loss[fitted - 1] + _PLAUSIBLE_LOSS) + 1
    first, last = int(edges[0]), int(edges[-1])
    relaunched = [edge for edge in range(first, last + 1) if launches[edge - 1] != launches[edge]]
    return (relaunched[0], relaunched[0]) if len(relaunched) == 1 else (first, last)
