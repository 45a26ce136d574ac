"""Where each series stands at the last commit that tried it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from perftrack.judge.kinds import is_time, threshold_of
from perftrack.judge.track import Records, Track
from perftrack.measure.records import Ceilings
from perftrack.project.commits import Commit
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import State
from perftrack.store.records import Series


@dataclass(frozen=True)
class Roofline:
    flops: float
    bytes_moved: float
    least_seconds: float
    bound: str
    """The ceiling that binds: "memory", or a dtype's matmuls."""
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
