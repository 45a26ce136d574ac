"""The committed file that lets an intended regression through."""

import fnmatch
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perftrack.errors import PerftrackError
from perftrack.files import read_text
from perftrack.judge.verdict import FAILING, Comparison

FILE_NAME = "perftrack-accepted.toml"
FORMAT = 1


@dataclass(frozen=True)
class Acceptance:
    series: str
    """A series' name or a benchmark's, in which `*` matches anything."""
    reason: str
    up_to_percent: float | None = None

    def covers(self, comparison: Comparison) -> bool:
        pattern = self.series.replace("[", "[[]")  # brackets occur in parameters
        if not any(
            fnmatch.fnmatchcase(n, pattern) for n in (comparison.name, comparison.name.partition("(")[0])
        ):
            return False
        ratio = comparison.ratio
        return self.up_to_percent is None or (
            ratio is not None and ratio.value <= 1 + self.up_to_percent / 100
        )


def apply(acceptances: Iterable[Acceptance], comparisons: Iterable[Comparison]) -> None:
    for comparison in comparisons:
        if comparison.verdict in FAILING:
            comparison.accepted = next((a.reason for a in acceptances if a.covers(comparison)), None)


def read(path: Path) -> list[Acceptance]:
    if not path.exists():
        return []
    text = read_text(path, path.name)
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        last_line = f"at line {len(text.splitlines())}"
        raise PerftrackError(f"{path.name}: {str(error).replace('at end of document', last_line)}") from error

    def mistake(message: str, pattern: str, occurrence: int = 0) -> PerftrackError:
        lines = [
            number for number, line in enumerate(text.splitlines(), 1) if re.match(rf"\s*{pattern}", line)
        ]
        return PerftrackError(f"{path.name}, line {(lines[occurrence:] or lines or [1])[0]}: {message}")

    if data.get("version", FORMAT) != FORMAT:
        raise mistake(f"this perftrack reads version {FORMAT} only", "version")
    for key in data.keys() - {"version", "accept"}:
        raise mistake(f"unknown key '{key}'; entries go under [[accept]]", rf"\[*\s*{re.escape(key)}")
    entries = data.get("accept", [])
    if not isinstance(entries, list):
        raise mistake("write [[accept]], with double brackets", r"\[?accept")
    for index, entry in enumerate(entries):
        if problem := _problem_with(entry):
            raise mistake(problem, r"(\[\[\s*)?accept", index)
    return [Acceptance(**entry) for entry in entries]


def _problem_with(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return "an entry needs a series and a reason"
    for key in entry.keys() - {"series", "reason", "up_to_percent"}:
        return f"unknown key '{key}'; the keys are series, reason and up_to_percent"
    for key in ("series", "reason"):
        if not (isinstance(entry.get(key), str) and entry[key].strip()):
            return f"this entry needs a {key}, as text"
    limit = entry.get("up_to_percent", 1)
    return None if type(limit) in (int, float) and limit > 0 else "up_to_percent must be a positive number"
