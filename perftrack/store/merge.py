"""`python -m perftrack.store.merge SOURCE TARGET` adds the results of one folder to those of another.

The workflow uses it when two runners have measured the same commit.
"""

import filecmp
import itertools
import math
import sys
from pathlib import Path

from perftrack.errors import PerftrackError
from perftrack.files import write_atomic
from perftrack.store.benchmarks import series_name
from perftrack.store.results import (
    FIELDS_BY_SERIES,
    Result,
    is_blank,
    load_for_run,
    result_paths,
    updating,
)
from perftrack.store.sidefile import side_path


def merge_folders(source: Path, target: Path) -> None:
    """Where both have a value, the source's counts, unless the benchmark has another version there."""
    for path in result_paths(source):
        own = target / path.relative_to(source)
        if own.exists() and not (_same(path, own) and _same(side_path(path), side_path(own))):
            _merge_result(load_for_run(path), own)
    for path in source.rglob("*"):
        if path.is_file() and not (own := target / path.relative_to(source)).exists():
            write_atomic(own, path.read_bytes())


def _same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return filecmp.cmp(first, second, shallow=False)
    return first.exists() == second.exists()


def _merge_result(theirs: Result, path: Path) -> None:
    before = load_for_run(path)
    unfinished = theirs.details.unfinished and before.details.unfinished
    with updating(path, unfinished) as ours:
        names = set()
        for benchmark in theirs.benchmarks:
            if benchmark in ours.benchmarks and ours.version(benchmark) != theirs.version(benchmark):
                continue
            own = ours.by_series(benchmark) if benchmark in ours.benchmarks else {}
            for name, value in theirs.by_series(benchmark).items():
                untried = is_blank(own.get(name)) and name not in ours.details.series
                if untried or not is_blank(value):
                    names.add(name)
            if own:
                _widen(theirs, benchmark, ours.benchmarks[benchmark].get("params") or [])
        theirs.details.series = {
            name: found for name, found in theirs.details.series.items() if name in names
        }
        ours.merge(theirs, names)


def _widen(result: Result, benchmark: str, params: list[list[str]]) -> None:
    """Give a benchmark a place for these parameters too, since a merge keeps only its source's."""
    fields = result.benchmarks[benchmark]
    axes = fields.get("params") or []
    if axes != params and len(axes) == len(params):
        axes = [list(dict.fromkeys(first + second)) for first, second in zip(params, axes, strict=True)]
        names = [series_name(benchmark, values) for values in itertools.product(*axes)]
        for field in FIELDS_BY_SERIES:
            values, filler = result.by_series(benchmark, field), math.nan if field == "result" else None
            fields[field] = [values.get(name, filler) for name in names]
        fields["params"] = axes


if __name__ == "__main__":
    try:
        merge_folders(*map(Path, sys.argv[1:]))
    except PerftrackError as error:
        sys.exit(f"perftrack: {error}")
