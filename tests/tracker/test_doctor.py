"""`perftrack doctor`: its judgement of made-up cards, and one real visit."""

import tomllib
from pathlib import Path

import pytest

from perfkernels._runtime.compat import TESTED_TRITONS
from perftrack.commands.doctor import machine, probes
from perftrack.commands.doctor.machine import TorchView
from perftrack.commands.doctor.project import check_project
from perftrack.errors import PerftrackError
from perftrack.measure.device import current_device
from perftrack.measure.nvml import CardState, CardUser, Driver
from tests.tracker.toy import Toy

CARD = TorchView("H100", "13.0", "GPU-1", (9, 0))
UNSEEN = TorchView("EPYC", "13.0")
DRIVER = Driver("580.1", (13, 0), ("H100",))
IDLE, BUSY, HOT = CardState(0, 0, ()), CardState(97, 1, ()), CardState(0, 0, ("power brake",))
VERSIONS = {"torch": "2.13.0a0+git", "triton": "3.7.1", "asv": "0.6.6", "asv_runner": "0.3.2"}


def versions(triton_error=None, **changes):
    return list(machine.check_versions(VERSIONS | changes, triton_error))[-1]


@pytest.mark.parametrize(
    ("finding", "level", "words"),
    [
        (machine.check_card(CARD, DRIVER, None), "ok", "compute capability 9.0"),
        (machine.check_card(TorchView("V100", "12.6", "GPU-1", (7, 0)), DRIVER, None), "warning", "Ampere"),
        (machine.check_card(UNSEEN, Driver(absent=True), None), "warning", "no GPU"),
        (machine.check_card(TorchView("EPYC", None), DRIVER, None), "problem", "Install a CUDA build"),
        (machine.check_card(UNSEEN, DRIVER, "7"), "problem", "CUDA_VISIBLE_DEVICES is '7'"),
        (machine.check_driver(CARD, DRIVER), "ok", "580.1"),
        (machine.check_driver(UNSEEN, Driver("535.1", (12, 2), ("H100",))), "problem", "built for CUDA 12"),
        (machine.check_driver(CARD, Driver("535.1", (12, 2), ("H100",))), "ok", "535.1"),
        (machine.check_driver(UNSEEN, Driver(error="version mismatch")), "problem", "Reboot"),
        (versions(), "ok", "triton 3.7.1"),
        (versions(triton="3.9.1"), "ok", "triton 3.9.1"),
        (versions(triton="3.10.0+git1a2b"), "warning", "newer than any tested"),
        (versions(triton="3.5.1"), "warning", "not supported"),
        (machine.check_card(TorchView("MI300X", None, is_amd=True), Driver(), None), "problem", "MI300X is"),
        (versions(asv="0.7.0"), "problem", "pip install 'asv>=0.6.6,<0.7'"),
        (versions(triton=None), "warning", "triton is not installed"),
        (versions("Failed to find C compiler"), "problem", "needs a C compiler"),
        (machine.check_processes([], IDLE), "ok", "nothing else"),
        (machine.check_processes([CardUser(7, 2**30)], IDLE), "warning", "pid 7 (1 GiB)"),
        (machine.check_processes([], BUSY), "problem", "97% busy"),
        (machine.check_processes(None, None), "warning", "cannot tell"),
        (machine.check_processes([], CardState(0, 0, (), ("utilization",))), "warning", "cannot tell"),
        (machine.check_throttling([CardState(0, 0, (), ("throttling",))], None), "warning", "cannot tell"),
        (machine.check_throttling([IDLE], (700, 700)), "ok", "none"),
        (machine.check_throttling([IDLE, HOT], None), "problem", "power brake"),
        (machine.check_throttling([IDLE], (350, 700)), "warning", "350 W of 700 W"),
        (machine.check_noise([0.999, 1, 1.001], on_gpu=True), "ok", "0.10%"),
        (machine.check_noise([0.985, 1, 1.015], on_gpu=True), "warning", "1.50%"),
        (machine.check_noise([0.95, 1, 1.05], on_gpu=True), "problem", "5.00%"),
        (machine.check_noise([0.95, 1, 1.05], on_gpu=False), "ok", "15%"),
    ],
)
def test_each_finding_and_its_advice(finding, level, words):
    assert finding.level == level and words in str(finding)
    assert (finding.advice is None) == (level == "ok")


def test_the_tested_tritons_are_those_of_the_kernels():
    (major, oldest), (_, newest) = TESTED_TRITONS[0], TESTED_TRITONS[-1]
    assert f">={major}.{oldest},<{major}.{newest + 1}" == machine.TESTED_TRITON


def test_an_amd_card_is_named_and_refused(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "AMD Instinct MI300X")
    assert probes.torch_view() == TorchView("AMD Instinct MI300X", None, is_amd=True)
    with pytest.raises(PerftrackError, match="cannot time the AMD Instinct MI300X"):
        current_device.__wrapped__()


def test_the_supported_versions_are_those_that_the_package_asks_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    asked = {
        line.partition(";")[0] for line in project["dependencies"] + project["optional-dependencies"]["track"]
    }
    assert {name + versions for name, versions in machine.SUPPORTED.items()} <= asked


@pytest.mark.parametrize(
    ("settings", "level", "words"),
    [
        ({}, "ok", "tracks toy"),
        ({"plugins": ["perftrack.asv_plugin"]}, "problem", "leading dot"),
        ({"branches": ["master"]}, "problem", "no commit on 'master'"),
        ({"branches": "main"}, "problem", 'line 1: "branches" must be'),
        ({"perftrack": {"packages": ["toi"]}}, "warning", "no package 'toi'"),
        ({"matrix": {"req": {"numpy": []}, "env": {"A": ["1", "2"]}}}, "ok", "tracks toy"),
        ({"matrix": {"req": {"asv": ["0.5", "0.6"]}}}, "problem", "asks for asv 0.5"),
        ({"pythons": ["2.7"]}, "problem", "not 2.7"),
    ],
)
def test_the_project_is_checked(tmp_path, settings, level, words):
    toy = Toy(tmp_path, **settings)
    toy.commit_kernel()
    (finding,) = check_project(toy.path / "asv.conf.json")
    assert finding.level == level and words in str(finding)
    assert not (toy.path / ".asv").exists()


def test_a_visit_covers_every_topic_and_fails_on_a_problem(toy):
    toy.commit_kernel()
    toy.write("perftrack-accepted.toml", "\n[[accept]]\nseries = 1\n")
    output = toy.perftrack("doctor", status=1)
    topics = [line[9:21].strip() for line in output.splitlines() if not line.startswith(" ")]
    assert topics == ["project", "card", "driver", "versions", "processes", "throttling", "timer noise"]
    assert "perftrack-accepted.toml, line 2" in output
