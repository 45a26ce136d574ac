"""`asv compare` and `perftrack compare`, on made-up results and on the recorded ones."""

import functools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from perftrack.commands.cli import app
from perftrack.judge.commits import StoredResults, compare_commits
from perftrack.judge.stored import Rules
from perftrack.project.git import Repository
from perftrack.report.verdicts import as_text
from scripts import compare_alarms
from tests.report.made_up import MadeUp, Measured, kernel

ROOT = Path(__file__).parents[2]
TIME, WALL, TRACK = "suite.Add.time_step", "suite.Add.time_wall_step", "suite.Add.track_value"
SHAPES = [f"n={n}" for n in range(6)]


def made_up(folder, commits, suite, **entry):
    project = MadeUp(folder, ["Commit"] * commits, suite)
    path = project.results / "benchmarks.json"
    described = json.loads(path.read_text())
    for name in suite:
        described[name] |= {"perftrack": True, **entry}
    path.write_text(json.dumps(described))
    return project


def timing(microseconds, registers=32, peer=200):
    return Measured(microseconds * 1e-6, {"kernels": [kernel(registers)], "peers": {"eager": peer * 1e-6}})


def record(project, index, measured, **options):
    return project.record(index, {(TIME, s): m for s, m in zip(SHAPES, measured, strict=False)}, **options)


def judge(project, base=-2, head=-1):
    results = StoredResults(Repository(project.path), project.results)
    return compare_commits(results, project.path, project.commits[base], project.commits[head], [], Rules())


def verdicts(outcome):
    return [row.verdict for row in outcome.comparisons]


def perftrack(project, *arguments, status):
    done = CliRunner().invoke(app, ["compare", *arguments, "--config", str(project.path / "asv.conf.json")])
    assert done.exit_code == status, done.output
    return done.output


@pytest.fixture(scope="module")
def merge(tmp_path_factory):
    project = made_up(tmp_path_factory.mktemp("merge"), 3, {TIME: SHAPES})
    record(project, 1, [timing(100)] * 6)
    changed = [timing(50, 16), timing(108, 40), timing(490, 168)]
    record(project, 2, [*changed, timing(100), timing(100.5), Measured(math.nan)])
    return project


def test_the_worst_comes_first_with_its_cause_and_one_line_sums_up(merge, tmp_path):
    files = "--json", str(tmp_path / "out.json"), "--markdown", str(tmp_path / "out.md")
    lines = perftrack(merge, "main~1", "main", "--only-changed", *files, status=1).splitlines()
    rows = [line.split()[:2] for line in lines if TIME in line]
    order = [("vanished", 5), ("slower", 2), ("slower", 1), ("faster", 0)]
    assert rows == [[verdict, f"{TIME}(n={n})"] for verdict, n in order]
    assert "4.900" in lines[2] and " to " in lines[2] and "registers 32 → 168" in lines[3]
    assert lines[-1] == "Failed: 2 slower, 1 vanished, 1 faster, 2 same"
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["format"], document["result"], document["stored"]) == (1, "failed", True)
    assert (tmp_path / "out.md").read_text().startswith(f"## {lines[-1]}")
    assert "Passed: 1 faster" in perftrack(merge, "main~1", "main", "-b", "n=0", status=0)


def test_asv_prints_the_same_exits_with_0_and_keeps_its_flags(merge):
    def asv(*flags):
        command = [sys.executable, "-m", "asv", "compare", "main~1", "main", *flags]
        return subprocess.run(command, cwd=merge.path, text=True, capture_output=True, check=True).stdout

    assert asv() == perftrack(merge, "main~1", "main", status=1)
    text = asv("--factor", "1.1", "--split", "--sort", "name")
    assert text.splitlines()[-1] == "Failed: 1 slower, 1 vanished, 1 faster, 3 same"
    places = [text.index(part) for part in ("Worse:", "(n=2)", "(n=5)", "Better:", "(n=0)", "Unchanged:")]
    assert places == sorted(places)


def test_a_commit_without_results_gets_the_command_that_measures_it(merge):
    assert "asv run 'main~2^!'" in perftrack(merge, "main~2", "main", status=2)
    assert "'nope' is not a commit" in perftrack(merge, "nope", "main", status=2)
    assert "Those that do: G" in perftrack(merge, "main~1", "main", "-m", "H", status=2)


@pytest.mark.parametrize(("noise", "verdict"), [(0.002, "slower"), (0.025, "unconfirmed")])
def test_the_machines_history_says_what_is_noise(tmp_path, noise, verdict):
    project, generator = made_up(tmp_path, 12, {TIME: SHAPES}), np.random.default_rng(0)
    for index in range(10):
        record(project, index, map(timing, generator.normal(100, 100 * noise, 6).tolist()))
    record(project, 10, [timing(100)] * 6)
    record(project, 11, [timing(104, 40), *[timing(100)] * 5])
    outcome = judge(project)
    assert verdicts(outcome) == [verdict, *["same"] * 5]
    command = f"perftrack gate {project.commits[10][:8]} {project.commits[11][:8]} -b {TIME}"
    assert (command in as_text(outcome)) == (verdict == "unconfirmed")


