"""Gathers a results folder into the report's `History`."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perftrack.asv_plugin.publish_commits import CommitLog
from perftrack.asv_plugin.publish_files import UNREADABLE, Column, ColumnReader, describe_damage
from perftrack.report.model import Benchmark, Commit, Damage, History, Point, Records, Stray, Track
from perftrack.report.parallel import parallel_map
from perftrack.store.records import Run, Series


class StoredHistory:
    """The history, and the files that it came from."""

    def __init__(self, conf: Any, repo: Any, suite: Mapping[str, Any], only: Collection[str] | None) -> None:
        benchmarks = list(_benchmarks(suite))
        url = conf.show_commit_url if conf.show_commit_url.startswith(("http://", "https://")) else ""
        self.history = History(conf.project, benchmarks, [], commit_url=url)
        self.machines: dict[str, Any] = {}
        self.columns: dict[str, list[Column]] = {}
        """By the label of their track."""
        self._folder = Path(conf.results_dir)
        self._reader = ColumnReader(benchmarks)
        columns = [column for column in self._read_columns() if only is None or column.commit in only]
        self.log = CommitLog(repo, conf.branches, {column.commit for column in columns})
        self._build_tracks(columns)

    def records(self, track: Track, points: Collection[Point]) -> Records:
        rows = defaultdict(list)
        for point in points:
            if track.run[point] >= 0:
                rows[point[1]].append(point[0])
        columns, numbers = self.columns[track.label], sorted(rows)
        records: dict[Point, Series] = {}
        found = parallel_map(lambda number: self._reader.records(columns[number].path, rows[number]), numbers)
        for number, outcome in zip(numbers, found, strict=True):
            if isinstance(outcome, Damage):
                self._note(outcome)
            else:
                records.update({(row, number): record for row, record in outcome.items()})
        return records

    def _note(self, damage: Damage) -> None:
        damage = Damage(self._shown(Path(damage.path)), damage.reason)
        if damage not in self.history.damage:
            self.history.damage.append(damage)

    def _shown(self, path: Path) -> str:
        """A published page should not give away where the checkout is."""
        return os.path.relpath(path, self._folder.parent)

    def _read_columns(self) -> Iterator[Column]:
        files = self._folder.rglob("*.json")
        paths = sorted(path for path in files if path.name not in ("benchmarks.json", "machine.json"))
        for folder in sorted({path.parent for path in paths}):
            try:
                machine = json.loads((folder / "machine.json").read_bytes())
                self.machines[machine["machine"]] = machine
            except UNREADABLE as error:
                self._note(describe_damage(folder / "machine.json", error))
        for path in sorted(self._folder.rglob("*.json.damaged")):
            if not path.with_suffix("").exists():
                self._note(Damage(str(path), "a run set it aside, and its commit was not measured again"))
        for column, damage in parallel_map(self._reader.read, paths):
            if damage:
                self._note(damage)
            if column:
                yield column

    def _build_tracks(self, columns: Sequence[Column]) -> None:
        groups: dict[tuple[str, str], dict[str, Column]] = defaultdict(dict)
        for column in columns:
            first = groups[column.machine, column.environment].setdefault(column.commit, column)
            if first is not column:
                self._note(Damage(str(column.path), f"it repeats the commit of {self._shown(first.path)}"))
        branches, off_branch = self.log.positions, []
        newest = {key: max(column.date for column in group.values()) for key, group in groups.items()}
        for machine, environment in sorted(groups, key=lambda key: (-newest[key], key)):
            group = groups[machine, environment]
            label = f"{machine} · {environment}" if sum(m == machine for m, _ in groups) > 1 else machine
            for branch, positions in branches.items():
                placed = sorted((positions[commit], commit) for commit in group if commit in positions)
                if placed:
                    name = f"{label} · {branch}" if len(branches) > 1 else label
                    self._add_track(name, branch, [(position, group[commit]) for position, commit in placed])
            strays = [c for c in group.values() if not any(c.commit in found for found in branches.values())]
            if strays:
                off_branch.append((f"{label} · other commits", sorted(strays, key=lambda c: c.date)))
        for label, strays in off_branch:
            commits = self._add_track(label, None, list(enumerate(strays))).commits
            for commit, column in zip(commits, strays, strict=True):
                whereabouts = self.log.whereabouts(commit.hash)
                self.history.strays.append(Stray(self._shown(column.path), commit, whereabouts))

    def _add_track(self, label: str, branch: str | None, placed: Sequence[tuple[int, Column]]) -> Track:
        commits = [self.log.describe(column.commit, column.date, position) for position, column in placed]
        self.columns[label] = [column for _, column in placed]
        self.history.tracks.append(_track(label, branch, commits, self.columns[label]))
        return self.history.tracks[-1]


def _benchmarks(suite: Mapping[str, Any]) -> Iterator[Benchmark]:
    start = 0
    for name, entry in sorted(suite.items()):
        rows = range(start, start + math.prod(map(len, entry["params"])))
        source = entry.get("pretty_source") or entry.get("code") or ""
        wall = bool(entry.get("wall"))
        yield Benchmark(
            name, entry.get("unit", ""), entry["params"], rows, entry.get("version"), wall, source
        )
        start = rows.stop


def _track(label: str, branch: str | None, commits: list[Commit], columns: Sequence[Column]) -> Track:
    state, value, low, high = (
        np.stack([getattr(column, name) for column in columns], axis=1)
        for name in ("state", "value", "low", "high")
    )
    launches, run, note = (np.full(state.shape, filler, np.int32) for filler in (0, -1, -1))
    peers: dict[str, Any] = defaultdict(lambda: np.full(state.shape, np.nan, np.float32))
    notes: dict[str, int] = {}
    runs: list[Run] = []
    run_numbers: dict[str, int] = {}
    for number, column in enumerate(columns):
        for text, rows in column.notes.items():
            note[rows, number] = notes.setdefault(text, len(notes))
        if side := column.side:
            for found in side.runs:
                if run_numbers.setdefault(repr(found), len(runs)) == len(runs):
                    runs.append(found)
            renumbered = np.array([*(run_numbers[repr(found)] for found in side.runs), -1])
            launches[:, number], run[:, number] = side.launches, renumbered[side.run]
            for name, values in side.peers.items():
                peers[name][:, number] = values
    machine = columns[0].machine
    tables = state, value, low, high, dict(peers), launches, run
    return Track(label, machine, branch, commits, *tables, runs, note, list(notes))
