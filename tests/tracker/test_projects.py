"""Other people's repositories: their layouts, builds, branches, clones and plain asv suites."""

import json
import subprocess
from pathlib import Path

import pytest

from perftrack.asv_plugin.checkouts import build_environment
from perftrack.commands.bench.run import working_tree
from perftrack.errors import PerftrackError
from perftrack.project.layout import find_packages
from perftrack.project.project import Project
from tests.tracker.toy import PEAK, Toy

# The package imports a module that only its build makes.
GENERATE = """
import pathlib
pathlib.Path("src/toy/built.py").write_text("NUMBER = " + pathlib.Path("number").read_text())
"""
SETUP = """
import runpy, setuptools
runpy.run_path("generate.py")
setuptools.setup(name="{name}", version="0.1.0", install_requires=["torch"], cmdclass={{}})
"""
WHEEL = "python -m pip wheel --no-index --no-build-isolation"

PLAIN_SUITE = """
import toy

class Plain:
    params = [1, 2]

    def setup_cache(self):
        return 100

    def track_number(self, cached, factor):
        return cached + factor * toy.NUMBER

def time_nothing():
    pass
time_nothing.repeat, time_nothing.rounds, time_nothing.number, time_nothing.warmup_time = 2, 1, 1, 0
"""


def project_of(toy):
    return Project(toy.path / "asv.conf.json")


def number_in(env):
    return env.run(["-c", "import toy; print(toy.NUMBER)"], cwd=env.tree.parent).strip()


def buildable(folder, name="fast-toys", **settings):
    toy = Toy(folder, project="Fast Toys", **settings)
    toy.write("generate.py", GENERATE)
    toy.write("build.sh", '#!/bin/sh\ngit rev-parse HEAD && python generate.py && touch "$1/log"\n')
    (toy.path / "build.sh").chmod(0o755)
    toy.write("setup.py", SETUP.format(name=name))
    toy.write("src/toy/__init__.py", "from toy.built import NUMBER")
    toy.write("number", "1")
    return toy


@pytest.mark.parametrize(
    ("name", "files", "packages"),
    [
        ("Fast-Toy", ["fast_toy/__init__.py", "other/__init__.py"], ("fast_toy",)),
        ("toy", ["src/toy/namespace/ops.py"], ("toy",)),
        ("toy", ["toy.py", "other/__init__.py"], ("toy",)),
        ("liger", ["src/liger_kernel/__init__.py", "test/__init__.py"], ("liger_kernel",)),
        ("x", ["python/a/__init__.py", "b/__init__.py", "benchmarks/__init__.py", "train.py"], ("a", "b")),
        ("not-yet", ["README"], ("not_yet",)),
    ],
)
def test_packages_are_found(tmp_path, name, files, packages):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert find_packages(name, [tmp_path]) == packages


@pytest.mark.parametrize("root", ["src", "python"])
def test_a_package_under_another_name_never_comes_from_the_host(tmp_path, monkeypatch, root):
    toy = Toy(tmp_path, project="other-name")
    before = toy.commit()
    toy.write(f"{root}/toy/__init__.py", "NUMBER = 1")
    commit = toy.commit()
    toy.write(f"{root}/toy/__init__.py", "NUMBER = 2")
    monkeypatch.syspath_prepend(toy.path / root)  # as an editable install does
    project = project_of(toy)
    assert number_in(build_environment(project, tmp_path / "env", commit)) == "1"
    with pytest.raises(subprocess.CalledProcessError) as caught:
        number_in(build_environment(project, tmp_path / "env", before))
    assert "No module named 'toy' in this commit" in caught.value.stderr


def test_a_build_in_place_runs_again_for_a_commit_seen_before_and_for_the_working_tree(tmp_path):
    toy = buildable(tmp_path, build_command=["./build.sh {build_cache_dir}"])
    first = toy.commit()
    toy.write("number", "2")
    second, project = toy.commit(), project_of(toy)
    numbers = [number_in(build_environment(project, tmp_path / "env", c)) for c in (first, second, first)]
    assert numbers == ["1", "2", "1"]
    toy.write("number", "3")
    with working_tree(project) as checkout:
        assert Path(checkout.roots[1], "toy/built.py").read_text() == "NUMBER = 3"
    assert not (toy.path / "src/toy/built.py").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"build_command": [f"{WHEEL} -w dist ."]},
        {"install_command": ["in-dir={env_dir} python -m pip install --no-index {wheel_file}"]},
    ],
    ids=["found by itself", "makes only a wheel", "installs only"],
)
def test_a_wheel_is_installed_though_the_host_has_that_name_and_version(tmp_path, settings):
    toy = buildable(tmp_path, name="perfkernels", **settings)
    env = build_environment(project_of(toy), tmp_path / "env", toy.commit())
    origin = env.run(["-c", "import toy.built; print(toy.built.__file__)"], cwd=tmp_path).strip()
    assert Path(origin) == env.site_packages / "toy/built.py"
    assert number_in(env) == "1"


