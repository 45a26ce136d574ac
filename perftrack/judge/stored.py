"""The gate's verdicts on two stored results, each of which is one process's word."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perftrack.judge.causes import causes_of, package_changes, platform_changes
from perftrack.judge.changes import traced_rows
from perftrack.judge.noise import Noise, NoiseModel, clock_of, distinct
from perftrack.judge.statistics import FAMILY_ERROR_RATE, log_rise, ratio_within
from perftrack.judge.thresholds import Thresholds
from perftrack.judge.verdict import Comparison
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import Column, State, load_records
from perftrack.store.sidefile import Run

_TAIL_WITH_CAUSE = 0.005
"""Other machine code is evidence in itself, so less is asked of the timing."""
_UNSEEN_PLATFORM = 0.05
"""The deviation that another card or other software adds, where no peer shows what it did."""


@dataclass(frozen=True)
class Rules:
    threshold: float | None = None
    """As the gate's."""
    factor: float | None = None
    """asv's `--factor`, which replaces the threshold of every kind."""
    allow_for_noise: bool = True
    own: Thresholds = field(default_factory=Thresholds)


class StoredPair:
    """`history` has the results of the same machine around them, in the order of their commits.

    In an `upgrade` the software is what is judged, so only other hardware can excuse a change.
    """

    def __init__(
        self,
        series: Sequence[SeriesKey],
        base: Column,
        head: Column,
        history: Sequence[Column],
        on_gpu: bool,
        upgrade: bool = False,
    ) -> None:
        self._series, self._sides, self._on_gpu = series, (base, head), on_gpu
        self._upgrade = upgrade
        self._noise = NoiseModel(series, history, base, head, on_gpu, upgrade)
        self._traced = traced_rows(series)

    def judge(self, selected: Sequence[SeriesKey], rules: Rules) -> list[Comparison]:
        rows = self.verdicts(selected, rules)
        items = zip(selected, rows, strict=True)
        self._explain([(key, row) for key, row in items if row.comparable and row.finding != "same"])
        return rows

    def verdicts(self, selected: Sequence[SeriesKey], rules: Rules, left_out: int = 0) -> list[Comparison]:
        """Without causes. `left_out` counts series that were compared too, and plainly stood still."""
        items = [(key, self._read(key, rules)) for key in selected]
        compared = [(key, row) for key, row in items if row.comparable]
        for key, row in compared:
            self._decide(key, row, len(compared) + left_out, rules.allow_for_noise)
        return [row for _, row in items]

    def drift(self, clock: str) -> float:
        """The median log ratio of the peers of all timings by this clock."""
        return self._drifts.get(clock, (0.0,))[0]

    def _read(self, key: SeriesKey, rules: Rules) -> Comparison:
        row = Comparison.of(key, rules.threshold, self._on_gpu, rules.own)
        if rules.factor is not None:
            row.threshold, row.resolution, row.usual_threshold = rules.factor - 1, 0.0, None
        states = [side.state[key.row] for side in self._sides]
        row.base_absent, row.head_absent = (_absence(side, key.row) for side in self._sides)
        old, new = (float(side.value[key.row]) for side in self._sides)
        row.stored_values = (None if row.base_absent else old), (None if row.head_absent else new)
        if State.UNMEASURED in states:
            row.obstacle = "incomparable" if {State.OK, State.FAILED} & set(states) else "unmeasured"
            if states[1] == State.FAILED:  # whatever the base did, this cannot pass
                row.obstacle, row.base_absent = None, "skipped"
                row.notes.append("the base was not measured with this benchmark")
        elif states == [State.FAILED, State.OK] and "TypeError" in str(row.base_absent):
            row.obstacle = "incomparable"  # the benchmark was written for head's signature
        elif row.comparable:
            row.screening.append((old, new))
        return row

    def _decide(self, key: SeriesKey, row: Comparison, series_count: int, allow_for_noise: bool) -> None:
        (base, head), (loss,) = row.pairs[0], row.losses
        clock, platform = clock_of(key, self._on_gpu), self._platform_changes(key.row)
        if self._upgrade:
            platform = [text for text in platform if text.startswith(("card ", "driver "))]
        old, new = (side.launches[self._traced[key.row]] for side in self._sides)
        same_code = clock == "device" and old == new != 0
        other_code = clock == "device" and old != new and 0 not in (old, new)

        noise, own = Noise(), loss
        if allow_for_noise:
            noise = self._noise.of(key.row)
            drift, spread = self._drifts.get(clock, (0.0, _UNSEEN_PLATFORM))
            if platform and clock != "none":
                noise = noise.plus(spread)
            peers_count = row.kind == "time" and (platform or not self._upgrade)
            if peers_count and abs(drift) >= math.log1p(row.threshold) / 3:
                own = loss - drift
        row.stored_ratio = ratio_within(log_rise(abs(base), abs(head)), noise.margin(0.025))

        least = math.log1p(row.threshold)
        tail = min(FAMILY_ERROR_RATE / (2 * series_count), _TAIL_WITH_CAUSE)
        needed = max(least, noise.margin(_TAIL_WITH_CAUSE if other_code else tail))
        if same_code and allow_for_noise:
            # The same binaries rarely change their speed, and on another platform no commit is to blame.
            needed = math.inf if platform else least + noise.margin(tail)
        # The peers can excuse a change but not prove one, since new software may have moved them alone.
        shown = min(abs(loss), abs(own)) if loss * own > 0 else 0.0
        if shown and shown >= needed:
            row.finding = "worse" if loss > 0 else "better"
        elif clock == "wall" and loss >= needed:
            row.finding = (
                "undecided"  # a slow host moves short calls and hardly long ones, so peers say little
            )
        elif abs(own) >= least and abs(own * base) >= row.resolution:
            may_hide_a_loss = own > 0 and not same_code and (clock != "wall" or loss >= least)
            row.finding = "undecided" if may_hide_a_loss or shown > noise.margin(0.025) else "same"
        if own != loss and max(abs(loss), abs(own)) >= least:
            row.notes.append(
                f"the peers of all {clock} timings moved by a median of {math.expm1(drift):+.1%}, "
                f"which leaves {math.expm1(own):+.1%}"
            )

    def platform_changes(self, selected: Sequence[SeriesKey]) -> list[str]:
        return list(dict.fromkeys(text for key in selected for text in self._platform_changes(key.row)))

    def package_changes(self, selected: Sequence[SeriesKey]) -> list[str]:
        """A sentence for each pair of runs. A run has its packages only if environments were named."""
        pairs = {tuple(map(id, runs)): runs for key in selected if (runs := self._runs(key.row))}
        return [
            package_changes(old.packages, new.packages)
            if old.packages and new.packages
            else "A side was measured without a list of its packages. Measure it again to see which differ."
            for old, new in pairs.values()
        ]

    def _platform_changes(self, row: int) -> list[str]:
        runs = self._runs(row)
        return platform_changes(*(run.identity for run in runs)) if runs else []

    def _runs(self, row: int) -> list[Run]:
        """Both sides', or none."""
        runs = [side.runs[side.run[row]] for side in self._sides if side.run[row] >= 0]
        return runs if len(runs) == 2 else []

    @cached_property
    def _drifts(self) -> dict[str, tuple[float, float]]:
        """By clock: the peers' median log ratio, and how far a single peer strays from it."""
        (base, head), found = self._sides, {}
        shifts: dict[str, list[float]] = {}
        for name in base.peers.keys() & head.peers.keys():
            with np.errstate(all="ignore"):
                moves = np.log(head.peers[name] / base.peers[name])
            for key in distinct(self._series):
                if key.benchmark.unit == "seconds" and math.isfinite(moves[key.row]):
                    shifts.setdefault(clock_of(key, self._on_gpu), []).append(float(moves[key.row]))
        for clock, values in shifts.items():
            drift = statistics.median(values)
            spread = 1.48 * statistics.median(abs(value - drift) for value in values)
            found[clock] = drift, spread if len(values) >= 5 else max(spread, abs(drift) / 4)
        return found

    def _explain(self, items: Sequence[tuple[SeriesKey, Comparison]]) -> None:
        traced = [self._series[self._traced[key.row]] for key, _ in items]
        if traced and not any(side.damage for side in self._sides):
            records = [load_records(side.path, traced) for side in self._sides]
            for (key, row), source in zip(items, traced, strict=True):
                before, after = (side[source.row].kernels if source.row in side else [] for side in records)
                # Unchanged kernels explain nothing about a change that may be noise.
                if row.finding != "undecided" or not key.benchmark.wall:
                    row.causes = causes_of(before, after, key.benchmark.wall)


def _absence(column: Column, row: int) -> str | None:
    state = State(column.state[row])
    if state in (State.OK, State.SKIPPED):
        return None if state == State.OK else "skipped"
    return next((text for text, rows in column.notes.items() if row in rows), state.label)
