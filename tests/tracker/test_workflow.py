"""The workflow's shell steps, run against a bare repository as runners would run them."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from perftrack.commands.init.run import workflow_text
from perftrack.store.results import load
from tests.report.made_up import MadeUp, Measured

WORKFLOW = workflow_text("main", "asv.conf.json", "results")
SCAN = "suite.time_scan"


class Runner(MadeUp):
    def __init__(self, folder, remote):
        super().__init__(folder, ["First", "Second", "Third"], {SCAN: ["1", "2"]})
        self.git("remote", "add", "origin", str(remote))
        self.git("fetch", "origin")

    def measure(self, commit, shape):
        self.record(commit, {(SCAN, shape): Measured(float(shape))}, run=self.path.name)

    def step(self, name, **variables):
        block = re.search(rf"name: {name}\n(?s:.*?)run: (?:\|\n)?(.*\n(?: {{10}}.*\n)*)", WORKFLOW)[1]
        variables |= {"RESULTS": "results", "RESULTS_BRANCH": "perftrack-results", "GITHUB_SHA": "0"}
        variables |= {"RUNNER_TEMP": str(self.path.parent)}
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command = ["bash", "-eo", "pipefail", "-c", textwrap.dedent(block)]
        done = subprocess.run(command, cwd=self.path, env=os.environ | variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


@pytest.fixture
def runner(tmp_path):
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "remote"], check=True)
    return lambda name: Runner(tmp_path / name, tmp_path / "remote")


def stored(reader):
    """The values of each commit."""
    shutil.rmtree(reader.results)
    reader.step("Restore earlier results")
    paths = (reader.results / f"G/{commit[:8]}-env.json" for commit in reader.commits)
    return [sorted(load(path).values.values()) if path.exists() else [] for path in paths]


def test_a_job_that_restored_nothing_removes_nothing(runner):
    first = runner("first")
    first.measure(0, "1")
    first.step("Store the results")
    second = runner("second")
    second.measure(1, "2")
    second.step("Store the results")
    assert stored(runner("reader")) == [[1], [2], []]


def test_two_runners_that_push_at_once_both_keep_their_results(runner, tmp_path):
    first, second = runner("first"), runner("second")
    for own, commit, shape in ((first, 0, "1"), (second, 1, "2")):
        own.measure(commit, shape)
        own.measure(2, shape)
    first.step("Store the results")
    # The first runner's push lands after the second has fetched, and before it pushes.
    pushed = first.git("rev-parse", "origin/perftrack-results")
    first.git("push", "origin", ":perftrack-results")
    hook = second.path / ".git/hooks/pre-push"
    update = f"git --git-dir='{tmp_path}/remote' update-ref refs/heads/perftrack-results {pushed}"
    hook.write_text(f'#!/bin/sh\nrm "$0"\n{update}\n')
    hook.chmod(0o755)
    second.step("Store the results")
    assert not hook.exists() and stored(runner("reader")) == [[1], [2], [1, 2]]


def test_a_fork_needs_no_variable_and_only_a_push_cancels_the_gate(runner, tmp_path):
    assert "vars." not in WORKFLOW
    assert "cancel-in-progress: ${{ github.event.action == 'synchronize' }}" in WORKFLOW
    runner("a").step("Choose the Python environment", PERFTRACK_VENV="/v", GITHUB_PATH=str(tmp_path / "path"))
    assert (tmp_path / "path").read_text() == "/v/bin\n"
