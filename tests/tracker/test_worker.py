"""The warm worker, under plain `asv run`."""

import pytest

from tests.tracker.toy import Toy

FAULTS = """
import ctypes, os, time, torch
from perftrack import DeviceBenchmark

class Faults(DeviceBenchmark):
    params = [["a", "b", "error", "c", "crash", "d", "hang", "e", "memory", "f", "device", "g"]]
    timeout = 8

    def track_process(self, case):
        if case == "error":
            raise ValueError("an ordinary mistake")
        if case == "crash":
            ctypes.string_at(0)
        if case == "hang":
            time.sleep(600)
        if case == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if case == "device":
            {device_fault}
        return os.getpid()

class Order(DeviceBenchmark):
    params = [[10**6, 1000]]

    def setup(self, size):
        assert torch.is_grad_enabled() and "LEFT_BEHIND" not in os.environ
        self.x = torch.rand(size, device=self.device)

    def teardown(self, size):
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        os.environ["LEFT_BEHIND"] = "1"

    def peakmem_sum(self, size):
        (self.x + 1) * 2

    def track_first(self, size):
        return self.x[0].item()
"""
ON_CPU = 'raise RuntimeError("CUDA error: an illegal memory access was encountered")', {}
ON_GPU = (
    'torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()',
    {"CUDA_VISIBLE_DEVICES": None},
)


@pytest.mark.parametrize(
    ("device_fault", "variables"), [ON_CPU, pytest.param(*ON_GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_a_fault_fails_its_series_alone_and_order_changes_nothing(tmp_path, device_fault, variables):
    toy = Toy(tmp_path, FAULTS.format(device_fault=device_fault))
    commit = toy.commit()
    toy.asv("run", "main^!", status=2, **variables)
    values, details = toy.values(commit), toy.details(commit)["series"]

    def name(case):
        return f"suite.Faults.track_process('{case}')"

    processes = [values[name(case)] for case in "abcdefg"]
    assert processes[0] == processes[1] == processes[2]  # an ordinary error keeps the worker
    assert len(set(processes)) == 5 and None not in processes
    causes = {
        "error": "an ordinary mistake",
        "crash": "SIGSEGV",
        "hang": "timed out",
        "memory": "",
        "device": "",
    }
    for case, cause in causes.items():
        assert values[name(case)] is None and cause in details[name(case)]["message"]

    assert (
        values["suite.Order.peakmem_sum(1000000)"],
        values["suite.Order.peakmem_sum(1000)"],
    ) == pytest.approx((8 * 10**6, 8000), abs=16)
    toy.asv("run", "main^!", "--launch-method", "spawn", "-b", r"Order.*\(1000\)", **variables)
    assert toy.values(commit) == values


UNSTARTED = """
import os

class Cached:
    params = [1, 2]

    def setup_cache(self):
        assert "BREAK" not in os.environ, "no data to cache"

    def track_number(self, number):
        return number
"""


def test_a_series_that_asv_never_starts_is_recorded_as_failed(tmp_path):
    toy = Toy(tmp_path, UNSTARTED)
    commit = toy.commit()
    toy.asv("run", "main^!")
    toy.asv("run", "main^!", "-b", r"track_number\(2\)", status=2, BREAK="1")
    kept, failed = (f"suite.Cached.track_number({number})" for number in (1, 2))
    series = toy.details(commit)["series"]
    assert toy.values(commit) == {kept: 1, failed: None}
    assert (series[kept]["status"], series[failed]["status"]) == ("ok", "failed")
    assert series[failed]["message"] == "setup_cache failed: AssertionError: no data to cache"
