"""Reads one result file and its side file as a column of numbers.

A long history has hundreds of thousands of points. asv's `Results` and `read_details` build objects for
each, which takes longer than all the rest of a publish, so this reads the JSON itself.
"""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from asv.results import Results

from perftrack.report.model import Benchmark, Damage, Floats, Integers, State
from perftrack.store.records import Ceilings, Identity, Run, Series
from perftrack.store.sidefile import FORMAT, series_from, side_path

UNREADABLE = (OSError, ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)
_STATES = {"ok": State.OK, "failed": State.FAILED, "skipped": State.SKIPPED}


class _OtherFormatError(ValueError):
    pass


@dataclass
class SideColumn:
    run: Integers
    launches: Integers
    runs: list[Run] = field(default_factory=list)
    peers: dict[str, Floats] = field(default_factory=dict)


@dataclass
class Column:
    """Arrays are by row."""

    path: Path
    commit: str
    date: int
    machine: str
    environment: str
    graph_params: dict[str, str]
    """What asv keys its graphs by."""
    state: Integers
    value: Floats
    low: Floats
    high: Floats
    notes: dict[str, list[int]]
    """The rows of each message."""
    side: SideColumn | None = None


def describe_damage(path: Path, error: Exception) -> Damage:
    if isinstance(error, OSError):
        reason = f"it cannot be read ({error.strerror})"
    elif isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        reason = f"it is not JSON ({error})"
    elif isinstance(error, _OtherFormatError):
        reason = str(error)
    else:
        reason = f"it does not hold what it should ({type(error).__name__}: {error})"
    return Damage(str(path), reason)


class ColumnReader:
    def __init__(self, benchmarks: Sequence[Benchmark]) -> None:
        self._benchmarks = {benchmark.name: benchmark for benchmark in benchmarks}
        self._names = [key.name for benchmark in benchmarks for key in benchmark.series]

    def read(self, path: Path) -> tuple[Column | None, Damage | None]:
        """With a damaged side file, the column has asv's values alone."""
        try:
            column = self._read_result(path)
        except UNREADABLE as error:
            return None, describe_damage(path, error)
        try:
            self._add_side_file(column)
        except FileNotFoundError:
            pass
        except UNREADABLE as error:
            return column, describe_damage(side_path(path), error)
        return column, None

    def records(self, path: Path, rows: Sequence[int]) -> dict[int, Series] | Damage:
        try:
            stored = json.loads(side_path(path).read_bytes())["series"]
            return {row: _record(stored[self._names[row]]) for row in rows if self._names[row] in stored}
        except UNREADABLE as error:
            return describe_damage(side_path(path), error)

    def _read_result(self, path: Path) -> Column:
        data = json.loads(path.read_bytes())
        if data["version"] != Results.api_version:
            advice = "run `asv update`" if data["version"] < Results.api_version else "upgrade asv"
            raise _OtherFormatError(f"it has asv's format {data['version']}; {advice}")
        count = len(self._names)
        numbers: dict[str, list[Any]] = {
            name: [math.nan] * count for name in ("result", "stats_ci_99_a", "stats_ci_99_b")
        }
        present, outdated = np.zeros(count, bool), list[int]()
        for name, row in data["results"].items():
            if benchmark := self._benchmarks.get(name):
                stored = dict(zip(data["result_columns"], row, strict=False))
                if stored.get("version") in (None, benchmark.version):
                    _place(benchmark, stored, numbers, present)
                else:
                    outdated += benchmark.rows
        value, low, high = (np.array(found, float) for found in numbers.values())
        state = np.where(np.isnan(value), State.SKIPPED, State.OK).astype(np.int8)
        state[np.isinf(value) | [found is None for found in numbers["result"]]] = State.FAILED
        state[~present] = State.UNMEASURED
        value[state != State.OK] = math.nan
        variables = {f"env-{name}": text for name, text in data.get("env_vars", {}).items()}
        return Column(
            path,
            _text(data["commit_hash"]),
            int(data["date"]),
            _text(data["params"]["machine"]),
            _text(data["env_name"]),
            {name: str(text or "") for name, text in (data["params"] | variables).items()},
            state,
            value,
            low.astype(np.float32),
            high.astype(np.float32),
            {"measured with another version of the benchmark": outdated} if outdated else {},
        )

    def _add_side_file(self, column: Column) -> None:
        data = json.loads(side_path(column.path).read_bytes())
        if data["format"] > FORMAT:
            raise _OtherFormatError(f"it has format {data['format']}; upgrade perftrack")
        count, stored = len(self._names), data["series"]
        side = SideColumn(np.full(count, -1, np.int32), np.zeros(count, np.int32))
        side.runs = [_run(run) for run in data["runs"].values()]
        run_numbers = {name: number for number, name in enumerate(data["runs"])}
        state, notes = column.state.tolist(), dict(column.notes)
        begun = {name.partition("(")[0] for name in stored}
        for row, name in enumerate(self._names):
            record = stored.get(name)
            if state[row] == State.UNMEASURED:
                continue
            if record is None:
                # asv pads a benchmark's row for the series that a run did not select or did not reach.
                padding = state[row] == State.SKIPPED or name.partition("(")[0] in begun
                if state[row] != State.OK and padding:
                    state[row] = State.UNMEASURED
                continue
            side.run[row] = run_numbers[record["run"]]
            if state[row] != State.OK:
                if record["status"] != "ok":
                    state[row] = _STATES[record["status"]]
                if "message" in record:
                    notes.setdefault(_text(record["message"]), []).append(row)
                continue
            for peer, value in record.get("peers", {}).items():
                if peer not in side.peers:
                    side.peers[peer] = np.full(count, math.nan, np.float32)
                side.peers[peer][row] = float(value)
            if kernels := record.get("kernels"):
                side.launches[row] = _fingerprint(kernels)
        column.state, column.notes, column.side = np.array(state, np.int8), notes, side


