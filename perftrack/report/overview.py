"""Lays the current readings out as the overview's table: one row for each timed call."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from perftrack.judge.current import Reading
from perftrack.judge.kinds import is_time
from perftrack.store.columns import State


@dataclass(frozen=True)
class Row:
    main: Reading
    memory: Reading | None = None
    error: Reading | None = None

    @property
    def label(self) -> str:
        benchmark = self.main.key.benchmark
        if benchmark.wall:
            return f"{benchmark.mode} (wall)"
        return benchmark.method.removeprefix("time_")


@dataclass(frozen=True)
class Standing:
    """How the timings that have a peer compare with it."""

    count: int
    ahead: int
    speedup: float
    """The geometric mean."""


def rows_by_kernel(readings: Sequence[Reading]) -> dict[str, list[Row]]:
    """Memory and error join the timing of the same call. A series that joins none has a row of its own.

    Kernels that this card has never run come last.
    """
    by_name = {(reading.key.benchmark.name, reading.key.values): reading for reading in readings}

    def sibling(reading: Reading, method: str) -> Reading | None:
        return by_name.get((f"{reading.key.benchmark.kernel}.{method}", reading.key.values))

    rows = []
    for reading in readings:
        benchmark = reading.key.benchmark
        if benchmark.wall:
            rows.append(Row(reading))
        elif is_time(benchmark):
            memory = sibling(reading, f"peakmem_{benchmark.mode}")
            rows.append(Row(reading, memory, sibling(reading, "track_error")))
    shown = {part.key.row for row in rows for part in (row.main, row.memory, row.error) if part}
    rows += [Row(reading) for reading in readings if reading.key.row not in shown]
    kernels = defaultdict(list)
    for row in rows:
        kernels[row.main.key.benchmark.kernel].append(row)
    untried = {name: all(row.main.state == State.UNMEASURED for row in own) for name, own in kernels.items()}
    return {name: kernels[name] for name in sorted(kernels, key=lambda name: (untried[name], name))}


def standing(readings: Sequence[Reading]) -> Standing | None:
    speedups = [reading.speedup for reading in readings if reading.speedup]
    if not speedups:
        return None
    return Standing(len(speedups), sum(s >= 1 for s in speedups), statistics.geometric_mean(speedups))
