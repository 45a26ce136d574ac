"""A project's whole results folder, sorted into tracks."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perftrack.judge.track import Point, Records, Track
from perftrack.project.commits import Commit, CommitLog
from perftrack.store.benchmarks import Entry, benchmarks_of
from perftrack.store.columns import Column, load_records
from perftrack.store.documents import UnreadableFileError, load_machine
from perftrack.store.results import load, result_paths, set_aside_paths
from perftrack.worker.parallel import parallel_map


@dataclass(frozen=True)
class Damage:
    path: str
    reason: str


@dataclass(frozen=True)
class OffBranchResult:
    """A result whose commit is on none of the published branches."""

    path: str
    commit: Commit
    location: str


class History:
    """Unreadable files are left out, and listed in `damage`. `only` limits it to some commits."""

    def __init__(
        self, results_dir: Path, suite: Iterable[Entry], log: CommitLog, only: Collection[str] | None = None
    ) -> None:
        self._folder, self.log = results_dir, log
        self.benchmarks = benchmarks_of(suite)
        self.series = [key for benchmark in self.benchmarks for key in benchmark.series]
        self.machines: dict[str, Any] = {}
        self.tracks: list[Track] = []
        self.damage: list[Damage] = []
        self.off_branch: list[OffBranchResult] = []
        self._add_tracks([column for column in self._load_columns() if only is None or column.commit in only])

    def records(self, track: Track, points: Collection[Point]) -> Records:
        keys = defaultdict(list)
        for row, column in points:
            if track.run[row, column] >= 0:
                keys[column].append(self.series[row])
        found = self._load_each(
            lambda column: load_records(track.columns[column].path, keys[column]), sorted(keys)
        )
        return {(row, column): record for column, records in found for row, record in records.items()}

    def _load_columns(self) -> Iterator[Column]:
        paths = result_paths(self._folder)
        for _, machine in self._load_each(load_machine, sorted({path.parent for path in paths})):
            self.machines[machine["machine"]] = machine
        for path in set_aside_paths(self._folder):
            self._note(path, "a run set it aside, and its commit was not measured again")
        for _, column in self._load_each(lambda path: Column(load(path), self.benchmarks), paths):
            if column.damage:
                self._note(column.damage.path, column.damage.reason)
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

    def _add_tracks(self, columns: Sequence[Column]) -> None:
        groups: dict[tuple[str, str], dict[str, Column]] = defaultdict(dict)
        for column in columns:
            first = groups[column.machine, column.environment].setdefault(column.commit, column)
            if first is not column:
                self._note(column.path, f"it repeats the commit of {self._shown(first.path)}")
        branches, off_branch = self.log.positions, []
        newest = {key: max(column.date for column in group.values()) for key, group in groups.items()}
        for machine, environment in sorted(groups, key=lambda key: (-newest[key], key)):
            group = groups[machine, environment]
            label = f"{machine} · {environment}" if sum(m == machine for m, _ in groups) > 1 else machine
            for branch, positions in branches.items():
                if placed := {
                    position: group[commit] for commit, position in positions.items() if commit in group
                }:
                    self._add_track(f"{label} · {branch}" if len(branches) > 1 else label, branch, placed)
            if others := [
                c for c in group.values() if not any(c.commit in found for found in branches.values())
            ]:
                off_branch.append((f"{label} · other commits", sorted(others, key=lambda c: c.date)))
        for label, others in off_branch:
            track = self._add_track(label, None, dict(enumerate(others)))
            for commit, column in zip(track.commits, others, strict=True):
                self.off_branch.append(
                    OffBranchResult(self._shown(column.path), commit, self.log.locate(commit.hash))
                )

    def _add_track(self, label: str, branch: str | None, by_position: Mapping[int, Column]) -> Track:
        commits = [
            self.log.describe(column.commit, column.date, position)
            for position, column in by_position.items()
        ]
        self.tracks.append(Track(label, branch, commits, list(by_position.values())))
        return self.tracks[-1]

    def _note(self, path: Path, reason: str) -> None:
        if (damage := Damage(self._shown(path), reason)) not in self.damage:
            self.damage.append(damage)

    def _shown(self, path: Path) -> str:
        """A relative path, since a published page should not give away where the checkout is."""
        return os.path.relpath(path, self._folder.parent)
