"""A project's whole results folder, sorted into tracks."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perftrack.judge.placement import Placement, Placer, join_environments
from perftrack.project.git import Commit, CommitLog
from perftrack.store.benchmarks import Entry, benchmarks_of
from perftrack.store.columns import Column, State, load_records
from perftrack.store.documents import UnreadableFileError, load_machine
from perftrack.store.results import load, result_paths, set_aside_paths
from perftrack.store.sidefile import Run, Series
from perftrack.worker.parallel import parallel_map

Point = tuple[int, int]
"""A row and a column of a track: one series at one commit."""
Records = Mapping[Point, Series]
"""Side-file records, of only those points that the report describes in full."""


class Track:
    """One line of what a machine measured along a branch, as arrays of series × commits."""

    def __init__(self, label: str, branch: str | None, commits: list[Commit], columns: list[Column]) -> None:
        """`branch` is None for the commits that are on none of the published branches."""
        self.label, self.branch, self.commits, self.columns = label, branch, commits, columns
        self.machine = columns[0].machine
        self.releases: Track | None = None
        """Results at tags and on release branches, which go on this track's charts but not on its line."""
        self.state, self.value, self.low, self.high = (
            np.stack([getattr(column, name) for column in columns], axis=1)
            for name in ("state", "value", "low", "high")
        )
        self.launches = np.stack([column.launches for column in columns], axis=1)
        """Equal where the same binaries were launched the same way; 0 without a trace."""
        self.runs = list({repr(run): run for column in columns for run in column.runs}.values())
        self.run = np.full(self.state.shape, -1, np.int32)
        """Indexes `runs`; -1 without a side file."""
        self.notes = list(dict.fromkeys(text for column in columns for text in column.notes))
        self.note = np.full(self.state.shape, -1, np.int32)
        """Indexes `notes`, which say why a point has no value; -1 if nothing does."""
        names = dict.fromkeys(name for column in columns for name in column.peers)
        self.peers = {name: np.full(self.state.shape, np.nan, np.float32) for name in names}

        run_numbers = {repr(run): number for number, run in enumerate(self.runs)}
        note_numbers = {text: number for number, text in enumerate(self.notes)}
        for index, column in enumerate(columns):
            self.run[:, index] = np.array([*(run_numbers[repr(run)] for run in column.runs), -1])[column.run]
            for text, rows in column.notes.items():
                self.note[rows, index] = note_numbers[text]
            for name, values in column.peers.items():
                self.peers[name][:, index] = values

    def environment_changes(self, before: int, after: int) -> list[str]:
        """In words, if two columns are from different environments. No commit is to blame for that."""
        old, new = self.columns[before].environment, self.columns[after].environment
        return [f"environment {old} → {new}"] if old != new else []

    def run_at(self, point: Point) -> Run | None:
        return self.runs[self.run[point]] if self.run[point] >= 0 else None

    def note_at(self, point: Point) -> str:
        return self.notes[self.note[point]] if self.note[point] >= 0 else ""

    def latest(self, row: int) -> Point | None:
        """The last commit at which a series was tried."""
        tried = np.flatnonzero(self.state[row] != State.UNMEASURED)
        return (row, int(tried[-1])) if len(tried) else None


