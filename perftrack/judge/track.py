"""What one machine measured in one environment along one branch, as arrays of series × commits."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from perftrack.project.commits import Commit
from perftrack.store.columns import Column, Floats, State
from perftrack.store.records import Run, Series

Point = tuple[int, int]
"""A row and a column of a track: one series at one commit."""
Records = Mapping[Point, Series]
"""Side-file records, of only those points that the report describes in full."""


class Track:
    def __init__(self, label: str, branch: str | None, commits: list[Commit], columns: list[Column]) -> None:
        """`branch` is None for the commits that are on none of the published branches."""
        self.label, self.branch, self.commits, self.columns = label, branch, commits, columns
        self.machine = columns[0].machine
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

    @cached_property
    def best_peer(self) -> Floats:
        best = np.full(self.value.shape, np.nan, np.float32)
        for values in self.peers.values():
            np.fmin(best, values, out=best)
        return best

    def run_at(self, point: Point) -> Run | None:
        return self.runs[self.run[point]] if self.run[point] >= 0 else None

    def note_at(self, point: Point) -> str:
        return self.notes[self.note[point]] if self.note[point] >= 0 else ""

    def latest(self, row: int) -> Point | None:
        """The last commit at which a series was tried."""
        tried = np.flatnonzero(self.state[row] != State.UNMEASURED)
        return (row, int(tried[-1])) if len(tried) else None