@pytest.mark.parametrize(
    ("history", "verdict"), [([100, 170, 100, 100] * 2, "unconfirmed"), ([170] * 4 + [100] * 4, "slower")]
)
def test_a_host_that_often_halves_its_speed_is_noisy_and_one_real_step_is_no_noise(
    tmp_path, history, verdict
):
    project = made_up(tmp_path, 9, {TIME: SHAPES[:1]})
    for index, microseconds in enumerate([*history, 170]):
        record(project, index, [timing(microseconds)], kind="cpu")
    assert verdicts(judge(project)) == [verdict]


@pytest.mark.parametrize(
    ("first", "traced", "head", "verdict"),
    [
        (180, True, 190, "unconfirmed"),
        (180, True, 490, "slower"),
        (101, True, 190, "slower"),
        (180, False, 190, "slower"),
    ],
)
def test_three_commits_show_a_noisy_host_if_traces_show_the_same_work(tmp_path, first, traced, head, verdict):
    shapes = [f"n={n}" for n in range(24)]
    project = made_up(tmp_path, 3, {TIME: shapes})
    for index, times in enumerate([[first, 100] * 12, [100] * 24, [100] * 23 + [head]]):
        measured = [timing(time) if traced else Measured(time * 1e-6) for time in times]
        project.record(index, {(TIME, s): m for s, m in zip(shapes, measured, strict=True)}, kind="cpu")
    assert verdicts(judge(project)) == [*["same"] * 23, verdict]


@pytest.mark.parametrize(
    ("head", "platform", "verdict"),
    [
        (timing(120, peer=240), {"card": "bb"}, "same"),
        (timing(120, 40, peer=240), {"triton": "3.7"}, "same"),
        (timing(120, peer=240), {}, "same"),
        (timing(150, 40, peer=240), {"card": "bb"}, "slower"),
        (timing(100, peer=150), {"torch": "2.13"}, "same"),
        (timing(100, 40, peer=150), {"card": "bb"}, "unconfirmed"),
        (timing(120), {"driver": "590"}, "unconfirmed"),
        (timing(120), {}, "slower"),
    ],
)
def test_the_peers_show_what_another_platform_did(tmp_path, head, platform, verdict):
    project = made_up(tmp_path, 2, {TIME: SHAPES})
    record(project, 0, [timing(100)] * 6)
    record(project, 1, [head] * 6, run="later", **platform)
    outcome = judge(project)
    assert set(verdicts(outcome)) == {verdict}
    assert ("The platform changed too" in as_text(outcome)) == bool(platform)
    notes = " ".join(outcome.comparisons[0].notes)
    assert ("the peers of all device timings moved by a median of" in notes) == (head != timing(120))


def test_a_new_shape_leaves_the_evidence_of_the_others_as_it_was(tmp_path):
    other, intervals = "suite.Other.time_step", []
    for added in (0, 1):
        project = made_up(tmp_path / str(added), 3, {TIME: SHAPES, other: SHAPES[:3]})
        for index, (count, card) in enumerate(((4, "a"), (4, "a"), (4 + added, "b"))):
            moving = {
                (TIME, SHAPES[n]): timing(100 + index * n, peer=200 + 4 * index * n) for n in range(count)
            }
            steady = {(other, shape): timing(100) for shape in SHAPES[:3]}
            project.record(index, moving | steady, card=card)
        intervals.append([row.ratio for row in judge(project).comparisons if row.comparable])
    assert len(intervals[0]) == 7 and sorted(map(repr, intervals[0])) == sorted(map(repr, intervals[1]))


def test_a_wall_time_fails_for_a_cost_that_is_felt_and_not_for_drift(tmp_path):
    project = made_up(tmp_path, 2, {WALL: SHAPES[:3]})
    for index, values in enumerate([(210, 210, 210), (223, 280, 2210)]):
        project.record(index, {(WALL, s): Measured(v * 1e-6) for s, v in zip(SHAPES, values, strict=False)})
    assert verdicts(judge(project)) == ["same", "unconfirmed", "slower"]


def test_peers_that_moved_do_not_clear_a_wall_time(tmp_path):
    project = made_up(tmp_path, 2, {WALL: SHAPES})
    for index, factor in enumerate((1, 10)):
        series = {(WALL, shape): timing(100 * factor, peer=200 * factor) for shape in SHAPES}
        project.record(index, series, run=f"run{index}")
    assert set(verdicts(judge(project))) == {"unconfirmed"}