class History:
    """`only` limits it to some commits."""

    def __init__(
        self, results_dir: Path, suite: Iterable[Entry], log: CommitLog, only: Collection[str] | None = None
    ) -> None:
        self._folder, self.log = results_dir, log
        self.benchmarks = benchmarks_of(suite)
        self.series = [key for benchmark in self.benchmarks for key in benchmark.series]
        self.machines: dict[str, Any] = {}
        self.tracks: list[Track] = []
        self.damage: dict[str, str] = {}
        """Why each file was left out, by its path."""
        self.off_branch: dict[str, Commit] = {}
        """The results that are on no chart, by path."""
        self._add_tracks(list(self._load_columns(only)), only)

    def records(self, track: Track, points: Collection[Point]) -> Records:
        keys = defaultdict(list)
        for row, column in points:
            if track.run[row, column] >= 0:
                keys[column].append(self.series[row])
        found = self._load_each(
            lambda column: load_records(track.columns[column].path, keys[column]), sorted(keys)
        )
        return {(row, column): record for column, records in found for row, record in records.items()}

    def _load_columns(self, only: Collection[str] | None) -> Iterator[Column]:
        paths = result_paths(self._folder)
        if only is not None:
            # A file's name gives its commit. One that is off the branches may have an heir in the range.
            unwanted = {commit[:8] for line in self.log.positions.values() for commit in line}
            unwanted -= {commit[:8] for commit in only}
            paths = [path for path in paths if path.name[:8] not in unwanted]
        for _, machine in self._load_each(load_machine, sorted({path.parent for path in paths})):
            self.machines[machine["machine"]] = machine
        for path in set_aside_paths(self._folder):
            self._note(path, "a run set it aside, and its commit was not measured again")
        for _, column in self._load_each(lambda path: Column(load(path), self.benchmarks), paths):
            if column.damage:
                self._note(column.damage.path, column.damage.reason)
            # Without this plugin, `asv run TAGS` stores a tag's name for its commit.
            column.commit = self.log.tagged.get(column.commit, column.commit)
            yield column

    def _load_each(self, read: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Each item with what `read` returns for it, in parallel. Unreadable files are noted and skipped."""

        def attempt(item: Any) -> Any:
            try:
                return read(item)
            except UnreadableFileError as error:
                return error

        for item, outcome in zip(items, parallel_map(attempt, items), strict=True):
            if isinstance(outcome, UnreadableFileError):
                self._note(outcome.path, outcome.reason)
            else:
                yield item, outcome

    def _add_tracks(self, columns: Sequence[Column], only: Collection[str] | None) -> None:
        groups: dict[tuple[str, str], dict[str, Column]] = defaultdict(dict)
        for column in columns:
            first = groups[column.machine, column.environment].setdefault(column.commit, column)
            if first is not column:
                self._note(column.path, f"it repeats the commit of {self._shown(first.path)}")
        placer = Placer(self.log)
        trees = placer.trees(columns)
        machines: dict[str, dict[str, Placement]] = defaultdict(dict)
        for (machine, environment), group in sorted(groups.items()):
            machines[machine][environment] = placer.place(group, trees, only)
        placer.number([found for placements in machines.values() for found in placements.values()])
        for machine, placements in machines.items():
            for branch in self.log.positions:
                self._add_lines(machine, branch, placements, placer)
        newest: dict[tuple[str, str], int] = defaultdict(int)
        for track in self.tracks:
            key = track.machine, track.columns[-1].environment
            newest[key] = max(newest[key], *(column.date for column in track.columns))
        self.tracks.sort(key=lambda track: -newest[track.machine, track.columns[-1].environment])
        self.tracks += [track.releases for track in self.tracks if track.releases]
        for machine, placements in machines.items():
            for environment, found in placements.items():
                self._add_others(f"{machine} · {environment}" if len(placements) > 1 else machine, found)

    def _add_lines(
        self, machine: str, branch: str, placements: Mapping[str, Placement], placer: Placer
    ) -> None:
        def track_of(label: str, on: str | None, columns: Iterable[Column]) -> Track:
            ordered = sorted(columns, key=lambda column: placer.position(branch, column.commit))
            commits = [
                dataclasses.replace(
                    self.log.describe(column.commit, column.date, placer.position(branch, column.commit)),
                    release=placer.release(branch, column.commit),
                    measured_as=column.measured_as,
                )
                for column in ordered
            ]
            return Track(label, on, commits, ordered)

        positions = self.log.positions[branch]
        placed = {
            environment: {positions[commit]: column for commit, column in found.line[branch].items()}
            for environment, found in placements.items()
            if found.line[branch]
        }
        lines, labels = join_environments(placed), set()
        releases = {environment: found.beside[branch] for environment, found in placements.items()}
        for line in lines:
            environments = [column.environment for column in line.values()]
            parts = [
                machine,
                *environments[-1:] * (len(lines) > 1),
                *[branch] * (len(self.log.positions) > 1),
            ]
            label = " · ".join([*parts, "earlier"] if " · ".join(parts) in labels else parts)
            labels.add(label)
            self.tracks.append(track := track_of(label, branch, line.values()))
            if beside := [column for name in environments for column in releases.pop(name, {}).values()]:
                track.releases = track_of(f"{label} · releases", None, beside)

    def _add_others(self, label: str, found: Placement) -> None:
        if found.others:
            commits = [self.log.describe(c.commit, c.date, number) for number, c in enumerate(found.others)]
            self.tracks.append(Track(f"{label} · other commits", None, commits, found.others))
            for commit, column in zip(commits, found.others, strict=True):
                if commit.hash not in found.replaced:
                    self.off_branch[self._shown(column.path)] = commit

    def _note(self, path: Path, reason: str) -> None:
        self.damage.setdefault(self._shown(path), reason)

    def _shown(self, path: Path) -> str:
        """A relative path, since a published page should not give away where the checkout is."""
        return os.path.relpath(path, self._folder.parent)
