"""All that the judge finds in one track: its steps, their causes, and where each series stands now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perftrack.judge.changes import Change, PlatformEvent, find_changes, platform_events, traced_rows
from perftrack.judge.current import Reading, read_current
from perftrack.judge.drift import machine_noise, timing_rows
from perftrack.judge.history import History
from perftrack.judge.kinds import is_time
from perftrack.judge.policy import Policy
from perftrack.judge.steps import Fit, Partition, fit_series
from perftrack.judge.track import Track
from perftrack.measure.records import Ceilings, Identity
from perftrack.store.columns import State
from perftrack.store.records import Run
from perftrack.worker.parallel import parallel_map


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
        return sorted(found, key=lambda change: -change.own_size)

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
