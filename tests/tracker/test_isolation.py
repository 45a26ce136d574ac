"""What a run imports, and which history it writes to."""

import json
import math

import pytest

from tests.tracker.toy import PEAK, SUITE, TIME, Toy

LOADS_THE_WORKING_TREE = """
import importlib.util, os, sys

def setup(*args):
    spec = importlib.util.spec_from_file_location("toy", os.environ["ASV_CONF_DIR"] + "/toy/__init__.py")
    sys.modules["toy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["toy"])
"""


@pytest.mark.parametrize("method", ["auto", "spawn"])
def test_a_run_that_imports_another_copy_stops(tmp_path, method):
    toy = Toy(tmp_path, SUITE + LOADS_THE_WORKING_TREE)
    commit = toy.commit_kernel()
    # A CPU skips the wall times, which come first, before any setup.
    output = toy.asv("run", "main^!", "--launch-method", method, "-b", "^(?!.*time_wall)", status=1)
    assert "not from the commit under test" in output
    assert not list(toy.path.glob("results/*/*-*.json"))
    # A whole run stops too. It may have stored those skips, but no value.
    assert "not from the commit under test" in toy.asv("run", "main^!", "--launch-method", method, status=1)
    stored = toy.values(commit) if list(toy.path.glob("results/*/*-*.json")) else {}
    assert all(".time_wall_" in name and math.isnan(value) for name, value in stored.items())


def test_the_tracker_in_a_commit_is_not_the_one_that_measures(toy):
    toy.write("perftrack/__init__.py", "raise SystemExit('the commit\\'s own tracker was imported')")
    commit = toy.commit_kernel()
    toy.git("rm", "-r", "perftrack")
    toy.asv("run", "main^!", "-b", "peakmem")
    assert toy.values(commit)[PEAK] == 4000
    toy.asv("check")


def test_a_cpu_run_leaves_gpu_history_alone(toy):
    commit = toy.commit_kernel()
    machine = {"machine": "NVIDIA-H200", "gpu": "NVIDIA H200", "version": 1}
    toy.write("results/NVIDIA-H200/machine.json", json.dumps(machine))
    assert "was not measured on" in toy.asv("run", "main^!", "--machine", "NVIDIA-H200", status=1)
    toy.asv("run", "main^!", "-b", "time_")
    assert [path.name for path in toy.path.glob("results/NVIDIA-H200/*")] == ["machine.json"]
    assert json.loads((toy.path / "results/NVIDIA-H200/machine.json").read_text()) == machine
    # With two machines on file, compare takes the one that has the commits.
    assert TIME in toy.asv("compare", commit, commit)
