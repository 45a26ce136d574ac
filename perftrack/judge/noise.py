"""How far a stored value moves between two processes when nothing has changed, from its machine's history."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perftrack.judge.changes import traced_rows
from perftrack.judge.kinds import GPU_RESOLUTION_SECONDS, is_rate, is_time, kind_of, uses_our_timer
from perftrack.judge.statistics import student
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import Column, Floats

# The standard deviation of a log ratio, assumed until the history shows better.
_ASSUMED = {"device": 0.01, "wall": 0.30, "host": 0.08}
_REAL_CHANGE = 5
"""A move of more than this many assumed deviations was no noise, though no trace shows its cause."""
_FEWEST_STEPS = 4
"""Fewer could mostly be real changes, which would then pass for a noisy host."""
_FEWEST_TRACED_MOVES = 20
"""This many stand in for the steps, since their traces show that the work stayed the same."""
_SIMILAR = math.log(3)
"""Series within this factor of each other's length are about as noisy."""
_WEIGHT_OF_SIMILAR, _LEAST_DEGREES = 4, 10
# The share of normal noise's standard deviation that 50% and 80% of its moves stay within.
_MEDIAN_MOVE, _HIGH_MOVE = 0.6745, 1.2816


@dataclass(frozen=True)
class Noise:
    deviation: float = 0.0
    """Of the log of the ratio between two processes."""
    moves: int = 0
    """How many of the series' own moves it rests on."""

    def plus(self, deviation: float) -> "Noise":
        return Noise(math.hypot(self.deviation, deviation), self.moves)

    def margin(self, tail: float) -> float:
        return self.deviation * student(self.moves + _LEAST_DEGREES, tail)


class NoiseModel:
    """Takes each move between neighbouring commits that launch the same kernels as a sample of noise.

    In an `upgrade`, `history` has each environment's results in turn.
    """

    def __init__(
        self,
        series: Sequence[SeriesKey],
        history: Sequence[Column],
        base: Column,
        head: Column,
        on_gpu: bool,
        upgrade: bool = False,
    ) -> None:
        self._series, self._base, self._head = series, base, head
        self._upgrade = upgrade
        self._clocks = np.array([clock_of(key, on_gpu) for key in series])
        traced = traced_rows(series)
        # The move under judgement is no evidence of its own noise.
        steps = [pair for pair in itertools.pairwise(history) if set(pair) != {base, head}]
        steps = [(old, new) for old, new in steps if not upgrade or old.environment == new.environment]
        self._moves = np.full((len(series), len(steps)), np.nan)
        with np.errstate(all="ignore"):
            self._lengths = np.log(np.abs(base.value))
            for index, (old, new) in enumerate(steps):
                moves = np.abs(np.log(new.value / old.value))
                known = np.isfinite(moves) & (old.launches[traced] == new.launches[traced])
                self._moves[known, index] = moves[known]
        self._is_evidence = np.isin(np.arange(len(series)), [key.row for key in distinct(series)])
        traced_moves = self._moves[
            self._is_evidence & (self._clocks == "host") & (base.launches[traced] != 0)
        ]
        self._traced_host_moves = traced_moves[~np.isnan(traced_moves)]

    def of(self, row: int) -> Noise:
        clock, own = self._clocks[row], self._moves[row]
        if clock == "none":
            # Most such values repeat exactly, and their few moves are real.
            own = own[~np.isnan(own)]
            if len(own) >= 3:
                return Noise(float(np.median(own)) / _MEDIAN_MOVE, len(own))
            whole = self._base.value[row] % 1 == self._head.value[row] % 1 == 0
            may_be_timed = kind_of(self._series[row].benchmark) == "other" and not whole
            return Noise(_ASSUMED["host"] if may_be_timed else 0.0)
        assumed, least = _ASSUMED[clock], self._within_processes(row)
        if clock == "device" and self._base.value[row] > 0:
            resolution = GPU_RESOLUTION_SECONDS / self._base.value[row]
            assumed, least = math.hypot(assumed, resolution), max(least, resolution / 2)
        with np.errstate(invalid="ignore"):
            similar = (self._clocks == clock) & (np.abs(self._lengths - self._lengths[row]) < _SIMILAR)
        similar &= self._is_evidence
        if clock == "host":
            assumed = self._assumed_on_host(row, self._moves[similar])
        typical = _typical(self._moves[similar], assumed)
        own = own[own < _REAL_CHANGE * assumed]
        variance = (np.sum(own**2) + _WEIGHT_OF_SIMILAR * typical**2) / (len(own) + _WEIGHT_OF_SIMILAR)
        return Noise(max(math.sqrt(variance), least), len(own))

    def _assumed_on_host(self, row: int, moves: Floats) -> float:
        """A shared host's speed can halve between two processes, and such moves must count as noise."""
        known = ~np.isnan(moves)
        if known.any(axis=0).sum() >= _FEWEST_STEPS:
            return _shown_on_host(moves[known])
        # A new environment often has no history, and its first comparison is the one that counts.
        if self._upgrade and is_time(self._series[row].benchmark):
            return _ASSUMED["wall"]
        if len(self._traced_host_moves) >= _FEWEST_TRACED_MOVES:
            return _shown_on_host(self._traced_host_moves)
        return _ASSUMED["host"]

    def _within_processes(self, row: int) -> float:
        """From the two values' own 99% intervals."""
        with np.errstate(all="ignore"):
            widths = [(side.high[row] - side.low[row]) / side.value[row] for side in (self._base, self._head)]
        return math.hypot(*(width for width in widths if math.isfinite(width))) / (2 * 2.576)


def distinct(series: Sequence[SeriesKey]) -> list[SeriesKey]:
    """Where a benchmark's parameters have changed, those that stayed have a row in each set of them."""
    return list({key.name: key for key in series}.values())


def clock_of(key: SeriesKey, on_gpu: bool) -> str:
    """What a series' noise comes from: "device", "wall", "host", or "none" if it is not timed."""
    benchmark = key.benchmark
    if on_gpu and is_time(benchmark) and uses_our_timer(benchmark):
        return "wall" if benchmark.wall else "device"
    return "host" if is_time(benchmark) or is_rate(benchmark) else "none"


def _shown_on_host(moves: Floats) -> float:
    place = int(0.8 * (len(moves) - 1))  # `np.quantile` would add a second to a long publish
    seen = float(np.partition(moves, place)[place]) / _HIGH_MOVE
    return max(_ASSUMED["host"], min(seen, _ASSUMED["wall"]))


def _typical(moves: Floats, assumed: float) -> float:
    """The deviation that a table of series × steps shows. The assumed one counts as one more step."""
    noise = moves < _REAL_CHANGE * assumed
    steps = int(noise.any(axis=0).sum())
    seen = float(np.quantile(moves[noise], 0.8)) / _HIGH_MOVE if steps else 0.0
    return math.sqrt((steps * seen**2 + assumed**2) / (steps + 1))
