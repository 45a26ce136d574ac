"""The committed file that lets an intended regression through."""

import fnmatch
import os
import re
import tempfile
import tomllib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perftrack.errors import PerftrackError
from perftrack.files import read_text
from perftrack.judge.verdict import FAILING, Comparison
from perftrack.project.git import Repository
from perftrack.store.benchmarks import benchmark_name

FILE_NAME = "perftrack-accepted.toml"
FORMAT = 1


@dataclass(frozen=True)
class Acceptance:
    series: str
    """A series' name or a benchmark's, in which `*` matches anything."""
    reason: str
    up_to_percent: float | None = None

    def matches(self, name: str) -> bool:
        pattern = self.series.replace("[", "[[]")  # brackets occur in parameters
        return any(fnmatch.fnmatchcase(part, pattern) for part in (name, benchmark_name(name)))

    def covers(self, comparison: Comparison) -> bool:
        ratio, limit = comparison.ratio, self.up_to_percent
        within = limit is None or (ratio is not None and 1 - limit / 100 <= ratio.value <= 1 + limit / 100)
        return within and self.matches(comparison.name)


def apply(acceptances: Sequence[Acceptance], comparisons: Iterable[Comparison]) -> None:
    for comparison in comparisons:
        if comparison.verdict in FAILING:
            comparison.accepted = next((a.reason for a in acceptances if a.covers(comparison)), None)


def apply_new(
    base: Sequence[Acceptance], head: Sequence[Acceptance], rows: Sequence[Comparison], names: Collection[str]
) -> list[str]:
    """Apply the entries that head adds, and name the idle ones. `names` has unselected series too.

    An entry of the base was meant for an earlier change, and must not hide a later one, even once edited.
    """
    new, gone, notices = list(head), list(base), []
    for entry in base:
        if entry in new:
            new.remove(entry)
            gone.remove(entry)
    for old in gone:
        alike = [e for e in new if e.series == old.series] or [e for e in new if e.reason == old.reason]
        for entry in alike[:1]:
            new.remove(entry)
            notices.append(
                f"{FILE_NAME}: '{entry.series}' is an edit of an entry of the base, and does not count. "
                "To accept another regression, keep that entry and add one."
            )
    apply(new, rows)
    for entry in head:
        matched = [row for row in rows if entry.matches(row.name)]
        if not any(map(entry.matches, names)):
            notices.append(f"{FILE_NAME}: '{entry.series}' matches no series.")
        elif entry in new and matched and not any(row.accepted for row in matched):
            why = (
                "the change is over its limit" if any(row.blocks for row in matched) else "nothing got worse"
            )
            notices.append(f"{FILE_NAME}: '{entry.series}' accepts nothing, since {why}.")
    return notices


def read_committed(repository: Repository, commit: str, folder: Path) -> list[Acceptance]:
    """The entries at a commit. `folder` is where asv.conf.json is in the working tree."""
    name = os.path.relpath(folder.resolve() / FILE_NAME, repository.root.resolve())
    try:
        text = repository.run("cat-file", "blob", f"{commit}:{name}")
    except PerftrackError:
        return []
    with tempfile.TemporaryDirectory(prefix="perftrack-") as scratch:
        Path(scratch, FILE_NAME).write_text(text, errors="surrogateescape")
        return read(Path(scratch, FILE_NAME))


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
