"""`perftrack init`, and the tracker in another repository from a wheel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from perftrack.commands.init.run import WORKFLOW, run_init, workflow_text
from perftrack.errors import PerftrackError
from perftrack.project.git import Repository
from tests.tracker.toy import Repo

ROOT = Path(__file__).parents[2]


@pytest.fixture
def repo(tmp_path, monkeypatch):
    repo = Repo(tmp_path, branch="stable")
    repo.write("pyproject.toml", '[project]\nname = "Fast-Things"\n')
    repo.write("src/things/__init__.py", "")
    repo.write("tests/__init__.py", "")
    repo.commit()
    monkeypatch.chdir(repo.path)
    return repo


def init(packages=(), branch=None, workflow=False):
    return "\n".join(run_init(packages, branch, workflow))


def settings(repo):
    return json.loads((repo.path / "asv.conf.json").read_text())


def files(repo):
    return {path: path.read_bytes() for path in repo.path.rglob("*") if path.is_file()}


def install_wheel(folder):
    """With a `perfkernels` that cannot be imported."""
    Repository(ROOT).copy_working_tree(folder / "copy", leave_out=[ROOT / "results", ROOT / "html"])
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", folder / "site", folder / "copy"],
        check=True,
    )
    (folder / "site/perfkernels/__init__.py").write_text("import os; os._exit(99)")
    return os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))


def test_from_a_wheel_to_a_report_a_gate_and_a_sweep(repo, tmp_path):
    wheel = {"PYTHONPATH": install_wheel(tmp_path)}
    assert "Tracking things on stable" in repo.perftrack("init", "--workflow", **wheel)
    repo.asv("run", "HEAD^!", **wheel)
    values = repo.values(repo.git("rev-parse", "HEAD"))
    assert values["example.Softmax.peakmem_forward(rows=8 dim=512)"] == 8 * 512 * 4
    assert values["example.Softmax.time_step(rows=8 dim=512)"] > 0
    repo.asv("publish", **wheel)
    assert (repo.path / "html/index.html").is_file()
    assert "Passed: 1 same" in repo.perftrack("gate", "-b", "peakmem_forward", **wheel)
    assert "Softmax step  rows=8 dim=512" in repo.perftrack("bench", "example", **wheel)
    untracked = repo.git("status", "--short").replace("?? ", "").split()
    assert untracked == [".github/", ".gitignore", "asv.conf.json", "benchmarks/", "results/"]


def test_it_finds_the_name_the_package_and_the_branch_from_any_folder(repo, monkeypatch):
    repo.git("clone", ".", "../clone")
    repo.path = repo.path.with_name("clone")
    repo.git("switch", "--create", "feature")
    monkeypatch.chdir(repo.path / "src")
    assert "asv run --config ../asv.conf.json" in init()
    found = settings(repo)
    assert (found["project"], found["branches"]) == ("Fast-Things", ["stable"])
    assert found["perftrack"] == {"packages": ["things"]}


def test_it_overwrites_nothing_and_takes_no_folder_that_is_in_use(repo):
    for name in ("benchmarks/train.py", "html/index.html", "results/loss.json", ".gitignore", WORKFLOW):
        repo.write(name, "mine")
    before = files(repo)
    assert "Add to .gitignore: /.asv/env/ and /asv_html/" in init(workflow=True)
    after = files(repo)
    assert before.items() < after.items()
    folders = [settings(repo)[f"{key}_dir"] for key in ("benchmark", "results", "html")]
    assert folders == ["asv_benchmarks", "asv_results", "asv_html"]
    assert "Wrote" not in init(workflow=True)
    assert files(repo) == after


def test_a_plain_suite_is_told_what_to_add_and_gets_no_example(repo):
    repo.write("speed/asv.conf.json", '{"version": 1, "repo": "..", "environment_type": "virtualenv"}')
    repo.commit()
    output = init(workflow=True)
    assert '"plugins": [".perftrack.asv_plugin"]' in output and '"environment_type": "perftrack"' in output
    assert not (repo.path / "asv.conf.json").exists() and not (repo.path / "speed/benchmarks").exists()
    assert 'RESULTS: "speed/results"' in (repo.path / WORKFLOW).read_text()


@pytest.mark.parametrize(
    ("options", "cause"), [({"packages": ["a.b"]}, "top-level name"), ({"branch": "nope"}, "'nope' is not")]
)
def test_a_wrong_option_writes_nothing(repo, options, cause):
    with pytest.raises(PerftrackError, match=cause):
        init(**options)
    assert repo.git("status", "--short") == ""


def test_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PerftrackError, match="inside a git repository"):
        init()


def test_this_repositorys_workflow_is_the_template_with_its_own_install_step():
    own = (ROOT / WORKFLOW).read_text()
    start = own.index("      - name: Install the package")
    install = own[start : own.index("      # HEAD is", start)]
    assert own == workflow_text("main", "asv.conf.json", "results", install)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint(repo):
    repo.git("branch", "--move", "release/1+2")
    init(workflow=True)
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
