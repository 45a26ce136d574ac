"""Values as people read them, and text that stays text in Markdown and CSV."""

import re
from typing import Any

_SECONDS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_BYTES = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))


def quantity(value: float | None, unit: str) -> str:
    """`unit` is asv's: "seconds", "bytes" or free text."""
    if value is None:
        return "–"
    if unit not in ("seconds", "bytes"):
        return f"{value:.3g}"
    scales = _SECONDS if unit == "seconds" else _BYTES
    scale, name = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    return f"{value / scale:.4g} {name}"


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#@!$])", r"\\\1", " ".join(text.split()))


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )
