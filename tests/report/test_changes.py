"""Which steps are found, and who is blamed for them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from perftrack.asv_plugin.publish import partition
from perftrack.judge.pairs import pairs_to_judge
from perftrack.judge.steps import fit_series
from tests.report.made_up import MadeUp, Measured, csv_rows, kernel
from tests.report.planted import plant_history, score

pytestmark = pytest.mark.xdist_group("report")


@pytest.mark.parametrize("side_files", [True, False])
def test_planted_steps_are_all_found_and_a_slower_machine_raises_none(tmp_path, side_files):
    project, plants = plant_history(tmp_path, commits=200, series=40, side_files=side_files)
    project.publish()
    assert len(plants) == 20 and score(project, plants) == ([], [])
    assert (project.html / "changes.csv").read_text().count(",machine,") >= 20


@pytest.mark.parametrize(
    ("values", "timed", "ranges"),
    [
        ([], True, []),
        ([1, 8], True, [(0, 1)]),
        ([1, 1.04], True, []),
        ([1, 1.04], False, [(0, 1)]),
        ([1, 1, np.nan, np.nan, 2, 2], True, [(1, 4)]),
        ([1] * 9 + [1.05], True, [(8, 9)]),
        ([1] * 5 + [1.1] + [1] * 5, True, []),
        ([1] * 5 + [2] + [1] * 5, True, [(4, 5), (5, 6)]),
        ([1] * 5 + [1.02] * 5, True, []),
        ([0, 0, 0, 1e-9, 1e-9], False, [(2, 3)]),
        ([0, 0, 0], False, []),
        ([-2, -2, -1, -1], False, [(1, 2)]),
    ],
)
def test_steps_in_short_series(values, timed, ranges):
    values = np.array(values, float)
    fit = fit_series(values, values * np.nan, np.zeros(len(values), int), timed, 0.03, partition)
    assert [(step.before, step.after) for step in fit.steps] == ranges


@pytest.mark.parametrize(("kernels", "steps"), [([1, 2, 2], 0), ([1, 1, 2], 0), ([1, 2, 3], 2)])
def test_one_slow_commit_counts_only_with_kernels_of_its_own(kernels, steps):
    values, launches = np.repeat([1, 1.17, 1], [5, 1, 5]), np.repeat(kernels, [5, 1, 5])
    assert len(fit_series(values, values * np.nan, launches, True, 0.03, partition).steps) == steps


def test_an_entry_accepts_the_regression_it_was_added_for_and_no_other(tmp_path):
    def entry(series, reason, limit=1000):
        return f'[[accept]]\nseries = "{series}"\nreason = "{reason}"\nup_to_percent = {limit}\n'

    rises = {"with": [4], "twice": [4, 12], "afterwards": [2, 6], "over": [4], "earlier": [2], "edited": [14]}
    first = entry("a.*with", "A") + entry("a.*twice", "B") + entry("a.*over", "C", 10) + entry("*edited", "D")
    versions = {4: first, 8: "not TOML", 9: first + entry("a.*afterwards", "E")}
    versions[14] = versions[9].replace('"D"', '"D."')
    # One entry for everything, which a commit with a regression of its own adds.
    versions[16], rises["any"] = versions[14] + entry("*", "F"), [16]
    files = {n: ("perftrack-accepted.toml", text) for n, text in versions.items()}
    project = MadeUp(tmp_path, ["Commit"] * 18, {f"a.peakmem_{name}": [] for name in rises}, files)
    for n in range(18):
        values = {name: 2 ** sum(n >= at for at in found) for name, found in rises.items()}
        project.record(n, {(f"a.peakmem_{name}", ""): Measured(v) for name, v in values.items()})
    project.publish()
    found = {name: [] for name in rises}
    for row in csv_rows(project.html / "changes.csv"):
        assert (row["open"] == "True") == (not row["accepted"])
        found[row["benchmark"].removeprefix("a.peakmem_")].append(row["accepted"])
    expected = {"with": ["A"], "twice": ["B", ""], "afterwards": ["", "E"], "any": ["F"]}
    assert found == expected | {"over": [""], "earlier": [""], "edited": [""]}


@pytest.mark.parametrize(("count", "pairs"), [(1, 0), (40, 780), (100, 320), (2000, 60)])
def test_a_short_history_has_every_pair_judged_and_a_long_one_the_likeliest(count, pairs):
    step = SimpleNamespace(open=True, step=SimpleNamespace(before=3, after=7))
    found = pairs_to_judge(SimpleNamespace(commits=range(count), branch="main"), [step] * (count > 7))
    assert len(set(found)) == pairs and all(0 <= base < head < count for base, head in found)
    assert not pairs or {(3, 7), (count - 20, count - 19), (count - 20, count - 1)} < set(found)


def test_a_slow_card_is_no_longer_listed_once_the_time_is_back(tmp_path):
    name = "suite.Add.time_step"
    project = MadeUp(tmp_path, ["Commit"] * 12, {name: []})
    for n in range(12):
        value, peer = [(1.0, 1.0), (3.0, 2.0), (1.0, 0.8)][n // 4]
        series = {(name, ""): Measured(value, {"peers": {"eager": peer}})}
        project.record(n, series, run=f"run{n // 4}", card=f"card{n // 4}")
    project.publish()
    rows = csv_rows(project.html / "changes.csv")
    assert [(row["kind"], row["open"]) for row in rows] == [("platform", "False")] * 2


def test_the_card_with_the_newest_commit_comes_first(tmp_path):
    name = "suite.Add.time_step"
    project = MadeUp(tmp_path, ["Commit"] * 2, {name: []})
    for n, machine in ((0, "A"), (1, "C"), (1, "B")):
        project.record(n, {(name, ""): Measured(1.0)}, machine)
    project.publish()
    assert re.findall(r"^## (.*)", (project.html / "summary.md").read_text(), re.MULTILINE) == ["B", "C", "A"]


@pytest.mark.parametrize("runs_of_another_series", [0, 35])
def test_three_commits_on_a_noisy_machine_show_only_the_real_step(tmp_path, runs_of_another_series):
    shapes, generator = [f"size={size}" for size in range(30)], np.random.default_rng(0)
    commits = ["Commit"] * (3 + runs_of_another_series)
    project = MadeUp(tmp_path, commits, {"suite.Add.time_step": shapes, "suite.Other.time_step": []})
    for n in range(3, len(commits)):
        project.record(n, {("suite.Other.time_step", ""): Measured(1.0)})
    for n in range(3):
        values = np.exp(generator.normal(0, 0.12, len(shapes)))
        values[7] *= 5 if n == 2 else 1
        found = {
            ("suite.Add.time_step", s): Measured(v) for s, v in zip(shapes, values.tolist(), strict=True)
        }
        project.record(n, found)
    project.publish()
    rows = csv_rows(project.html / "changes.csv")
    assert [(row["shape"], row["kind"]) for row in rows] == [("size=7", "regression")]


def test_steps_follow_a_series_direction_and_odd_values_or_wall_drift_make_none(tmp_path):
    series = {
        "track_rate": [900] * 6 + [300] * 6,
        "track_score": [1] * 6 + [2] * 6,
        "track_negative": [-100] * 6 + [-100.1] * 6,
        "track_odd": [1] * 10 + [float("inf"), [1, 2]],
        "time_wall_step": [1.0] * 6 + [1.06] * 6,
    }
    project = MadeUp(tmp_path, ["Commit"] * 12, {f"a.{name}": [] for name in series})
    project.declare("a.track_rate", unit="GB/s")
    project.declare("a.track_score", higher_is_better=True)
    for n in range(12):
        project.record(n, {(f"a.{name}", ""): Measured(v[n]) for name, v in series.items()}, run=None)
    assert "commits 12, open regressions 1, failing series 1" in project.publish()
    found = {row["benchmark"]: row["kind"] for row in csv_rows(project.html / "changes.csv")}
    assert found == {"a.track_rate": "regression", "a.track_score": "improvement"}


@pytest.mark.parametrize(("host", "kind"), [(1.5, "machine"), (1.0, "regression")])
def test_a_first_call_drifts_with_the_host_and_not_with_the_card(tmp_path, host, kind):
    rises = {"a.track_first_call": 1.5, "a.time_wall_step": host, "a.time_step": 1.0}
    project = MadeUp(tmp_path, ["Commit"] * 12, {name: [] for name in rises})
    project.declare("a.track_first_call", unit="seconds", subject="first call")
    for n in range(12):
        values = {name: rise ** (n // 6) for name, rise in rises.items()}
        series = {
            (name, ""): Measured(value, {"peers": {"eager": value}} if ".time_" in name else {})
            for name, value in values.items()
        }
        project.record(n, series, run=f"run{n // 6}")
    project.publish()
    found = {row["benchmark"]: row["kind"] for row in csv_rows(project.html / "changes.csv")}
    assert found["a.track_first_call"] == kind


FLAT, STEP, BUMP = [1.0] * 12, [1.0] * 6 + [1.1] * 6, [1.0] * 4 + [1.1] * 4 + [1.0] * 4
JOINED = [{"eager": 1.1}] * 6 + [{"eager": 1.1, "cudnn": 1.0}] * 6
# By machine: the values, the peer's, whether the kernel changes with the value, and what the second run has.
SCENARIOS = {
    "commit": (STEP, FLAT, False, {}, [("regression", True)]),
    "fixed": (BUMP, FLAT, True, {}, [("regression", False), ("improvement", False)]),
    "peers too": (STEP, STEP, False, {}, [("machine", False)]),
    "peers alone": (FLAT, STEP, False, {}, []),
    "more than peers": ([v * v for v in STEP], STEP, False, {}, [("regression", True)]),
    "a peer joins": (STEP[::-1], JOINED, True, {}, [("improvement", False)]),
    "a peer leaves": (STEP, JOINED[::-1], True, {}, [("regression", True)]),
    "card": (STEP, STEP, False, {"card": "bb"}, [("platform", False)]),
    "card, same peers": (STEP, FLAT, False, {"card": "bb"}, [("platform", True)]),
    "card and kernel": (STEP, FLAT, True, {"card": "bb"}, [("regression", True)]),
    "driver": (STEP, FLAT, False, {"driver": "590"}, [("platform", True)]),
    "torch": (STEP, FLAT, False, {"torch": "2.13"}, [("platform", True)]),
    "triton": (STEP, FLAT, True, {"triton": "3.7"}, [("platform", True)]),
}


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    names = "suite.Add.time_step", "suite.Add.peakmem_step"
    project = MadeUp(tmp_path_factory.mktemp("blame"), ["Commit"] * 12, {name: [] for name in names})
    for machine, (values, peers, relaunched, identity, _) in SCENARIOS.items():
        for n, (value, peer) in enumerate(zip(values, peers, strict=True)):
            launch = kernel(64 if relaunched and value > 1 else 32)
            named = peer if isinstance(peer, dict) else {"eager": peer}
            timing = Measured(value, {"peers": named, "kernels": [launch]})
            series = {(names[0], ""): timing, (names[1], ""): Measured(launch["registers"])}
            project.record(n, series, machine, run=f"run{n // 6}", **(identity if n >= 6 else {}))
    project.publish()
    return csv_rows(project.html / "changes.csv")


@pytest.mark.parametrize("machine", SCENARIOS)
def test_blame(changes, machine):
    found = [row for row in changes if (row["card"], row["unit"]) == (machine, "seconds")]
    assert [(row["kind"], row["open"] == "True") for row in found] == SCENARIOS[machine][-1]


def test_a_change_in_memory_is_explained_by_the_kernels_of_the_same_call(changes):
    (row,) = (row for row in changes if (row["card"], row["unit"]) == ("card and kernel", "bytes"))
    assert row["kind"] == "regression" and "registers 32 → 64" in row["explanation"]
