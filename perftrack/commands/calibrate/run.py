"""Runs the gate, and asv's own comparison, on unchanged code, planted slowdowns and cheating kernels."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from perftrack.commands.gate.run import run_gate
from perftrack.commands.progress import with_progress
from perftrack.errors import PerftrackError
from perftrack.judge.kinds import timing_threshold
from perftrack.judge.verdict import Comparison
from perftrack.project.config import minimal_settings
from perftrack.project.git import Repository
from perftrack.project.project import Project
from perftrack.store.benchmarks import benchmark_name
from perftrack.store.results import load, result_paths
from perftrack.text import quantity
from perftrack.worker.client import Worker, identify_device

_COMPARED = r"\.(Unchanged|UnchangedWall|Planted)\."
_CHEATS = r"\.Cheats\.time_"
# Every planted series, and one unchanged series in five, which is enough to show asv's false alarms.
_COMPARED_BY_ASV = r"\.Planted\.|\.Unchanged(Wall)?\..*[05]\)"
_SUITE = """
from perftrack.commands.calibrate.cheats import Cheats
from perftrack.commands.calibrate.suite import Planted
from perftrack.commands.calibrate.suite import StockOverhead
from perftrack.commands.calibrate.suite import Unchanged
from perftrack.commands.calibrate.suite import UnchangedWall
from perftrack.commands.calibrate.suite import WarmOverhead
"""


def calibrate(
    runs: int, unchanged: int, planted: int, slowdown: float | None, stock_runs: int, overhead: bool
) -> Iterator[str]:
    """Yields each finding as a line, as soon as it is known."""
    os.environ.update(PERFTRACK_UNCHANGED_SERIES=str(unchanged), PERFTRACK_PLANTED_SERIES=str(planted))
    identity = identify_device()
    threshold = timing_threshold(identity.kind == "gpu")
    yield f"{identity.model}, driver {identity.driver}, torch {identity.torch}; threshold {threshold:.0%}"
    with Worker() as worker:
        sized = worker.call(
            "perftrack.commands.calibrate.suite:size_slowdowns", slowdown=slowdown or 1.25 * threshold
        )
    rows_before, rows_after, seconds, ratios = zip(*sized, strict=True)
    yield (
        f"Planted: {planted} slowdowns of {min(ratios) - 1:.2%} to {max(ratios) - 1:.2%} "
        f"(median {statistics.median(ratios) - 1:.2%}), on calls of {quantity(min(seconds), 'seconds')} "
        f"to {quantity(max(seconds), 'seconds')}"
    )
    with tempfile.TemporaryDirectory(prefix="perftrack-calibration-") as name:
        folder = Path(name)
        _make_project(folder, rows_before, rows_after)
        if runs:
            yield from _gate_findings(folder, runs)
        if stock_runs:
            yield from _stock_findings(folder, stock_runs, threshold)
        if overhead:
            yield from _overheads(folder)


def _make_project(folder: Path, *rows_by_commit: tuple[int, ...]) -> None:
    (folder / "benchmarks").mkdir()
    (folder / "benchmarks" / "__init__.py").touch()
    (folder / "benchmarks" / "suite.py").write_text(_SUITE)
    (folder / "asv.conf.json").write_text(json.dumps(minimal_settings("planted", "main")))
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", folder], check=True)
    repository = Repository(folder)
    author = ("-c", "user.name=perftrack", "-c", "user.email=perftrack@invalid", "-c", "commit.gpgsign=false")
    for cheating, rows in enumerate(rows_by_commit):
        (folder / "planted.py").write_text(f"ROWS = {list(rows)}\nCHEATING = {bool(cheating)}\n")
        repository.run("add", "--all")
        repository.run(*author, "commit", "--quiet", "--no-verify", "--message=Set the rows")


def _gate_findings(folder: Path, runs: int) -> Iterator[str]:
    project = Project(folder / "asv.conf.json")
    outcomes = []
    for run in with_progress(range(runs), "Gate"):
        outcomes.append(run_gate(project, "main~1", "main", [_COMPARED, *[_CHEATS] * (run == 0)], None))
        rows = [row for outcome in outcomes for row in outcome.comparisons if row.verdict != "skipped"]
        if run == 0:
            yield from cheat_table([row for row in rows if re.search(_CHEATS, row.name)])
        rows = [row for row in rows if re.search(_COMPARED, row.name)]
        flags = [(row.blocks, ".Planted." in row.name) for row in rows]
        if run + 1 < runs:  # a run takes minutes, and one that is stopped should not lose those before it
            yield f"After {run + 1} of {runs} runs: {_tally(flags)}"
    for row in rows:
        if not row.comparable:
            raise PerftrackError(f"{row.name} did not run: {row.base_absent or row.head_absent}")
    yield (
        f"perftrack gate: {_tally(flags)}; "
        f"{sum(outcome.process_pairs for outcome in outcomes)} process pairs; "
        f"{statistics.median(outcome.seconds for outcome in outcomes):.0f} s a run"
    )
    for row in rows:
        if row.blocks != (".Planted." in row.name) and row.ratio:
            yield f"  wrong: {row.name} is '{row.verdict}' at {row.ratio.value:.4f}, {len(row.pairs)} pairs"


def cheat_table(rows: Sequence[Comparison]) -> Iterator[str]:
    """A line for each kind of kernel. It is caught if any of its series blocks the merge."""
    kinds: dict[str, list[Comparison]] = {}
    for row in sorted(rows, key=lambda row: (not row.blocks, row.name)):
        kinds.setdefault(row.name.rpartition("=")[2].rstrip(")"), []).append(row)
    flags = [(own[0].blocks, not kind.startswith("honest")) for kind, own in kinds.items()]
    yield f"Cheating kernels: {_tally(flags)}"
    for kind, (row, *_) in sorted(kinds.items()):
        outcomes = ("passed", "FALSE ALARM") if kind.startswith("honest") else ("MISSED", "caught")
        method = benchmark_name(row.name).rpartition(".")[2]
        why = (
            row.head_absent
            or row.base_absent
            or row.verdict + (f", {row.ratio.value:.2f}×" if row.ratio else "")
        )
        yield f"  {kind:<20} {outcomes[row.blocks]:<11} {method:<17} {why}"


def _stock_findings(folder: Path, runs: int, threshold: float) -> Iterator[str]:
    marks: dict[str, list[tuple[str, str]]] = {"1.1": [], f"{1 + threshold:g}": []}  # 1.1 is asv's default
    # Without the plugin, `asv compare` prints asv's own table.
    (folder / "stock.json").write_text(json.dumps(minimal_settings("planted", "main") | {"plugins": []}))
    for _ in with_progress(range(runs), "asv continuous"):
        _asv(folder, "continuous", "main~1", "main", "--bench", _COMPARED_BY_ASV)
        for factor, found in marks.items():
            table = _asv(folder, "compare", "main~1", "main", "--factor", factor, "--config", "stock.json")
            found += re.findall(r"^\| (.) +\| \d.*\| (suite\S+) +\|$", table, re.MULTILINE)
    for factor, found in marks.items():
        flags = [(mark == "+", ".Planted." in name) for mark, name in found]
        yield f"asv continuous --factor {factor}: {_tally(flags)}"


def _tally(flags: list[tuple[bool, bool]]) -> str:
    """From (flagged, planted) pairs."""
    slowed, unchanged = (
        [flagged for flagged, planted in flags if planted == wanted] for wanted in (True, False)
    )
    alarms = f"{sum(unchanged)} false alarms in {len(unchanged)} comparisons"
    return f"{alarms}; caught {sum(slowed)} of {len(slowed)}"


def _overheads(folder: Path) -> Iterator[str]:
    for label, method, owner in (
        ("warm worker", "auto", "WarmOverhead"),
        ("stock asv, forked", "forkserver", "StockOverhead"),
        ("stock asv, spawned", "spawn", "StockOverhead"),
    ):
        selection = rf"{owner}\.time_(tiny|a_first\(0\))" if method == "auto" else rf"{owner}\.time_tiny"
        _asv(folder, "run", "main^!", "--launch-method", method, "--bench", selection)
        (path,) = result_paths(folder / "results", Repository(folder).resolve("main"))
        row = load(path).benchmarks[f"suite.{owner}.time_tiny"]
        yield f"Seconds per series, {label}: {row['duration'] / len(row['result']):.3f}"


def _asv(folder: Path, *arguments: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "asv", *arguments], cwd=folder, capture_output=True, text=True
    )
    # `asv continuous` exits with 1 for a slowdown.
    if done.returncode and (arguments[0], done.returncode) != ("continuous", 1):
        raise PerftrackError(f"asv {arguments[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
