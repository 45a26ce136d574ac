"""What was observed of each series, and what the gate makes of it."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

from perftrack.gate.statistics import Finding, Ratio, decide, estimate, is_suspect
from perftrack.store.records import Identity

GPU_THRESHOLD = 0.02
CPU_THRESHOLD = 0.15
# On an H100, a device time differs between two processes by about 0.25 µs, however short the kernel.
GPU_RESOLUTION_SECONDS = 0.5e-6

Kind = Literal["time", "memory", "error", "other"]
_WORDS: dict[Kind, tuple[str, str]] = {
    "time": ("slower", "faster"),
    "memory": ("more memory", "less memory"),
    "error": ("less accurate", "more accurate"),
    "other": ("higher", "lower"),
}
FAILING = frozenset({"newly failing", "vanished", *(worse for worse, _ in _WORDS.values())})


@dataclass
class Comparison:
    """One series on both sides. A side's absence is "skipped", or the message of its failure."""

    name: str
    kind: Kind
    unit: str
    threshold: float
    resolution: float = 0.0
    """The least difference worth chasing, in the series' unit."""
    screening: list[tuple[float, float]] = field(default_factory=list)
    confirming: list[tuple[float, float]] = field(default_factory=list)
    """(base, head) from each pair of processes."""
    base_absent: str | None = None
    head_absent: str | None = None
    finding: Finding = "same"
    causes: list[str] = field(default_factory=list)
    accepted: str | None = None
    """The reason, if a committed file accepts this regression."""

    @property
    def comparable(self) -> bool:
        return self.base_absent is None and self.head_absent is None

    @property
    def pairs(self) -> list[tuple[float, float]]:
        return self.confirming or self.screening

    @property
    def identical(self) -> bool:
        """A peak or an error that the first pair found equal to the last bit, which needs no second pair."""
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
            return _WORDS[self.kind][self.finding == "better"]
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


def _log_ratio(base: float, head: float) -> float:
    if base > 0 and head > 0:
        return math.log(head / base)
    # From or to zero, or below it, no ratio exists; it counts as a thousandfold change.
    return 0.0 if base == head else math.copysign(math.log(1000), head - base)
