"""Everything that the pages say about one track."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from perftrack.report.changes import Change, PlatformEvent, Policy, find_changes, platform_events, traced_rows
from perftrack.report.current import Reading, read_current
from perftrack.report.drift import machine_noise
from perftrack.report.model import Point, Records, SeriesKey, State, Track
from perftrack.report.parallel import parallel_map
from perftrack.report.steps import Fit, Partition, fit_series
from perftrack.store.records import Ceilings, Identity, Run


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


def analyse(
    track: Track,
    series: Sequence[SeriesKey],
    policies: Sequence[Policy],
    partition: Partition,
    read_records: Callable[[Collection[Point]], Records],
) -> Analysis:
    timings = [key for key in series if key.benchmark.timed]
    noises = {
        wall: machine_noise(track, [key.row for key in timings if key.benchmark.wall == wall])
        for wall in (False, True)
    }

    def fit(row: int) -> Fit:
        spreads, timed = track.high[row] - track.low[row], series[row].benchmark.timed
        threshold, noise = policies[row].threshold, noises[series[row].benchmark.wall] if timed else 0.0
        return fit_series(track.value[row], spreads, track.launches[row], timed, threshold, partition, noise)

    fits = list(parallel_map(fit, range(len(series))))
    points = {point for key in series if (point := track.latest(key.row))}
    for row, found in zip(traced_rows(series), fits, strict=True):
        ends = ((row, column) for step in found.steps for column in (step.before, step.after))
        points.update(point for point in ends if track.launches[point])
    records = read_records(points)
    readings = [read_current(track, key, records) for key in series]
    changes = find_changes(track, series, fits, policies, records)
    return Analysis(track, fits, readings, changes, platform_events(track))
