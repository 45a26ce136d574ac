"""One run of the gate: check out both sides, screen every series, and confirm the suspects."""

import contextlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perftrack.asv_plugin.checkouts import build_environment
from perftrack.asv_plugin.environment import WORKER_CALLS, PerftrackEnvironment
from perftrack.commands.gate.pairs import Item, PairRunner
from perftrack.errors import PerftrackError
from perftrack.judge import accepted
from perftrack.judge.kinds import timing_threshold
from perftrack.judge.statistics import LOOKS, PAIRS_PER_LOOK, SCREENING_PAIRS
from perftrack.judge.verdict import FAILING, Comparison, Outcome, refuse_noisy_card
from perftrack.project.project import Project
from perftrack.store.benchmarks import check_patterns, nothing_selected, select
from perftrack.worker.client import identify_device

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
    identity = identify_device()
    on_gpu = identity.kind == "gpu"
    if threshold is None:
        threshold = timing_threshold(on_gpu)

    def outcome(comparisons: list[Comparison], pairs: int = 0) -> Outcome:
        head_name, seconds = head_commit or "working tree", time.monotonic() - began
        return Outcome(base_commit, head_name, identity, threshold, comparisons, pairs, seconds)

    with tempfile.TemporaryDirectory(prefix="perftrack-gate-") as folder:
        try:
            base_env = build_environment(project, Path(folder, "base"), base_commit)
            base_series = select(_discover(project, base_env, import_project=True), patterns)
        except PerftrackError as error:
            raise PerftrackError(f"The base, {base_commit[:8]}, does not import: {error}") from error
        try:
            head_env = build_environment(project, Path(folder, "head"), head_commit)
            head_series = select(_discover(project, head_env, import_project=False), patterns)
        except PerftrackError as error:
            return outcome(
                [Comparison("the build and the suite", "other", "", threshold, head_absent=str(error))]
            )
        if not base_series and not head_series:
            raise nothing_selected(patterns)
        acceptances = _new_acceptances(project, base_env.tree, head_env.tree)

        # Both sides run head's benchmarks, so that only the code under test differs.
        items = [(series, Comparison.of(series, threshold, on_gpu)) for series in head_series]
        benchmark_dir = str(project.in_checkout(project.benchmark_dir, head_env.tree))
        runner = PairRunner((base_env, head_env), benchmark_dir, project.conf.default_benchmark_timeout)
        if items:
            _measure(runner, items, on_gpu)

    comparisons = [comparison for _, comparison in items]
    kept = {series.name for series in head_series}
    for series in base_series:
        if series.name not in kept:
            comparisons.append(Comparison.of(series, threshold, on_gpu))
            comparisons[-1].head_absent = "skipped"
    accepted.apply(acceptances, comparisons)
    if not any(c.comparable or c.verdict in FAILING for c in comparisons):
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
                refuse_noisy_card(items)
        count = sum(comparison.comparable for _, comparison in items)
        for _, comparison in pending:
            comparison.review(count)
        pending = [item for item in pending if item[1].finding == "undecided"]
        if not pending:
            break
    changed = [
        (series, c) for series, c in items if series.benchmark.on_device and c.finding in ("worse", "better")
    ]
    if traceable := [item for item in changed if item[1].kind in ("time", "memory")]:
        runner.explain(traceable)


def _discover(project: Project, env: PerftrackEnvironment, import_project: bool) -> list[dict[str, Any]]:
    folder = project.in_checkout(project.benchmark_dir, env.tree)
    with env.worker() as worker:
        if import_project:
            worker.call(f"{WORKER_CALLS}:import_packages", _IMPORT_TIMEOUT, packages=env.checkout.packages)
        if not folder.is_dir():
            return []
        return list(worker.call(f"{WORKER_CALLS}:discover", _IMPORT_TIMEOUT, benchmark_dir=str(folder)))


def _new_acceptances(project: Project, base: Path, head: Path) -> list[accepted.Acceptance]:
    """An entry that the base has too was meant for an earlier change, and must not hide a later one."""
    path = project.folder / accepted.FILE_NAME
    in_base, merged = project.in_checkout(path, base), []
    with contextlib.suppress(PerftrackError):
        merged = accepted.read(in_base) if in_base != path else []
    return [entry for entry in accepted.read(project.in_checkout(path, head)) if entry not in merged]