@pytest.mark.parametrize(
    ("entry", "old", "new", "verdict"),
    [
        ({"unit": "GB/s"}, 900, 300, "worse"),
        ({"unit": "TFLOPS"}, 300, 900, "better"),
        ({"unit": "GB/s", "higher_is_better": False}, 900, 300, "lower"),
        ({"higher_is_better": True}, 0.9, 0.6, "worse"),
        ({}, -100, -100.1, "same"),
        ({}, -100, -50, "higher"),
        ({}, 0, 1, "higher"),
        ({}, 1, math.inf, "newly failing"),
        ({}, 1, [1, 2], "newly failing"),
    ],
)
def test_a_tracked_value_is_judged_alone_and_in_its_direction(tmp_path, entry, old, new, verdict):
    project = made_up(tmp_path, 2, {TRACK: SHAPES[:2]}, **entry)
    for index, value in enumerate((old, new)):
        project.record(index, {(TRACK, "n=0"): Measured(value), (TRACK, "n=1"): Measured(1)}, run=None)
    outcome = judge(project)
    assert verdicts(outcome) == [verdict, "same"]
    assert ("not one finite number" in as_text(outcome)) == (verdict == "newly failing")


def test_what_was_not_compared_is_counted_and_does_not_pass_if_the_base_had_it(tmp_path):
    project = made_up(tmp_path, 4, {TIME: SHAPES[:3], WALL: []})
    record(project, 0, [timing(100), Measured(None, {"message": "TypeError: takes 1 argument"})])
    record(project, 1, [timing(100), timing(500), timing(100)])
    record(project, 2, [timing(100)])
    path = record(project, 3, [timing(100)])
    path.write_text(path.read_text().replace('"1"', '"2"'))
    run = functools.partial(perftrack, project, status=2)
    assert "TypeError" in run("main~3", "main~2") and "perftrack gate" in run("main~3", "main~2")
    text = run("main~2", "main~1")
    assert text.endswith("1 same; 3 not compared (2 incomparable, 1 unmeasured)\n")
    assert f"asv run '{project.commits[2][:8]}^!' -b {TIME}" in text
    assert "another version of the benchmark" in run("main~1", "main")
    assert "Passed: 1 same; 3 not compared" in run("main~1", "main~2", status=0)


def test_a_committed_acceptance_counts(tmp_path):
    project = made_up(tmp_path, 1, {TIME: SHAPES[:1]})
    (tmp_path / "perftrack-accepted.toml").write_text('[[accept]]\nseries = "*.time_step"\nreason = "Why"')
    project.git("add", "perftrack-accepted.toml")
    project.git("commit", "--message=Accept")
    project.commits.append(project.git("rev-parse", "HEAD"))
    record(project, 0, [timing(100)])
    record(project, 1, [timing(200, 64)])
    assert "accepted: Why" in perftrack(project, "main~1", "main", status=0)


def test_the_recorded_history_has_few_false_alarms_and_its_real_changes_are_called(monkeypatch):
    monkeypatch.chdir(ROOT)
    project = compare_alarms.Project()
    if not project.repository.has("518a38f3"):
        pytest.skip("this clone lacks the measured commits")
    rows = compare_alarms.timings(project, "NVIDIA-H200", "518a38f3", "8b1761c5")
    steps = [row.verdict for group, row in rows if group == compare_alarms.OTHER and "time_step" in row.name]
    assert steps and set(steps) == {"faster"}
    assert compare_alarms.main() == 0


@pytest.mark.parametrize(
    ("declared", "configured", "flags", "expected"),
    [
        (None, {}, [], ["slower", "slower"]),
        (0.5, {}, ["--threshold", "5"], ["same", "same"]),
        (None, {r"suite\.Add\..*n=1.*@main": 0.5, "Add": 9}, [], ["slower", "same"]),
        (0.5, {".*n=0": 0.1}, [], ["slower", "same"]),
    ],
)
def test_a_series_own_threshold_counts(tmp_path, declared, configured, flags, expected):
    project = made_up(tmp_path, 2, {TIME: SHAPES[:2]}, regression_threshold=declared)
    project.configure(regressions_thresholds=configured)
    record(project, 0, [timing(100)] * 2)
    record(project, 1, [timing(130, 40)] * 2)
    out = tmp_path / "out.json"
    perftrack(project, "main~1", "main", "--json", str(out), *flags, status=int("slower" in expected))
    rows = json.loads(out.read_text())["series"]
    assert [row["verdict"] for row in rows] == expected
    assert ("its own threshold is 50%" in rows[1]["notes"]) == (expected[1] == "same")
    project.configure(regressions_thresholds={"suite": "5%"})
    assert "needs a number above 0" in perftrack(project, "main~1", "main", status=2)
