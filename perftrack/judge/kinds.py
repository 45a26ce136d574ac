"""What kind a series is, which way is worse, and the smallest change that counts."""

from typing import Literal

from perftrack.store.benchmarks import Benchmark

Kind = Literal["time", "memory", "error", "other"]

WORDS: dict[Kind, tuple[str, str]] = {
    "time": ("slower", "faster"),
    "memory": ("more memory", "less memory"),
    "error": ("less accurate", "more accurate"),
    "other": ("higher", "lower"),
}
"""The verdict on a series that got worse, and on one that got better."""

# The gate alternates both sides on one device, so it resolves less than a history of separate runs does.
GPU_THRESHOLD, CPU_THRESHOLD, HISTORY_THRESHOLD = 0.02, 0.15, 0.03
NOTABLE_CHANGE = 0.05
"""`perftrack explain` lists a series whose kernels are the same only if it moved by more than this."""
# A new order of summation moves a rounding error by a few percent, and is no loss of accuracy.
_OWN_THRESHOLDS: dict[Kind, float] = {"memory": 0.02, "error": 0.10}
# On an H100, a device time differs between two processes by about 0.25 µs, however short the kernel.
GPU_RESOLUTION_SECONDS = 0.5e-6


def kind_of(benchmark: Benchmark) -> Kind:
    if benchmark.unit == "seconds" or benchmark.entry.get("type") == "time":
        return "time"
    if benchmark.unit == "bytes":
        return "memory"
    return "error" if "error" in benchmark.unit or benchmark.method == "track_error" else "other"


def is_time(benchmark: Benchmark) -> bool:
    return kind_of(benchmark) == "time"


def uses_our_timer(benchmark: Benchmark) -> bool:
    """False for a plain asv class, and for a `track_` method that returns seconds."""
    return benchmark.on_device and benchmark.entry["type"] == "time"


def is_worse(change: float) -> bool:
    """Whether a difference or a log ratio goes the wrong way. As in asv, lower is better for every kind."""
    return change > 0


def timing_threshold(on_gpu: bool) -> float:
    """The gate's default for times."""
    return GPU_THRESHOLD if on_gpu else CPU_THRESHOLD


def threshold_of(benchmark: Benchmark, default: float = HISTORY_THRESHOLD) -> float:
    """Memory and error have thresholds of their own. Other kinds take `default`."""
    return _OWN_THRESHOLDS.get(kind_of(benchmark), default)


def gate_threshold(benchmark: Benchmark, default: float) -> float:
    """A plain asv class measures the memory of its whole process, which is as noisy as a time."""
    whole_process = kind_of(benchmark) == "memory" and not benchmark.on_device
    return default if whole_process else threshold_of(benchmark, default)
