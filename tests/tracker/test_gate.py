"""`perftrack gate`, end to end."""

import json

import pytest

from tests.tracker.toy import ERROR, PEAK, SUITE, TIME


def gate(toy, *arguments, status):
    report = toy.home / "gate.json"
    toy.output = toy.perftrack("gate", *arguments, "--json", str(report), status=status)
    toy.report = json.loads(report.read_text())
    return {row["name"]: row for row in toy.report.get("series", ()) if row["verdict"] != "skipped"}


def verdicts(rows):
    return {name: row["verdict"] for name, row in rows.items()}


def snapshot(toy):
    files = (path for path in toy.path.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_uncommitted_edits_are_held_against_the_merge_base(toy):
    base = toy.commit_kernel()
    toy.commit_kernel(milliseconds=30)  # main moves on, and must not be the base
    toy.git("switch", "--create", "topic", base)
    toy.write_kernel(milliseconds=8, spare_bytes=4000, factor=2.001, statement="x = x.clone()")
    before = snapshot(toy)
    rows = gate(toy, "--markdown", str(toy.home / "gate.md"), status=1)
    assert verdicts(rows) == {TIME: "slower", PEAK: "more memory", ERROR: "less accurate"}
    assert toy.report["base"] == base
    low, high = rows[TIME]["interval"]
    assert 1.15 < low <= rows[TIME]["ratio"] <= high and rows[TIME]["pairs"] >= 4
    assert rows[PEAK]["ratio"] == pytest.approx(3, rel=0.01)
    assert "one more launch" in rows[TIME]["notes"] and "one more launch" in toy.output
    assert r"| slower | suite.Double.time\_forward(size=1000) |" in (toy.home / "gate.md").read_text()
    assert snapshot(toy) == before


def test_unchanged_code_passes(toy):
    toy.commit_kernel(milliseconds=3)
    rows = gate(toy, "--threshold", "100", status=0)
    assert verdicts(rows) == dict.fromkeys((PEAK, TIME, ERROR), "same")
    assert [(rows[name]["pairs"], rows[name]["interval"]) for name in (PEAK, ERROR)] == [(1, [1, 1])] * 2
    assert rows[TIME]["pairs"] >= 3
    assert toy.report["threshold_percent"] == 100


@pytest.mark.parametrize(
    ("file", "text", "verdict"),
    [
        ("toy/__init__.py", "def double(x): return x * 3", "newly failing"),
        ("toy/__init__.py", "", "vanished"),
        ("benchmarks/suite.py", SUITE.replace("size=1000,", "size=999,"), "vanished"),
    ],
    ids=["wrong result", "kernel removed", "shape removed"],
)
def test_a_failure_or_a_lost_series_blocks(toy, file, text, verdict):
    toy.commit_kernel()
    toy.write(file, text)
    assert gate(toy, "-b", "peakmem", status=1)[PEAK]["verdict"] == verdict


PLAIN_SUITE = """
import toy

def peakmem_table():
    b"x" * toy.TABLE

def track_infinite():
    return toy.INFINITE

def track_list():
    return toy.LIST

def track_work():
    return toy.work({arguments})
"""


def test_odd_values_a_growing_process_and_a_new_argument_are_each_judged(toy):
    toy.write("benchmarks/suite.py", PLAIN_SUITE.format(arguments=""))
    toy.write("toy/__init__.py", "TABLE = INFINITE = LIST = 1\ndef work(): return 1")
    toy.commit()
    toy.write("benchmarks/suite.py", PLAIN_SUITE.format(arguments="5"))
    toy.write("toy/__init__.py", "TABLE, INFINITE, LIST = 2**24, 1e999, [1, 2]\ndef work(n): return n")
    rows = gate(toy, status=1)
    assert list(verdicts(rows).values()) == ["more memory", "newly failing", "newly failing", "higher"]
    assert "returned inf" in rows["suite.track_infinite"]["notes"][0]
    assert rows["suite.track_work"]["ratio"] == pytest.approx(5)
    assert "the base ran its own benchmark" in toy.output


def test_an_acceptance_serves_the_change_that_adds_it_and_no_later_one(toy):
    first = toy.commit_kernel()
    toy.write("perftrack-accepted.toml", '[[accept]]\nseries = "suite.Double.peakmem_*"\nreason = "A table"')
    second = toy.commit_kernel(spare_bytes=4000)
    third = toy.commit_kernel(spare_bytes=8000)
    assert "accepted: A table" in gate(toy, first, second, "-b", "peakmem", status=0)[PEAK]["notes"]
    assert gate(toy, second, third, "-b", "peakmem", status=1)[PEAK]["blocks"]


def test_what_cannot_be_judged_exits_with_2_and_the_cause(toy):
    empty = toy.commit()
    toy.write("toy/__init__.py", "raise ImportError('half a commit')")
    broken = toy.commit()
    toy.commit_kernel()
    for arguments, cause in [
        (["-b", "no such thing"], "Nothing is selected"),
        (["-b", "("], "not a regular expression"),
        (["no-such-branch"], "'no-such-branch' is not a commit"),
        ([broken], "does not import: ImportError: half a commit"),
        ([empty, "-b", "peakmem"], "Nothing was compared"),
    ]:
        gate(toy, *arguments, status=2)
        assert cause in toy.output and cause in toy.report["cause"]


def test_calibration_counts_its_planted_slowdowns(toy):
    sizes = ["--runs", "1", "--unchanged", "6", "--planted", "1", "--slowdown", "100"]
    output = toy.perftrack("calibrate", *sizes, "--no-overhead")
    assert "in 6 comparisons; caught 1 of 1" in output
    assert output.count("in 2 comparisons; caught") == 2
