"""All that the judge finds in one track: its steps, their causes, and where each series stands now."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from perftrack.judge.changes import Change, PlatformEvent, Policy, find_changes, platform_events, traced_rows
from perftrack.judge.drift import machine_noise, timing_rows
from perftrack.judge.history import History, Records, Track
from perftrack.judge.kinds import is_time, threshold_of
from perftrack.judge.steps import Fit, Partition, fit_series
from perftrack.measure.records import Ceilings, Identity
from perftrack.project.git import Commit
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import State
from perftrack.store.sidefile import Run, Series
from perftrack.worker.parallel import parallel_map


@dataclass(frozen=True)
class Roofline:
    flops: float
    bytes_moved: float
    least_seconds: float
    bound: str
    """The limiting ceiling: "memory", or a dtype's matmuls."""
    floor_seconds: float | None


@dataclass(frozen=True)
class Reading:
    key: SeriesKey
    state: State
    commit: Commit | None = None
    value: float | None = None
    note: str = ""
    peers: dict[str, float] = field(default_factory=dict)
    unsupported_peers: dict[str, str] = field(default_factory=dict)
    roof: Roofline | None = None
    beside_peers: float | None = None

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        if self.best_peer is None or not self.value or not is_time(self.key.benchmark):
            return None
        return self.peers[self.best_peer] / (self.beside_peers or self.value)

    @property
    def standing(self) -> Literal["ahead", "level", "behind"]:
        """Against the best peer."""
        speedup, threshold = self.speedup or 1.0, threshold_of(self.key.benchmark)
        return "ahead" if speedup >= 1 + threshold else "behind" if speedup <= 1 - threshold else "level"

    @property
    def roofline_share(self) -> float | None:
        return self.roof.least_seconds / self.value if self.roof and self.value else None


def read_current(track: Track, key: SeriesKey, records: Records) -> Reading:
    point = track.latest(key.row)
    if point is None:
        return Reading(key, State.UNMEASURED, note=track.note_at((key.row, -1)))
    state, commit = State(track.state[point]), track.commits[point[1]]
    if state != State.OK:
        return Reading(key, state, commit, note=track.note_at(point))
    value, record, run = float(track.value[point]), records.get(point), track.run_at(point)
    if record is None or run is None:
        return Reading(key, state, commit, value)
    on_device = is_time(key.benchmark) and not key.benchmark.wall
    roof = _roof(record, run.ceilings) if on_device and run.ceilings else None
    peers = {name: found for name, found in record.peers.items() if math.isfinite(found)}
    return Reading(key, state, commit, value, "", peers, record.unsupported_peers, roof, record.beside_peers)


def _roof(record: Series, ceilings: Ceilings) -> Roofline | None:
    flops, bytes_moved = record.flops or 0.0, record.bytes_moved or 0.0
    least = ceilings.least_seconds(flops, bytes_moved, record.matmul_dtype)
    if least <= 0:
        return None
    by_matmul = least > ceilings.least_seconds(0.0, bytes_moved, None)
    bound = f"{record.matmul_dtype} matmul" if by_matmul else "memory"
    return Roofline(flops, bytes_moved, least, bound, record.floor_seconds)


@dataclass(frozen=True)
class Analysis:
    track: Track
    fits: list[Fit]
    readings: list[Reading]
    """By row, as `fits` is."""
    changes: list[Change]
    platform_events: list[PlatformEvent]

    @property
    def failures(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.state == State.FAILED]

    def still_open(self, kind: str) -> list[Change]:
        """The largest first."""
        found = [change for change in self.changes if change.open and change.kind == kind]
        return sorted(found, key=lambda change: -abs(change.own_size))

    @property
    def identity(self) -> Identity | None:
        return next((run.identity for run in self._latest_runs()), None)

    @property
    def ceilings(self) -> Ceilings | None:
        return next((run.ceilings for run in self._latest_runs() if run.ceilings), None)

    def _latest_runs(self) -> Iterator[Run]:
        numbers = self.track.run.max(axis=0, initial=-1)[::-1]
        return (self.track.runs[number] for number in numbers if number >= 0)


def analyse(history: History, track: Track, policies: Sequence[Policy], partition: Partition) -> Analysis:
    series = history.series
    noises = {wall: machine_noise(track, rows) for wall, rows in timing_rows(series).items()}

    def fit(row: int) -> Fit:
        spreads, timed = track.high[row] - track.low[row], is_time(series[row].benchmark)
        threshold, noise = policies[row].threshold, noises[series[row].benchmark.wall] if timed else 0.0
        return fit_series(track.value[row], spreads, track.launches[row], timed, threshold, partition, noise)

    fits = list(parallel_map(fit, range(len(series))))
    points = {point for key in series if (point := track.latest(key.row))}
    for row, found in zip(traced_rows(series), fits, strict=True):
        ends = ((row, column) for step in found.steps for column in (step.before, step.after))
        points.update(point for point in ends if track.launches[point])
    records = history.records(track, points)
    readings = [read_current(track, key, records) for key in series]
    changes = find_changes(track, series, fits, policies, records)
    return Analysis(track, fits, readings, changes, platform_events(track))
