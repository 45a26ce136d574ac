"""asv's result files, written so that a kill, a full disk or a second run loses nothing."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from asv import util
from asv.console import log
from asv.results import Results
from asv.runner import BenchmarkResult

from perftrack.errors import PerftrackError
from perftrack.store.files import locked, set_aside, write_atomic
from perftrack.store.records import Details, Run, Series, series_name
from perftrack.store.sidefile import DamagedFileError, read_details, side_path, write_details

_stock_load = Results.load.__func__


def series_names(name: str, params: list[list[str]]) -> list[str]:
    return [series_name(name, values) for values in itertools.product(*params)]


def write_json(path: str, data: Any, api_version: int | None = None, compact: bool = False) -> None:
    """In place of asv's `util.write_json`, which truncates the file before it writes."""
    if api_version is not None:
        data = {**data, "version": api_version}
    layout: dict[str, Any] = {} if compact else {"indent": 4, "sort_keys": True}
    write_atomic(Path(path), json.dumps(data, **layout))


def load_checked(cls: type, path: str, machine_name: str | None = None) -> Any:
    """In place of `Results.load`, which crashes on a file that is JSON but no result."""
    try:
        return _stock_load(cls, path, machine_name)
    except (TypeError, AttributeError, IndexError, UnicodeDecodeError) as error:
        raise util.UserError(f"Error loading results file '{path}': it holds no result") from error


def load_or_set_aside(path: Path) -> Any:
    """The result in a file, or None if there is none. Call it with the folder locked."""
    try:
        return load_checked(Results, str(path))
    except FileNotFoundError:
        return None
    except util.UserError as error:
        if "format" in str(error).replace(str(path.absolute()), ""):
            raise PerftrackError(str(error)) from error  # sound, but for another version of asv
        log.warning(f"{path} is damaged. It is set aside as {set_aside(path).name}, to be measured again.")
        return None


def details_or_set_aside(result_path: Path) -> Details:
    path = side_path(result_path)
    try:
        return read_details(path)
    except DamagedFileError as error:
        log.warning(f"{error}. It is set aside as {set_aside(path).name}.")
        return Details()


class SafeResults(Results):
    """Saves by merging what this run measured into the file as it then is."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._header = args
        self.path: Path | None = None
        """None when asv is not going to save."""
        self.details = Details()
        """What this run found out."""
        self.stored = Details()
        """What earlier runs did."""
        self._touched: dict[str, set[int]] = {}

    @classmethod
    def measured_elsewhere(cls, path: Path) -> Self:
        """Ready to be saved into another results folder. Only the series of its side file will count."""
        result: Self = load_checked(cls, str(path))
        result.details = read_details(side_path(path))
        for name in result.get_all_result_keys():
            names = series_names(name, result.get_result_params(name))
            result._touch(name, [index for index, key in enumerate(names) if key in result.details.series])
        return result

    def load_data(self, result_dir: str) -> None:
        self.path = Path(result_dir, self._filename)
        with locked(self.path.parent):
            load_or_set_aside(self.path)
            super().load_data(result_dir)
            self.stored = details_or_set_aside(self.path)

    def add_result(self, benchmark: dict[str, Any], result: Any, **options: Any) -> None:
        options["record_samples"] = options.get("record_samples") or "perftrack" in benchmark
        super().add_result(benchmark, result, **options)
        self._touch(benchmark["name"], options.get("selected_idx"))

    def remove_samples(self, key: str, selected_idx: list[int] | None = None) -> None:
        super().remove_samples(key, selected_idx)
        self._touch(key, selected_idx)

    def note(self, name: str, series: Series, run: Run) -> None:
        self.details.runs[series.run] = run
        self.details.series[name] = series

    def save_series(self, benchmark: dict[str, Any], index: int, result: Any, append: bool) -> None:
        """Save one series now. asv itself saves when the whole commit is done."""
        names = series_names(benchmark["name"], benchmark["params"])

        def padded(values: list[Any], filler: float | None) -> list[Any]:
            return [filler] * index + values + [filler] * (len(names) - index - 1)

        whole = BenchmarkResult(
            padded(result.result, math.nan),
            padded(result.samples, None),
            padded(result.number, None),
            *result[3:],
        )
        with self._merging(unfinished=True) as (disk, details):
            _forget_other_version(disk, details, benchmark["name"], benchmark["version"])
            disk.add_result(
                benchmark, whole, selected_idx=[index], record_samples=True, append_samples=append
            )
            details.series[names[index]] = self.details.series[names[index]]

    def save(self, result_dir: str) -> None:
        self.path = Path(result_dir, self._filename)
        with self._merging(unfinished=False) as (disk, details):
            for name, indices in self._touched.items():
                _forget_other_version(disk, details, name, self._benchmark_version[name])
                self._copy_row(disk, name, indices)
            disk.duration.update((key, value) for key, value in self.duration.items() if key.startswith("<"))
            details.series |= self.details.series

    @contextlib.contextmanager
    def _merging(self, unfinished: bool) -> Iterator[tuple[Any, Details]]:
        assert self.path is not None
        with locked(self.path.parent):
            disk = load_or_set_aside(self.path) or Results(*self._header)
            details = details_or_set_aside(self.path)
            if unfinished and not details.unfinished:
                details.unfinished = True
                write_details(side_path(self.path), details)
            yield disk, details
            details.runs |= self.details.runs
            details.unfinished = unfinished
            # The value goes first: a series with a value and no details is only measured again.
            disk.save(str(self.path.parent.parent))
            write_details(side_path(self.path), details)

    def _touch(self, name: str, indices: list[int] | None) -> None:
        every = range(math.prod(map(len, self.get_result_params(name))))
        self._touched.setdefault(name, set()).update(every if indices is None else indices)

    def _copy_row(self, disk: Any, name: str, indices: set[int]) -> None:
        params = self.get_result_params(name)
        merged = {}
        for table, read in (
            ("_results", Results.get_result_value),
            ("_stats", Results.get_result_stats),
            ("_samples", Results.get_result_samples),
        ):
            ours = read(self, name, params)
            theirs = read(disk, name, params) if name in disk.get_all_result_keys() else ours
            merged[table] = [(ours if index in indices else theirs)[index] for index in range(len(ours))]
        for table, row in merged.items():
            getattr(disk, table)[name] = row
        for table in ("_benchmark_params", "_benchmark_version", "_started_at", "_duration", "_profiles"):
            if name in getattr(self, table):
                getattr(disk, table)[name] = getattr(self, table)[name]


def _forget_other_version(disk: Any, details: Details, name: str, version: str) -> None:
    if disk.benchmark_version.get(name) == version:
        return
    if name in disk.get_all_result_keys():
        disk.remove_result(name)
    details.series = {key: value for key, value in details.series.items() if key.partition("(")[0] != name}


def finished_results(results_dir: str, machine: str, commit: str, whole_commits: bool) -> Iterator[Any]:
    """What `--skip-existing` may count as done: no damaged file, and no benchmark with a series missing."""
    folder = Path(results_dir, machine)
    for path in sorted(folder.glob(f"{commit[:8]}-*.json")):
        with locked(folder):
            result, details = load_or_set_aside(path), details_or_set_aside(path)
        if result is None or (whole_commits and details.unfinished):
            continue
        for name in list(result.get_all_result_keys()) if side_path(path).exists() else ():
            params = result.get_result_params(name)
            values = zip(series_names(name, params), result.get_result_value(name, params), strict=True)
            if any(key not in details.series and (details.unfinished or util.is_na(v)) for key, v in values):
                result.remove_result(name)
        yield result
