"""Reads the files that people write by hand, as their editors save them."""

import codecs
from pathlib import Path

from perftrack.errors import PerftrackError


def read_text(path: Path, label: str) -> str:
    """Without a byte-order mark, and with plain line ends. `label` is the file's name in a message."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise PerftrackError(f"Cannot read {label}: {error.strerror}.") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PerftrackError(f"{label}, line {line}: not UTF-8. Save the file as UTF-8.") from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
