"""Measures one commit in one environment, and saves each series as it ends."""

import dataclasses
import itertools
import json
import math
import os
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from asv import runner, util
from asv.console import log

from perftrack.asv_plugin.environment import WORKER_CALLS, PerftrackEnvironment
from perftrack.asv_plugin.results import MergingResults, selected_series
from perftrack.asv_plugin.session import Session
from perftrack.asv_plugin.startup import WRONG_PACKAGE_STATUS
from perftrack.errors import WrongPackageError
from perftrack.store.benchmarks import Benchmark, Entry, SeriesKey
from perftrack.store.sidefile import Series, Status, series_from
from perftrack.worker.client import Worker, WorkerError

_stock_run_series = runner._run_benchmark_single_param
_PEER_TIMEOUT = 900  # torch.compile, on a cold cache
_MESSAGE_LENGTH = 300


class WarmSpawner(runner.Spawner):
    """Runs one series after another in the same process."""

    def __init__(self, env: PerftrackEnvironment, benchmark_dir: str) -> None:
        super().__init__(env, benchmark_dir)
        self._worker = env.worker()

    def run(
        self, name: str, params_str: str, profile_path: str, result_file_name: str, timeout: float, cwd: str
    ) -> tuple[str, int]:
        arguments = [self.benchmark_dir, name, params_str, profile_path, result_file_name]
        try:
            self._worker.call(f"{WORKER_CALLS}:run", timeout, arguments=arguments, cwd=cwd)
        except WorkerError as error:
            output = self._worker.output.rstrip()
            if not output.endswith(str(error)):
                output += f"\n{error}"
            return output, util.TIMEOUT_RETCODE if error.timed_out else 1
        return self._worker.output, 0

    def close(self) -> None:
        self._worker.close()


