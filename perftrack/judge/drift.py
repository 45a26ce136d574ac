"""Estimates how much of a step in a timing came from the machine rather than from a commit."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from perftrack.judge.history import Track
from perftrack.judge.kinds import is_time
from perftrack.judge.steps import Level, Step
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import Floats, Integers

_WINDOW, _NOISE_PAIRS = 9, 29
_MIN_SERIES, _MIN_AGREEMENT = 5, 0.8
# If every series moves by more than this, a commit is the likelier cause, so it is not counted as drift.
_MAX_COMMON_SHIFT = math.log(1.25)
# Five standard deviations of the difference between two points.
_APART = 5 * math.sqrt(2)


@dataclass(frozen=True)
class Drift:
    size: float = 0.0
    """The log of a ratio, as a step's size is."""
    evidence: Literal["", "own peer", "all peers", "other series"] = ""
    """What else moved by that much."""
    own_peer: float | None = None
    """How far the series' own best peer moved between the step's two ends. `size` is of whole levels."""


class DriftEstimator:
    def __init__(self, track: Track, series: Sequence[SeriesKey]) -> None:
        self._track = track
        self._rows = timing_rows(series)

    def across(self, key: SeriesKey, step: Step) -> Drift:
        if not is_time(key.benchmark):
            return Drift()
        track, ends = self._track, (key.row, [step.before, step.after])
        # A run measures its peers only once, so they cannot show drift within that run.
        best = functools.reduce(np.fmin, (peer[ends] for peer in track.peers.values()), np.full(2, np.nan))
        stale = len(set(track.run[ends])) == 1 and len(set(best)) == 1
        if not stale:
            sides = _sample(step.old), _sample(step.new)
            own = self._own_shift(key, *sides)
            at_ends = self._own_shift(key, np.array([step.before]), np.array([step.after]))
            # A slow host delays short calls and hardly long ones, so a wall time goes by its own peer.
            if key.benchmark.wall and own is not None:
                return Drift(own, "own peer", at_ends)
            on_host = key.benchmark.wall or key.benchmark.entry.get("subject") == "first call"
            if len(shifts := self._peer_shifts(self._rows[on_host], *sides)):
                # One peer is as noisy as the series, so all are pooled unless this one clearly stands apart.
                pooled = float(np.median(shifts))
                if own is not None and abs(own - pooled) > max(_APART * step.noise, abs(pooled) / 2):
                    return Drift(own, "own peer", at_ends)
                return Drift(pooled, "all peers", at_ends)
        return self._common_shift(step)

    def _own_shift(self, key: SeriesKey, before: Integers, after: Integers) -> float | None:
        return next(map(float, self._peer_shifts(np.array([key.row]), before, after)), None)

    def _peer_shifts(self, rows: Integers, before: Integers, after: Integers) -> Floats:
        """Of the best peer that both sides have. One that is added or dropped says nothing of the machine."""
        best = np.full((2, len(rows)), np.nan)
        for values in self._track.peers.values():
            sides = _medians(values, rows, before, after)
            best = np.fmin(best, np.where(np.isnan(sides).any(axis=0), np.nan, sides))
        return _shifts(best)

    def _common_shift(self, step: Step) -> Drift:
        """The shift that nearly all series with unchanged kernels share."""
        track, rows = self._track, self._rows[False]
        rows = rows[track.launches[rows, step.before] == track.launches[rows, step.after]]
        before = np.arange(max(step.old.first, step.before - _WINDOW + 1), step.before + 1)
        after = np.arange(step.after, min(step.new.last + 1, step.after + _WINDOW))
        shifts = _shifts(_medians(track.value, rows, before, after))
        if len(shifts) < _MIN_SERIES:
            return Drift()
        common = float(np.median(shifts))
        alike = int(np.sum(np.abs(shifts - common) <= 0.6 * abs(common)))
        if alike < _MIN_AGREEMENT * len(shifts) or abs(common) > _MAX_COMMON_SHIFT:
            return Drift()
        return Drift(common, "other series")


def timing_rows(series: Sequence[SeriesKey]) -> dict[bool, Integers]:
    """The rows of wall times (True) and of device times (False). The host and the card drift separately."""
    timings = [key for key in series if is_time(key.benchmark)]
    return {
        wall: np.array([k.row for k in timings if k.benchmark.wall == wall], int) for wall in (False, True)
    }


def machine_noise(track: Track, rows: Integers) -> float:
    """The standard deviation of these timings, from their scatter between commits with the same kernels.

    It takes the latest pairs that show any, so runs of a few other series do not change it.
    """
    pairs = (_deviations(track, rows, after) for after in range(len(track.commits) - 1, 0, -1))
    deviations = list(itertools.chain(*itertools.islice(filter(None, pairs), _NOISE_PAIRS)))
    # A high quantile, since a noisy host has heavy tails. The divisor is its value for unit noise.
    return float(np.quantile(deviations, 0.8)) / 1.81 if deviations else 0.0


def _deviations(track: Track, rows: Integers, after: int) -> list[float]:
    """Of each move since the commit before, from their median. None count if there are too few."""
    old, new = track.value[rows, after - 1], track.value[rows, after]
    known = (track.launches[rows, after - 1] == track.launches[rows, after]) & (old > 0) & (new > 0)
    shifts = np.log(new[known] / old[known])
    return np.abs(shifts - np.median(shifts)).tolist() if len(shifts) >= _MIN_SERIES else []


def _sample(level: Level) -> Integers:
    return np.unique(np.linspace(level.first, level.last, 2 * _WINDOW).round().astype(int))


def _medians(table: Floats, rows: Integers, before: Integers, after: Integers) -> Floats:
    return np.stack([_row_medians(table[np.ix_(rows, columns)]) for columns in (before, after)])


def _shifts(medians: Floats) -> Floats:
    """The log ratio of each row that has positive values on both sides."""
    old, new = medians[:, (medians > 0).all(axis=0)]
    return np.log(new / old)


def _row_medians(table: Floats) -> Floats:
    # np.nanmedian is many times slower on short rows. Sorting puts NaN last.
    middles = np.sum(~np.isnan(table), axis=1) // 2
    return np.sort(table, axis=1)[np.arange(len(table)), middles]
