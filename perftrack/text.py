"""Formats values for people, and escapes text for exports."""

import csv
import datetime
import io
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any

_SCALES = {
    "seconds": ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")),
}
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def quantity(value: float | None, unit: str) -> str:
    """`unit` is asv's: "seconds", "bytes" or free text."""
    if value is None:
        return "–"
    return _scaled(value, _SCALES[unit]) if unit in _SCALES else f"{value:.3g}"


def rate(per_second: float, unit: str) -> str:
    return f"{_scaled(per_second, _PREFIXES)}{unit}/s"


def time_left(began: float, done: int, total: int) -> datetime.timedelta:
    """An estimate from the pace so far. `began` is from `time.monotonic`."""
    return datetime.timedelta(seconds=round((time.monotonic() - began) * (total - done) / done))


def printable(text: str) -> str:
    """Replaces the characters that XML forbids or that a terminal obeys. Tabs and line ends stay."""
    return _UNPRINTABLE.sub("\ufffd", text)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#@!$])", r"\\\1", printable(" ".join(text.split())))


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Text that starts like a formula gets an apostrophe, so that a spreadsheet does not run it."""
    text, starts = io.StringIO(), ("=", "+", "-", "@", "\t", "\r")
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(starts) else cell for cell in row]
        for row in rows
    )
    return printable(text.getvalue())


def _scaled(value: float, scales: Sequence[tuple[float, str]]) -> str:
    scale, name = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    return f"{value / scale:.4g} {name}"
