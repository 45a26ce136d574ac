"""Which files a publish replaces and removes, and which it leaves."""

import pytest

from perftrack.errors import PerftrackError
from perftrack.report.staging import MANIFEST, staged

USERS = (".git/HEAD", "CNAME", "notes.html", "data/mine.js", "graphs/mine.json", "static/logo.svg")


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def publish(site, *names):
    with staged(site, keep=[]) as draft:
        write(draft, names, "new")


def texts(site):
    files = (path for path in site.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {str(path.relative_to(site)): path.read_text() for path in files}


@pytest.fixture
def site(tmp_path):
    write(tmp_path / "html", USERS, "mine")
    return tmp_path / "html"


def test_only_what_an_earlier_publish_wrote_is_removed(site):
    publish(site, "index.html", "data/gone/old.js")
    publish(site, "index.html")
    assert texts(site) == dict.fromkeys(USERS, "mine") | {"index.html": "new"}
    assert not (site / "data/gone").exists() and list(site.parent.iterdir()) == [site]


def test_a_report_without_a_manifest_loses_its_stale_data(site):
    stale = ["data/h100-10b892/timeline.js", "graphs/summary/a.json", "graphs/branch-b/machine-G/a.json"]
    write(site, ["index.html", "data/catalog.js", *stale], "old")
    publish(site, "index.html", "data/catalog.js")
    assert texts(site) == dict.fromkeys(USERS, "mine") | {"index.html": "new", "data/catalog.js": "new"}


@pytest.mark.parametrize("name", ["notes.html", "CNAME/page.html", "static"])
def test_a_users_file_in_the_way_stops_the_publish(site, name):
    with pytest.raises(PerftrackError, match="which it did not write"):
        publish(site, "index.html", name)
    assert texts(site) == dict.fromkeys(USERS, "mine")


def test_a_manifest_reaches_nothing_outside_the_site_and_a_later_one_is_refused(site):
    write(site.parent, ["outside"], "mine")
    (site / MANIFEST).write_text("format 1\n../outside\n.git/HEAD\n")
    publish(site, "index.html")
    assert (site.parent / "outside").exists() and (site / ".git/HEAD").exists()
    (site / MANIFEST).write_text("format 2\n")
    with pytest.raises(PerftrackError, match="upgrade perftrack"):
        publish(site, "index.html")
