"""Where each series stands at the last commit that tried it."""

import math
from dataclasses import dataclass, field

from perftrack.report.model import Commit, Records, SeriesKey, State, Track
from perftrack.store.records import Ceilings, Series


@dataclass(frozen=True)
class Roof:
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
    roof: Roof | None = None
    beside_peers: float | None = None

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        if self.best_peer is None or not self.value or not self.key.benchmark.timed:
            return None
        return self.peers[self.best_peer] / (self.beside_peers or self.value)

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
    on_device = key.benchmark.timed and not key.benchmark.wall
    roof = _roof(record, run.ceilings) if on_device and run.ceilings else None
    peers = {name: found for name, found in record.peers.items() if math.isfinite(found)}
    return Reading(key, state, commit, value, "", peers, record.unsupported_peers, roof, record.beside_peers)


def _roof(record: Series, ceilings: Ceilings) -> Roof | None:
    flops, bytes_moved = record.flops or 0.0, record.bytes_moved or 0.0
    least = ceilings.least_seconds(flops, bytes_moved, record.matmul_dtype)
    if least <= 0:
        return None
    by_matmul = least > ceilings.least_seconds(0.0, bytes_moved, None)
    bound = f"{record.matmul_dtype} matmul" if by_matmul else "memory"
    return Roof(flops, bytes_moved, least, bound, record.floor_seconds)
