"""A project's measured history, in the form that the report is computed from."""

import enum
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from perftrack.store.records import Run, Series, series_name

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]

Point = tuple[int, int]
"""A row and a column of a track: one series at one commit."""
Records = Mapping[Point, Series]
"""Side-file records, of only those points that the report describes in full."""


class State(enum.IntEnum):
    """The pages' scripts get these numbers."""

    OK = 0
    FAILED = 1
    SKIPPED = 2
    UNMEASURED = 3

    @property
    def label(self) -> str:
        return ("ok", "failed", "skipped", "never measured")[self]


@dataclass(frozen=True)
class Benchmark:
    name: str
    unit: str
    params: list[list[str]]
    rows: range
    """Its series, one for each combination of parameters."""
    version: str | None = None
    wall: bool = False
    source: str = ""

    @property
    def kernel(self) -> str:
        """The class, or the module of a plain function."""
        return self.name.rpartition(".")[0]

    @property
    def method(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def mode(self) -> str:
        """What `time_step`, `time_wall_step` and `peakmem_step` share."""
        return self.method.removeprefix("time_wall_") if self.wall else self.method.partition("_")[2]

    @property
    def timed(self) -> bool:
        return self.unit == "seconds"

    @cached_property
    def series(self) -> list["SeriesKey"]:
        combinations = itertools.product(*self.params)
        return [SeriesKey(self, values, row) for row, values in zip(self.rows, combinations, strict=True)]


@dataclass(frozen=True)
class SeriesKey:
    benchmark: Benchmark
    values: tuple[str, ...]
    row: int

    @cached_property
    def name(self) -> str:
        return series_name(self.benchmark.name, self.values)

    @property
    def shape(self) -> str:
        return ", ".join(self.values)


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str
    author: str
    date: str
    position: int = 0
    """How many commits of its branch came before it, measured or not."""

    @property
    def short(self) -> str:
        return self.hash[:8]


@dataclass
class Track:
    """What one machine measured in one environment along one branch. Arrays are series × commits."""

    label: str
    machine: str
    branch: str | None
    """None for the commits that are on none of the published branches."""
    commits: list[Commit]
    state: Integers
    value: Floats
    low: Floats
    high: Floats
    peers: dict[str, Floats]
    launches: Integers
    """Equal where the same binaries were launched the same way; 0 without a trace."""
    run: Integers
    """Indexes `runs`; -1 without a side file."""
    runs: list[Run]
    note: Integers
    """Indexes `notes`, which say why a point has no value; -1 if nothing does."""
    notes: list[str]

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


@dataclass(frozen=True)
class Damage:
    path: str
    reason: str


@dataclass(frozen=True)
class Stray:
    """A result whose commit is on none of the published branches."""

    path: str
    commit: Commit
    whereabouts: str


@dataclass
class History:
    project: str
    benchmarks: list[Benchmark]
    tracks: list[Track]
    damage: list[Damage] = field(default_factory=list)
    strays: list[Stray] = field(default_factory=list)
    commit_url: str = ""

    @cached_property
    def series(self) -> list[SeriesKey]:
        """By row."""
        return [key for benchmark in self.benchmarks for key in benchmark.series]
