"""One run of the gate: check out both sides, screen every series, and confirm the suspects."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perftrack.asv_plugin.environment import PerftrackEnvironment
from perftrack.asv_plugin.project import Project, check_patterns, nothing_selected
from perftrack.asv_plugin.session import identify
from perftrack.asv_plugin.suite import SeriesId
from perftrack.errors import PerftrackError
from perftrack.gate import accepted, verdict
from perftrack.gate.pairs import Item, PairRunner
from perftrack.gate.statistics import LOOKS, PAIRS_PER_LOOK, SCREENING_PAIRS
from perftrack.gate.verdict import Comparison, Outcome
from perftrack.thresholds import ERROR_THRESHOLD, MEMORY_THRESHOLD

_SERIES = "perftrack.asv_plugin.series"
_IMPORT_TIMEOUT = 600


def run_gate(
    project: Project, base: str | None, head: str | None, patterns: Sequence[str], threshold: float | None
) -> Outcome:
    """`head` of None is the working tree. Raises `PerftrackError` where it cannot judge."""
    began = time.monotonic()
    check_patterns(patterns)
    repository = project.repository
    base_commit = repository.resolve(base) if base else repository.merge_base(project.main_branch)
    head_commit = repository.resolve(head) if head else None
    identity = identify()
    if threshold is None:
        threshold = verdict.GPU_THRESHOLD if identity.kind == "gpu" else verdict.CPU_THRESHOLD

    def outcome(comparisons: list[Comparison], pairs: int = 0) -> Outcome:
        head_name, seconds = head_commit or "working tree", time.monotonic() - began
        return Outcome(base_commit, head_name, identity, threshold, comparisons, pairs, seconds)

    with tempfile.TemporaryDirectory(prefix="perftrack-gate-") as folder:
        try:
            base_env = project.environment(Path(folder, "base"), base_commit)
            base_series = project.select(_discover(project, base_env, import_project=True), patterns)
        except PerftrackError as error:
            raise PerftrackError(f"The base, {base_commit[:8]}, does not import: {error}") from error
        try:
            head_env = project.environment(Path(folder, "head"), head_commit)
            head_series = project.select(_discover(project, head_env, import_project=False), patterns)
        except PerftrackError as error:
            return outcome(
                [Comparison("the build and the suite", "other", "", threshold, head_absent=str(error))]
            )
        if not base_series and not head_series:
            raise nothing_selected(patterns)
        acceptances = _new_acceptances(project, base_env, head_env)

        # Both sides run head's benchmarks, so that only the code under test differs.
        items = [(series, _comparison(series, threshold)) for series in head_series]
        benchmark_dir = str(project.in_checkout(project.benchmark_dir, head_env))
        runner = PairRunner((base_env, head_env), benchmark_dir, project.conf.default_benchmark_timeout)
        for series, comparison in items:
            if identity.kind == "gpu" and series.on_device and comparison.kind == "time":
                comparison.resolution = verdict.GPU_RESOLUTION_SECONDS
        if items:
            _measure(runner, items, on_gpu=identity.kind == "gpu")

    comparisons = [comparison for _, comparison in items]
    kept = {series.name for series in head_series}
    for series in base_series:
        if series.name not in kept:
            comparisons.append(_comparison(series, threshold))
            comparisons[-1].head_absent = "skipped"
    accepted.apply(acceptances, comparisons)
    if not any(c.comparable or c.verdict in verdict.FAILING for c in comparisons):
        failure = next((c.base_absent for c in comparisons if c.base_absent != "skipped"), None)
        cause = f"the base fails with {failure}" if failure else "each is new, or skipped on this device"
        raise PerftrackError(
            f"Nothing was compared: none of {len(comparisons)} series ran on both sides; {cause}."
        )
    return outcome(comparisons, runner.pairs_used)


def _measure(runner: PairRunner, items: list[Item], on_gpu: bool) -> None:
    pending = items
    for look in range(LOOKS + 1):
        if look:
            runner.measure(pending, PAIRS_PER_LOOK, True, f"Confirming {len(pending)} suspects")
        else:
            runner.measure(pending, SCREENING_PAIRS, False, "Screening")
            if on_gpu:
                _check_noise(items)
        count = sum(comparison.comparable for _, comparison in items)
        for _, comparison in pending:
            comparison.review(count)
        pending = [item for item in pending if item[1].finding == "undecided"]
        if not pending:
            break
    changed = [(series, c) for series, c in items if series.on_device and c.finding in ("worse", "better")]
    if traceable := [item for item in changed if item[1].kind in ("time", "memory")]:
        runner.explain(traceable)


def _check_noise(items: list[Item]) -> None:
    """Catches other work on the card where NVML cannot see it. A quiet card stays far below this."""
    steady = [
        comparison
        for series, comparison in items
        if series.on_device and not series.benchmark["wall"] and comparison.kind == "time"
        if comparison.comparable and min(comparison.screening[0]) > 20e-6
    ]
    if len(steady) >= 3:
        spread = statistics.median(statistics.stdev(comparison.log_ratios) for comparison in steady)
        if spread > max(steady[0].threshold, verdict.GPU_THRESHOLD):
            raise PerftrackError(
                f"The card is too busy to judge: times vary by {spread:.1%} between processes."
            )


def _discover(project: Project, env: PerftrackEnvironment, import_project: bool) -> list[dict[str, Any]]:
    folder = project.in_checkout(project.benchmark_dir, env)
    with env.worker() as worker:
        if import_project:
            worker.call(f"{_SERIES}:import_packages", _IMPORT_TIMEOUT, packages=env.checkout.packages)
        if not folder.is_dir():
            return []
        return list(worker.call(f"{_SERIES}:discover", _IMPORT_TIMEOUT, benchmark_dir=str(folder)))


def _new_acceptances(
    project: Project, base: PerftrackEnvironment, head: PerftrackEnvironment
) -> list[accepted.Acceptance]:
    """An entry that the base has too was meant for an earlier change, and must not hide a later one."""
    path = project.folder / accepted.FILE_NAME
    spent = []
    with contextlib.suppress(PerftrackError):
        spent = (
            accepted.read(project.in_checkout(path, base)) if project.in_checkout(path, base) != path else []
        )
    return [entry for entry in accepted.read(project.in_checkout(path, head)) if entry not in spent]


def _comparison(series: SeriesId, threshold: float) -> Comparison:
    benchmark = series.benchmark
    kind: verdict.Kind = "other"
    if benchmark["type"] == "time":
        kind = "time"
    elif benchmark["unit"] == "bytes":
        kind, threshold = "memory", MEMORY_THRESHOLD if series.on_device else threshold
    elif "error" in benchmark["unit"]:
        kind, threshold = "error", ERROR_THRESHOLD
    return Comparison(series.name, kind, benchmark["unit"], threshold)
