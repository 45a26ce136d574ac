"""The phrases that pages, charts and exports share."""

import math

from perftrack.judge.changes import Change
from perftrack.measure.records import Identity
from perftrack.text import quantity


def percent_change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}".replace("-", "−")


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
    if change.drift.evidence:
        moved = f"{change.drift.evidence.capitalize()} moved by {percent_change(math.exp(change.drift.size))}"
        left = f", which leaves {percent_change(math.exp(change.own_size))}" if change.own_size else " too"
        lines.append(moved + left)
    if change.same_kernels:
        host = ", so the difference is on the host" if change.key.benchmark.wall else ""
        lines.append(f"The same kernels are launched the same way{host}")
    return lines + change.causes


def platform_text(identity: Identity) -> str:
    parts = {name: getattr(identity, name) for name in ("card", "driver", "torch", "triton", "python")}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)