class CommitRun:
    def __init__(
        self, session: Session, benchmarks: Any, env: Any, results: MergingResults, options: dict[str, Any]
    ) -> None:
        self._session, self._env, self._results, self._options = session, env, results, options
        session.run_in(env)  # an environment that sees another device is refused before it measures
        self.benchmarks = self._still_to_do(benchmarks)
        self._benchmark_dir = os.path.abspath(benchmarks.benchmark_dir)
        self._path = results.earlier.path if results.earlier and not options.get("quick") else None
        """Where each series is saved as it ends, if it is."""
        self._rounds_done: Counter[str] = Counter()
        self._beside_peers: dict[str, float | None] = {}
        ours = isinstance(env, PerftrackEnvironment)
        self._peer_worker = env.worker() if ours else Worker(None, env.env_vars)
        is_warm = ours and options.get("launch_method") in (None, "auto")
        self._warm = WarmSpawner(env, self._benchmark_dir) if is_warm else None

    def close(self) -> None:
        self._peer_worker.close()
        if self._warm:
            self._warm.close()

    def in_order(self) -> list[Any]:
        """The benchmarks in parts. Wall times come first, since the profiler slows all later launches."""
        walls = {name for name, entry in self.benchmarks.items() if entry.get("wall")}
        if not walls or len(walls) == len(self.benchmarks):
            return [self.benchmarks]
        return [self.benchmarks.filter_out(others) for others in (self.benchmarks.keys() - walls, walls)]

    def run_series(
        self, benchmark: Entry, spawner: Any, index: int, extra_params: Any, **options: Any
    ) -> Any:
        series = Benchmark(benchmark).series[index]
        if series.benchmark.on_device:
            spawner = self._warm or spawner
        with tempfile.NamedTemporaryFile("r") as details_file:
            if self._path:
                extra_params = {**extra_params, "perftrack_details": details_file.name}
            result = _stock_run_series(benchmark, spawner, index, extra_params=extra_params, **options)
            details = details_file.read()
        if result.errcode == WRONG_PACKAGE_STATUS:
            raise WrongPackageError(result.stderr)
        if self._path:
            record = self._describe(series, result, details)
            self._results.note(series.name, record, self._session.run_in(self._env))
            self._save(self._path, series, result, record)
        return result

    def note_unstarted(self) -> None:
        """asv fails a series without starting it when its `setup_cache` or the suite's import fails."""
        results, session = self._results, self._session
        for series in selected_series(self.benchmarks) if self._path else ():
            name = series.benchmark.name
            if results.errcode.get(name) and series.name not in results.details.series:
                message = _why_unstarted(results.stderr[name])
                results.note(
                    series.name, Series(session.run_id, "failed", message), session.run_in(self._env)
                )

    def _describe(self, series: SeriesKey, result: Any, details: str) -> Series:
        status, message = _outcome(result)
        fields = {"run": self._session.run_id, "status": status, "message": message}
        if status == "ok" and series.benchmark.on_device:
            fields |= json.loads(details or "{}") | self._peers_of(series)
        return series_from(fields)

    def _save(self, path: Path, series: SeriesKey, result: Any, record: Series) -> None:
        append = bool(self._options.get("append_samples") or self._rounds_done[series.name])
        self._results.save_series(path, series, result, append)
        self._rounds_done[series.name] += 1
        rounds = (series.benchmark.entry | (self._options.get("extra_params") or {})).get("rounds", 1)
        interleaved = self._options.get("run_rounds")
        complete = interleaved == [1] if interleaved else self._rounds_done[series.name] >= int(rounds)
        if complete and record.status != "failed" and self._session.journal is not None:
            self._session.journal.add(path.name, series.name)

    def _peers_of(self, series: SeriesKey) -> dict[str, Any]:
        session, key = self._session, (self._env.name, series.name)
        if session.run.ceilings is None:
            self._measure_ceilings()
        if "mode" not in series.benchmark.entry and series.benchmark.method != "track_error":
            return {}
        if key not in session.peers:
            group = [
                other
                for other in selected_series(self.benchmarks)
                if _peer_group(other) == _peer_group(series)
            ]
            try:
                found = self._peer_worker.call(
                    f"{WORKER_CALLS}:peers",
                    _PEER_TIMEOUT,
                    benchmark_dir=self._benchmark_dir,
                    benchmark_ids=[other.runner_id for other in group],
                )
            except WorkerError as error:
                log.warning(f"The peers of {series.name} could not be measured: {error}")
                found = [{"unsupported_peers": {"all": str(error)}} for _ in group]
            for other, fields in zip(group, found, strict=True):
                self._beside_peers[other.name] = fields.pop("beside_peers", None)
                session.peers[self._env.name, other.name] = fields
        return session.peers[key] | {"beside_peers": self._beside_peers.get(series.name)}

    def _measure_ceilings(self) -> None:
        try:
            ceilings = self._peer_worker.call("perftrack.measure.ceilings:measure_ceilings", _PEER_TIMEOUT)
        except WorkerError as error:
            log.warning(f"The ceilings of this device could not be measured: {error}")
        else:
            self._session.run = dataclasses.replace(self._session.run, ceilings=ceilings)

    def _still_to_do(self, benchmarks: Any) -> Any:
        """The selection, less the series that an interrupted run saved or that a --skip option covers."""
        earlier, journal, options = self._results.earlier, self._session.journal, self._session.options
        if earlier is None:
            return benchmarks

        def done(series: SeriesKey) -> bool:
            if (status := earlier.status(series)) is None:
                return False
            option = "skip_failed" if status == "failed" else "skip_successful"
            resumed = journal is not None and (earlier.path.name, series.name) in journal.saved
            return bool(resumed or options.get(option) or options.get("skip_existing_commits"))

        left = defaultdict(list)
        for series in itertools.filterfalse(done, selected_series(benchmarks)):
            left[series.benchmark.name].append(series.index)
        remaining = benchmarks.filter_out(benchmarks.keys() - left.keys())
        remaining.benchmark_selection.update(
            {name: left[name] for name in left if benchmarks[name]["params"]}
        )
        for _ in range(len(benchmarks) - len(remaining)):
            log.step()
        return remaining


def fail_unbuilt(session: Session, benchmarks: Any, env: Any, results: MergingResults) -> None:
    """Record a commit whose build failed, with the cause beside every series."""
    runner.skip_benchmarks(benchmarks, env, results=results)
    message = f"the build failed: {getattr(env, 'build_error', None) or 'see the log'}"
    for series in selected_series(benchmarks):
        results.note(series.name, Series(session.run_id, "failed", message), session.run_in(env))


def _peer_group(series: SeriesKey) -> tuple[object, ...]:
    """Series of one class and shape share what torch.compile builds, so their peers are measured together.

    Wall times form a group of their own, because they also run this commit's kernel, which may crash.
    """
    return series.benchmark.kernel, series.values, series.benchmark.wall


def _why_unstarted(stderr: str) -> str:
    """The first line of asv's output names the stage. The last line without asv's prefix names the error."""
    stage, *output = stderr.strip().splitlines()
    cause = [line for line in output if line.strip() and not line.startswith("asv: ")][-1:] or output[-1:]
    return ": ".join([stage.removeprefix("asv: "), *cause])[:_MESSAGE_LENGTH]


def _outcome(result: Any) -> tuple[Status, str | None]:
    (value,) = result.result
    if value is None:
        lines = result.stderr.strip().splitlines()
        return "failed", lines[-1][:_MESSAGE_LENGTH] if lines else f"exit status {result.errcode}"
    if isinstance(value, float) and math.isnan(value):
        reason = re.search(r"asv: skipped: \w+\(['\"](.*)['\"]\)", result.stderr)
        return "skipped", reason[1] if reason else None
    return "ok", None
