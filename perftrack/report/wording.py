"""The phrases that pages, charts and exports share."""

import math

from perftrack.report.changes import Change
from perftrack.store.records import Identity
from perftrack.text import quantity

_RATES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))


def percent_change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}".replace("-", "−")


def rate(per_second: float, unit: str) -> str:
    scale, prefix = next((pair for pair in _RATES if per_second >= pair[0]), _RATES[-1])
    return f"{per_second / scale:.4g} {prefix}{unit}/s"


def size_text(change: Change) -> str:
    if change.ratio is not None:
        return percent_change(change.ratio)
    return "up" if change.step.size > 0 else "down"


def levels_text(change: Change) -> str:
    unit = change.key.benchmark.unit
    return f"{quantity(change.step.old.value, unit)} → {quantity(change.step.new.value, unit)}"


def explanation(change: Change) -> list[str]:
    lines = []
    if change.platform:
        lead = "The platform changed" if change.kind == "platform" else "Measured on another card"
        lines.append(f"{lead}: {', '.join(change.platform)}")
    if change.drift.witness:
        moved = f"{change.drift.witness.capitalize()} moved by {percent_change(math.exp(change.drift.size))}"
        left = f", which leaves {percent_change(math.exp(change.own_size))}" if change.own_size else " too"
        lines.append(moved + left)
    if change.same_kernels:
        host = ", so the difference is on the host" if change.key.benchmark.wall else ""
        lines.append(f"The same kernels are launched the same way{host}")
    return lines + change.causes


def platform_text(identity: Identity) -> str:
    parts = {name: getattr(identity, name) for name in ("card", "driver", "torch", "triton", "python")}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)
