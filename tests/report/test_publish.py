"""`asv publish` as a command: its files, its messages, and what it does with bad input."""

import json
import re
import resource
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from perftrack.errors import PerftrackError
from perftrack.judge.errata import read_errata
from tests.report import showcase as s
from tests.report.made_up import MadeUp, Measured, csv_rows

pytestmark = pytest.mark.xdist_group("report")

TIME = "suite.time_it"


@pytest.fixture
def project(tmp_path):
    """Plain asv results, with no side files."""
    made = MadeUp(tmp_path / "project", [f"Commit {n}" for n in range(8)], {TIME: []})
    made.files = [made.record(n, {(TIME, ""): Measured(1 + (n >= 4))}, run=None) for n in range(8)]
    return made


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_names_stay_text_in_csv_and_markdown(showcase):
    (row,) = (row for row in csv_rows(showcase.html / "changes.csv") if row["kind"] == "regression")
    assert (row["card"], row["shape"], row["subject"]) == (f"'{s.CARD}", f"'{s.SHAPE}", f"'{s.SUBJECT}")
    assert csv_rows(showcase.html / "current.csv")[0]["card"] == f"'{s.CARD}"
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    tokens = markdown.enable("table").parse((showcase.html / "summary.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    texts = [child.content for child in inline]
    assert s.CARD in texts and s.SHAPE in texts and any(text.endswith(s.SUBJECT) for text in texts)


def test_the_find_command_selects_one_series_and_a_range_that_starts_good(showcase):
    (row,) = (row for row in csv_rows(showcase.html / "changes.csv") if row["kind"] == "regression")
    *_, machine, span, pattern = shlex.split(row["command"])
    names = [f"{name}({shape})" for name, shapes in s.SUITE.items() for shape in shapes]
    assert [name for name in names if re.search(pattern, name)] == [f"{s.TIME}({s.SHAPE})"]
    assert showcase.git("rev-list", "--reverse", span).split() == showcase.commits[4 : s.SLOW + 1]
    assert machine == f"--machine={s.CARD}"


def test_the_output_names_damaged_and_stray_results(showcase):
    assert f"{showcase.commits[s.DAMAGED][:8]}-env.json is damaged" in showcase.output
    assert f"{showcase.commits[s.STRAY][:8]}-env.json is not in the history" in showcase.output


def test_the_classic_regressions_are_the_reports(showcase):
    ((name, graph, *_),) = json.loads((showcase.html / "regressions.json").read_text())["regressions"]
    assert name == f"{s.TIME}({s.SHAPE})" and (showcase.html / graph).exists()
    (entry,) = ElementTree.parse(showcase.html / "regressions.xml").findall("{*}entry")
    assert entry.find("{*}title").text == f"+25.0% {name}"


def test_plain_results_give_the_graph_data_that_stock_asv_gives(tmp_path):
    scan = "suite.Scan.time_it"
    project = MadeUp(tmp_path, [f"Commit {n}" for n in range(8)], {TIME: [], scan: ["1", "2"]})
    for n in (0, 1, 2, 4, 5, 6, 7):
        shapes = {(scan, shape): Measured(int(shape) * 0.5) for shape in "21"[: 1 + (n > 1)]}
        project.record(n, {(TIME, ""): Measured(None if n in (0, 5) else 1.0 + (n >= 4)), **shapes}, run=None)
    project.git("tag", "v1", project.commits[3])
    assert "open regressions 1" in project.publish()
    project.configure(plugins=[], html_dir="stock")
    project.publish()
    ours, stock = (
        {path.relative_to(site): json.loads(path.read_text()) for path in site.glob("graphs/**/*.json")}
        | json.loads((site / "index.json").read_text())
        for site in (project.html, project.path / "stock")
    )
    assert len(ours) > 15 and ours == stock


def test_every_kind_of_damage_is_named_and_the_rest_is_published(project):
    first, second, third, fourth, fifth, sixth, *_ = project.files
    first.write_text("")
    second.write_text("null")
    third.write_text(third.read_text().replace("[[1]", "[[1, 1]"))
    fourth.write_bytes(b"\xff\xfe\xfd")
    sides = fifth.with_suffix(".perftrack"), sixth.with_suffix(".perftrack")
    sides[0].write_text('{"format": 1')
    sides[1].write_text('{"format": 2}')
    last = project.record(7, {(TIME, ""): Measured(2, {"bytes_moved": "many"})}).with_suffix(".perftrack")
    (first.parent / "machine.json").write_text("[]")
    before = contents(project.results)
    output, page = project.publish(), (project.html / "index.html").read_text()
    for path in (first, second, third, fourth, *sides, last, first.parent / "machine.json"):
        assert f"results/G/{path.name} is damaged" in output and f"results/G/{path.name}" in page
    assert "upgrade perftrack" in output and "G: commits 4" in output
    assert str(project.path) not in page and contents(project.results) == before


def test_a_failed_publish_leaves_the_old_site_whole(project):
    project.publish()
    site, neighbours = contents(project.html), set(project.path.iterdir())

    def full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    assert "File too large" in project.publish(status=1, preexec_fn=full_disk)
    assert "is not a range of commits" in project.publish("nothing..main", status=1)
    for path in project.files:
        path.write_text("")
    assert "No result could be read" in project.publish(status=1)
    (project.path / ".html.draft").mkdir()  # as a killed publish leaves it
    (project.results / "benchmarks.json").write_text("null")
    assert "benchmarks.json" in project.publish(status=1)
    assert contents(project.html) == site and set(project.path.iterdir()) == neighbours


@pytest.mark.parametrize(("folder", "cause"), [("results", "which holds"), ("notes", "but no report")])
def test_a_folder_of_other_files_is_not_replaced(project, folder, cause):
    shutil.copytree(project.results, project.path / "notes")
    before = contents(project.path / folder)
    assert cause in project.publish("--html-dir", folder, status=1)
    assert contents(project.path / folder) == before


def test_odd_text_values_and_marks_spoil_nothing_and_a_checkout_stays(tmp_path):
    odd = "suite.track_odd"
    project = MadeUp(tmp_path, [f"Commit \x1b[31m{n}\x08\uffff" for n in range(8)], {TIME: [], odd: []})
    for n, value in enumerate([1, 1, float("inf"), float("nan"), [1, 2], "fast", {}, 1]):
        project.record(n, {(TIME, ""): Measured(1 + (n >= 4)), (odd, ""): Measured(value, None)})
    for path in project.results.rglob("*.*"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    project.git("init", "html")
    (project.html / "CNAME").write_text("speed.example.invalid")
    own = contents(project.html)

    output = project.publish()
    assert "G: commits 8, open regressions 1" in output and "damaged" not in output
    assert own.items() < contents(project.html).items()
    (entry,) = ElementTree.parse(project.html / "regressions.xml").findall("{*}entry")
    assert entry.find("{*}content").text.endswith("Commit \ufffd[31m4\ufffd\ufffd")
    for name in ("index.html", "changes.html", "changes.csv", "current.csv", "summary.md"):
        assert "\x1b" not in (project.html / name).read_text()

    def asv(*arguments):
        command = [sys.executable, "-m", "asv", *arguments]
        return subprocess.run(command, cwd=project.path, capture_output=True, text=True).stdout

    assert TIME in asv("show", project.commits[0])
    assert "would delete" in asv("gh-pages", "--no-push") and own.items() < contents(project.html).items()


def test_branches_ranges_and_asvs_regression_settings(project):
    project.git("branch", "old", project.commits[5])
    settings = {"regressions_first_commits": {".*@main": project.commits[4]}, "branches": ["main", "old"]}
    project.configure(**settings)
    output = project.publish(f"{project.commits[0]}..main")
    assert "G · main: commits 7, open regressions 0" in output
    assert "G · old: commits 5, open regressions 1" in output
    project.configure(regressions_thresholds={"suite": 1.5})
    project.publish()
    assert csv_rows(project.html / "changes.csv") == []


def test_a_project_without_results_says_so(project):
    shutil.rmtree(project.files[0].parent)
    project.publish()
    assert "Measure one with" in (project.html / "index.html").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[withdraw]", "double brackets"),
        ("version = 2", "reads version 1 only"),
        ("series = ", "line 1"),
        (
            '[[withdraw]]\nseries = "a"\npeer = "b"\nreason = "c"\nmeasured_before = "2024-01-01"',
            "without quotes",
        ),
        ('[[withdraw]]\nseries = "a"', "entry 1 needs"),
    ],
)
def test_a_mistake_in_the_errata_is_named(tmp_path, text, message):
    (tmp_path / "perftrack-errata.toml").write_text(text + "\r\n", encoding="utf-8-sig")
    with pytest.raises(PerftrackError, match=f"perftrack-errata.toml: .*{message}"):
        read_errata(tmp_path)
