"""The verdict on a series, from its measurements at a base and a head."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from perftrack.errors import PerftrackError
from perftrack.judge.kinds import (
    GPU_RESOLUTION_SECONDS,
    GPU_THRESHOLD,
    WORDS,
    Kind,
    gate_threshold,
    kind_of,
    uses_our_timer,
)
from perftrack.judge.statistics import Finding, Ratio, decide, estimate, is_suspect
from perftrack.measure.records import Identity
from perftrack.store.benchmarks import SeriesKey

FAILING = frozenset({"newly failing", "vanished", *(worse for worse, _ in WORDS.values())})


@dataclass
class Comparison:
    """One series on both sides. If a side has no value, its `_absent` field is "skipped" or its error."""

    name: str
    kind: Kind
    unit: str
    threshold: float
    resolution: float = 0.0
    """The smallest difference that is worth more process pairs, in the series' unit."""
    screening: list[tuple[float, float]] = field(default_factory=list)
    confirming: list[tuple[float, float]] = field(default_factory=list)
    """(base, head) from each pair of processes."""
    base_absent: str | None = None
    head_absent: str | None = None
    finding: Finding = "same"
    causes: list[str] = field(default_factory=list)
    accepted: str | None = None
    """The reason, if a committed file accepts this regression."""

    @classmethod
    def of(cls, series: SeriesKey, timing_threshold: float, on_gpu: bool) -> Self:
        """With nothing measured yet."""
        benchmark, threshold = series.benchmark, gate_threshold(series.benchmark, timing_threshold)
        resolution = GPU_RESOLUTION_SECONDS if on_gpu and uses_our_timer(benchmark) else 0.0
        return cls(series.name, kind_of(benchmark), benchmark.unit, threshold, resolution)

    @property
    def comparable(self) -> bool:
        return self.base_absent is None and self.head_absent is None

    @property
    def pairs(self) -> list[tuple[float, float]]:
        return self.confirming or self.screening

    @property
    def identical(self) -> bool:
        """Whether the first pair found a peak or an error exactly equal. It then needs no second pair."""
        once = self.kind in ("memory", "error") and len(self.screening) == 1
        return once and self.screening[0][0] == self.screening[0][1]

    @property
    def log_ratios(self) -> list[float]:
        return [_log_ratio(base, head) for base, head in self.pairs]

    @property
    def ratio(self) -> Ratio | None:
        if not (self.comparable and self.pairs):
            return None
        return Ratio(1.0, 1.0, 1.0) if self.identical else estimate(self.log_ratios)

    @property
    def values(self) -> tuple[float | None, float | None]:
        if not self.pairs:
            return None, None
        base, head = zip(*self.pairs, strict=True)
        return statistics.median(base), statistics.median(head)

    def review(self, series_count: int) -> None:
        """Update the finding after a round of pairs."""
        if not self.comparable:
            self.finding = "same"
            return
        resolution = self.resolution and self.resolution / max(self.pairs[0][0], self.resolution)
        if self.confirming:
            self.finding = decide(self.log_ratios, self.threshold, series_count, resolution)
        elif is_suspect(self.log_ratios, self.threshold, resolution):
            self.finding = "undecided"

    @property
    def verdict(self) -> str:
        base, head = self.base_absent, self.head_absent
        if head == "skipped":
            return "skipped" if base == "skipped" else "vanished"
        if head is not None:
            return "newly failing" if base in (None, "skipped") else "still failing"
        if base is not None:
            return "new" if base == "skipped" else "fixed"
        if self.finding in ("worse", "better"):
            return WORDS[self.kind][self.finding == "better"]
        reached = self.finding == "undecided" and statistics.fmean(self.log_ratios) >= math.log1p(
            self.threshold
        )
        return "unconfirmed" if reached else "same"

    @property
    def blocks(self) -> bool:
        return self.verdict in FAILING and self.accepted is None


@dataclass
class Outcome:
    base: str
    head: str
    """A commit hash, or "working tree"."""
    identity: Identity
    threshold: float
    comparisons: list[Comparison]
    process_pairs: int
    seconds: float

    @property
    def passed(self) -> bool:
        return not any(comparison.blocks for comparison in self.comparisons)


def refuse_noisy_card(items: Iterable[tuple[SeriesKey, Comparison]]) -> None:
    """Raises if screening shows other work on the card, which NVML may miss. A quiet card stays far below."""
    steady = [
        comparison
        for series, comparison in items
        if uses_our_timer(series.benchmark) and not series.benchmark.wall
        if comparison.comparable and min(comparison.screening[0]) > 20e-6
    ]
    if len(steady) >= 3:
        spread = statistics.median(statistics.stdev(comparison.log_ratios) for comparison in steady)
        if spread > max(steady[0].threshold, GPU_THRESHOLD):
            raise PerftrackError(
                f"The card is too busy to judge: times vary by {spread:.1%} between processes."
            )


def _log_ratio(base: float, head: float) -> float:
    if base > 0 and head > 0:
        return math.log(head / base)
    # From or to zero, or below it, no ratio exists; it counts as a thousandfold change.
    return 0.0 if base == head else math.copysign(math.log(1000), head - base)