def test_a_matrix_is_met_by_the_host_or_refused_by_name(tmp_path):
    toy = Toy(tmp_path, matrix={"req": {"numpy": [], "asv": ["0.5", "0.6"]}})
    assert build_environment(project_of(toy), tmp_path / "env", toy.commit()).name.endswith("-asv0.6-numpy")
    toy.configure(matrix={"req": {"asv": ["0.5"]}})
    with pytest.raises(PerftrackError, match=r"the matrix asks for asv 0\.5"):
        build_environment(project_of(toy), tmp_path / "env", toy.commit())


@pytest.mark.parametrize("branches", [None, ["HEAD"]])
def test_the_gate_finds_a_main_branch_that_is_not_named(tmp_path, branches):
    toy = Toy(tmp_path, branches=branches)
    toy.commit()
    toy.git("branch", "--move", "master")
    toy.git("switch", "--create", "feature")
    assert project_of(toy).main_branch == "master"
    toy.git("branch", "--move", "master", "one")
    with pytest.raises(PerftrackError, match="line 1: name the main branch"):
        _ = project_of(toy).main_branch


def test_a_range_with_a_merge_and_a_failed_build_on_an_unnamed_branch(tmp_path):
    toy = Toy(tmp_path, branches=None, build_command=["make --silent"])
    toy.git("branch", "--move", "stable")
    toy.write("Makefile", "all:\n\t@echo 'kernel.cu(3): error: no such type' >&2; false\n")
    broken = toy.commit()
    toy.write("Makefile", "all:\n\tcp -r toy src/\n\trm -r toy\n")
    toy.write("src/README", "")
    lean = toy.commit_kernel()
    toy.git("switch", "--create", "side")
    side = toy.commit_kernel(spare_bytes=4000)
    toy.git("switch", "stable")
    toy.git("merge", "--no-ff", "--no-edit", "side")
    toy.git("branch", "--delete", "side")
    toy.asv("run", "ALL", "-b", "peakmem", status=2)
    assert [toy.values(c)[PEAK] for c in (broken, lean, toy.git("rev-parse", "HEAD"))] == [None, 4000, 8000]
    assert (
        toy.details(broken)["series"][PEAK]["message"]
        == "the build failed: kernel.cu(3): error: no such type"
    )
    assert not list(toy.path.glob(f"results/*/{side[:8]}*"))
    toy.asv("publish")
    (index,) = toy.path.glob("html/**/index.json")
    assert json.loads(index.read_text())["params"]["branch"] == ["stable"]


def test_a_shallow_clone_says_how_to_deepen_it_and_builds_the_commits_that_it_has(toy, tmp_path):
    for number in range(3):
        toy.write("toy/__init__.py", f"NUMBER = {number}")
        toy.commit()
    toy.git("branch", "feature", "HEAD~2")
    toy.git("clone", "--depth=1", "--no-single-branch", toy.path.as_uri(), "../shallow")
    toy.path = toy.path.with_name("shallow")
    for command in (["run", "HEAD~2..HEAD"], ["continuous", "HEAD~1", "HEAD"]):
        output = toy.asv(*command, status=1)
        assert "git fetch --unshallow" in output and "Traceback" not in output
    project = project_of(toy)
    assert (
        number_in(build_environment(project, tmp_path / "env", project.repository.resolve("origin/feature")))
        == "0"
    )


def test_a_plain_suite_and_its_results_outlive_the_plugin_and_the_switch(tmp_path):
    toy = Toy(tmp_path, suite=PLAIN_SUITE, plugins=None, environment_type="existing")
    toy.asv("machine", "--machine", "old-host", "--os", "Linux")
    commits = []
    for number, plugins in ((1, None), (2, [".perftrack.asv_plugin"])):
        toy.configure(plugins=plugins)
        toy.write("toy/__init__.py", f"NUMBER = {number}")
        commits.append(toy.commit())
        toy.asv(
            "run", "--set-commit-hash", commits[-1], ASV_PYTHONPATH=str(toy.path), PYTHONPATH=str(toy.path)
        )
    old = {path: path.read_bytes() for path in toy.path.glob("results/old-host/*")}
    toy.configure(environment_type="perftrack")
    toy.write("toy/__init__.py", "NUMBER = 3")
    commits.append(toy.commit())
    toy.asv("run", "NEW", "--machine", "old-host")
    assert [toy.values(commit)["suite.Plain.track_number(2)"] for commit in commits] == [102, 104, 106]
    assert toy.values(commits[2])["suite.time_nothing"] > 0
    assert {path: path.read_bytes() for path in old} == old
    toy.asv("publish")
    graphs = toy.path.glob("html/**/machine-old-host/**/suite.Plain.track_number.json")
    points = [point for graph in graphs for _, point in json.loads(graph.read_text())]
    assert sorted(points) == [[101, 102], [102, 104], [103, 106]]