def _place(
    benchmark: Benchmark, stored: Mapping[str, Any], numbers: dict[str, list[Any]], present: Any
) -> None:
    """Copy a stored row to the rows that its parameters have today."""
    params, rows = stored.get("params") or [], benchmark.rows
    size = math.prod(map(len, params))
    found = {name: stored.get(name) or [None] * size for name in numbers}
    if any(len(values) != size for values in found.values()):
        raise ValueError(f"{benchmark.name} has not one value for each of its parameters")
    if params == benchmark.params:
        present[rows.start : rows.stop] = True
        for name, values in found.items():
            numbers[name][rows.start : rows.stop] = values
        return
    indices = {values: index for index, values in enumerate(itertools.product(*params))}
    for key in benchmark.series:
        if key.values in indices:
            present[key.row] = True
            for name, values in found.items():
                numbers[name][key.row] = values[indices[key.values]]


def _record(data: dict[str, Any]) -> Series:
    record = series_from(data)
    numbers = [record.flops, record.bytes_moved, record.floor_seconds]
    numbers += [n for kernel in record.kernels for n in (kernel.count, kernel.seconds, kernel.shared_bytes)]
    if not all(math.isfinite(number) for number in numbers if number is not None):
        raise ValueError("a cost or a launch is not finite")
    return record


def _fingerprint(kernels: list[dict[str, Any]]) -> int:
    """Never 0. Forked processes share the seed of `hash`, and nothing stores the result."""
    launches = [
        (k["name"], k.get("count"), k.get("binary"), k.get("registers"), *k.get("grid", ())) for k in kernels
    ]
    return hash(tuple(launches)) % (2**31 - 1) + 1


def _run(data: dict[str, Any]) -> Run:
    ceilings = None
    if found := data.get("ceilings"):
        rates = {dtype: _rate(rate) for dtype, rate in found["matmul_flops_per_second"].items()}
        ceilings = Ceilings(_rate(found["copy_bytes_per_second"]), rates)
    return Run(_text(data["started"]), Identity(**data["identity"]), ceilings)


def _rate(value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"a ceiling is {value}")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value
