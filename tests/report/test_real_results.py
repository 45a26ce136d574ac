"""This repository's own results: each fact is one number on every page, and the judge's."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.switchback import MatmulMixed, MatmulRowwise
from perftrack.judge.commits import StoredResults, compare_commits
from perftrack.judge.errata import FILE_NAME
from perftrack.judge.stored import Rules
from perftrack.project.git import Repository
from perftrack.report.wording import times
from perftrack.store.benchmarks import series_name
from perftrack.suite.workload import Workload
from perftrack.text import markdown_text, quantity
from tests.report.made_up import csv_rows
from tests.report.visitor import address

pytestmark = pytest.mark.xdist_group("report")
ROOT = Path(__file__).parents[2]
# What the chart's hover would say at the last measured point of every series of a card.
HOVERS = """async (card) => {
    const { tracks, benchmarks } = await load("catalog");
    const { folder } = tracks.find(({ label }) => label === card);
    const [timeline, found] = [await load(`${folder}/timeline`), {}];
    for (const benchmark of benchmarks) {
        (await load(`${folder}/${benchmark.file}`)).forEach((series, index) => {
            const point = pointsOf(series, timeline).findLast(({ state }) => state === OK);
            const text = point && pointText(point, benchmark, false).replaceAll("<br>", " ");
            found[`${benchmark.name} | ${benchmark.shapes[index]}`] = text;
        });
    }
    return found;
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if Repository(ROOT).shallow:
        pytest.skip("needs the whole git history")
    folder = tmp_path_factory.mktemp("real")
    places = {"repo": str(ROOT), "results_dir": str(ROOT / "results"), "branches": ["HEAD"]}
    config = json.loads((ROOT / "asv.conf.json").read_text()) | places
    (folder / "asv.conf.json").write_text(json.dumps(config))
    shutil.copy(ROOT / FILE_NAME, folder)
    subprocess.run([sys.executable, "-m", "asv", "publish"], cwd=folder, check=True, capture_output=True)
    return folder / "html"


def overviews(visitor):
    """Opens each card's in turn."""
    page = visitor.open("index.html")
    for link in page.locator(".tabs a").evaluate_all("all => all.map(a => a.getAttribute('href'))"):
        yield visitor.open(f"{link}#calls.all=1&models.all=1&worse.all=1").inner_text("h1")


def test_every_value_and_speed_up_reads_the_same_on_every_page_and_in_every_file(visit, site):
    visitor, rows = visit(site), [row for row in csv_rows(site / "current.csv") if row["state"] == "ok"]
    shown = {card: visitor.rows("calls") + visitor.rows("models") for card in overviews(visitor)}
    labels = {card: visitor.open("benchmark.html#log=1").evaluate(HOVERS, card) for card in shown}
    summary, raced = (site / "summary.md").read_text(), 0
    for card, commit in sorted({(row["card"], row["commit"]) for row in rows}):
        hovers = labels[card]
        visitor.open(address("compare", card_a=card, card_b=card, b=commit, **{"series.all": 1}))
        compared = {row[0]: row for row in visitor.rows("series")}
        for row in (row for row in rows if (row["card"], row["commit"]) == (card, commit)):
            name, value = f"{row['benchmark']} | {row['shape']}", quantity(float(row["value"]), row["unit"])
            assert compared[name][2] == value and hovers[name].startswith(value), name
            if not row["speedup"]:
                continue
            ours, peer, ratio = (float(row[key]) for key in ("value_beside_peer", "peer_value", "speedup"))
            assert ratio == pytest.approx(peer / ours, rel=1e-6), name
            ours, peer, ratio = quantity(ours, row["unit"]), quantity(peer, row["unit"]), times(ratio)
            race = f"{ours} against {peer} {row['best_peer']}"
            assert compared[name][7].startswith(f"{ratio} | {race}") and f"{ratio}: {race}" in hovers[name]
            kernel = row["benchmark"].rpartition(".")[0]
            own = [r for r in shown[card] if r[0].startswith(f"{kernel} ") and r[0].endswith(row["shape"])]
            if any(r[0].split(" ")[1] in ("training", "inference") for r in own) and "wall" not in name:
                continue  # a model's row has the speed-up of its wall time
            assert [ours, peer, ratio] in [[cell.split(" | ")[0] for cell in r[1:4]] for r in own], name
            assert f"| {peer} | {ratio} {markdown_text(row['best_peer'])} |" in summary, name
            raced += 1
    assert raced > 80


def test_what_is_worse_today_is_the_same_on_the_overview_in_changes_and_in_the_csv(visit, site):
    visitor = visit(site)
    shown = {
        (card, row[0], row[1].split(" | ")[0], row[2])
        for card in overviews(visitor)
        for row in visitor.rows("worse")
    }
    expected = {
        (row["card"], f"{row['benchmark']} | {row['shape']}", *values): row["kind"]
        for row in csv_rows(site / "changes.csv")
        if row["open"] == "True"
        for values in [[quantity(float(row[key]), row["unit"]) for key in ("best", "today")]]
    }
    assert shown == expected.keys()
    page = visitor.open("changes.html#open.all=1")
    listed = {(row[0], row[1].split(" | ")[0], row[2]) for row in visitor.rows("open")}
    blamed = (key for key, kind in expected.items() if kind == "regression")
    assert {(f"{name} | {card}", best, today) for card, name, best, today in blamed} <= listed

    # The first screen has the open regressions, and each commit takes one line.
    visitor.open("changes.html")
    assert page.locator("#open").bounding_box()["y"] < 200 and page.is_visible("#steps input")
    assert page.evaluate("document.documentElement.scrollHeight") < 4000


def test_compare_gives_the_verdicts_of_asv_compare(visit, site):
    visitor, seen = visit(site), set()
    page = visitor.open("compare.html")
    tracks = page.evaluate("load('catalog').then(({ tracks }) => tracks.filter(track => track.onBranch))")
    for track in tracks:
        commits = page.evaluate("name => load(name)", f"{track['folder']}/timeline")["commits"]
        hashes, card = [commit["hash"] for commit in commits], track["label"]
        results = StoredResults(Repository(ROOT), ROOT / "results", track["machine"])
        chosen = random.Random(0).sample(range(len(hashes) - 1), min(2, len(hashes) - 1))
        for base, head in [pair for n in chosen for pair in ((n, n + 1), (n, -1))]:
            base, head = hashes[base], hashes[head]
            visitor.open(address("compare", card_a=card, a=base, card_b=card, b=head, **{"series.all": 1}))
            if page.is_visible("#unjudged"):
                continue
            outcome = compare_commits(results, site.parent, base, head, [], Rules())
            judged = {row.name: row.verdict for row in outcome.comparisons}
            for name, *_, verdict in (row[:5] for row in visitor.rows("series")):
                benchmark, _, shape = name.partition(" | ")
                assert verdict == judged[series_name(benchmark, [shape])], (name, base, head)
                seen.add(verdict)
    assert {"same", "faster", "unconfirmed"} < seen


@pytest.mark.parametrize("kind", [MatmulRowwise, MatmulMixed])
def test_cublas_is_held_to_the_int8_matmuls_reference(kind):
    benchmark = kind()
    benchmark.make_inputs(kind.shapes[0])
    error = benchmark.distance_from_exact(Workload(benchmark.peers()["cublas"], benchmark.arguments))
    assert error < 5e-4  # fp16's rounding. The quantization's error is 7e-3.


def test_the_stored_errors_of_cublas_are_on_no_chart(visit, site):
    visitor = visit(site)
    page = visitor.open(address("benchmark", name="switchback.MatmulMixed.track_error", card="NVIDIA-H200"))
    assert "cublas are withdrawn" in page.inner_text("#remarks")
    assert not [y for trace in visitor.traces("#history").values() for y in trace["y"] if y > 1e-3]
