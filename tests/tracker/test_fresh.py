"""What one series can pass to the next, leave in a folder, print, or return."""

import json
import math
import os
import textwrap

import pytest

from perftrack.asv_plugin.environment import WORKER_CALLS
from perftrack.worker.client import Worker, WorkerError
from perftrack.worker.isolation import Checkout
from tests.tracker.toy import Toy

pytestmark = pytest.mark.xdist_group("fresh")

PROJECT = """
import os, torch

exec(os.environ.get("ON_IMPORT", ""))
FAST, OPTIONS, HOOK, _table = False, {"tile": 64}, None, None

def table():
    global _table
    _table = _table or [1]
"""

# Each is a change, an expression that shows it, and whether the process outlives it.
CHANGES = [
    ("torch.autograd.set_detect_anomaly(True)", "torch.is_anomaly_enabled()", True),
    ("torch.set_float32_matmul_precision('high')", "torch.get_float32_matmul_precision() == 'high'", True),
    ("matmul.fp32_precision = 'tf32'", "matmul.fp32_precision == 'tf32'", True),
    ("torch.backends.mkldnn.enabled = False", "not torch.backends.mkldnn.enabled", True),
    ("torch.set_default_device('meta')", "torch.empty(1).is_meta", True),
    ("os.chdir('/')", "os.getcwd() == '/'", True),
    ("toy.table(); toy.OPTIONS['cached'] = 1", "False", True),
    ("torch.backends.cuda.enable_flash_sdp(False)", "not torch.backends.cuda.flash_sdp_enabled()", False),
    (
        "torch.backends.mha.set_fastpath_enabled(False)",
        "not torch.backends.mha.get_fastpath_enabled()",
        False,
    ),
    ("torch.mm = lambda *_: None", "torch.mm.__name__ != 'mm'", False),
    ("torch.nn.Linear.forward = lambda *_: None", "torch.nn.Linear.forward.__name__ != 'forward'", False),
    ("hooks.register_module_forward_hook(lambda *_: None)", "hooks._global_forward_hooks", False),
    ("toy.FAST = True", "toy.FAST", False),
    ("toy.HOOK = print", "toy.HOOK", False),
    ("toy.OPTIONS['tile'] = 1", "toy.OPTIONS['tile'] == 1", False),
    ("import toy.late", "torch.get_default_dtype() == torch.float64", False),
    ("threading.Thread(target=lambda: time.sleep(60)).start()", "threading.active_count() > 1", False),
]

SUITE = f"""
import math, os, threading, time, torch
from torch.backends.cuda import matmul
from torch.nn.modules import module as hooks
from perftrack import DeviceBenchmark

CHANGES = {CHANGES}

class State(DeviceBenchmark):
    params = [list(range(len(CHANGES)))]

    def track_change(self, case):
        import toy
        exec(CHANGES[case][0])
        assert CHANGES[case][1] == "False" or eval(CHANGES[case][1])
        return os.getpid()

    def track_seen(self, case):
        import toy
        assert not eval(CHANGES[case][1]), CHANGES[case][0]
        return os.getpid()

class Misc(DeviceBenchmark):
    def track_tf32(self):
        return matmul.fp32_precision == "tf32"

    def track_anomaly(self):
        return torch.is_anomaly_enabled()

    def track_write(self):
        with open("litter", "a") as stream:
            stream.write("x")
        return os.path.getsize("litter")

    def track_endless(self):
        while True:
            os.write(1, b"x" * 10000)

    def track_chatty(self):
        print("first", "x" * 10**6, "last")
        return 1

    def track_rate(self):
        return torch.tensor(3.0)

    track_rate.higher_is_better = True

class Plain:
    params = [[math.inf, [1, 2], None, math.nan]]

    def track_value(self, value):
        return value

def peakmem_plain():
    b"x" * int(os.environ.get("BYTES", 0))
"""

SETS_ON_IMPORT = """
import torch

torch.autograd.set_detect_anomaly(True)

def track_anomaly():
    return torch.is_anomaly_enabled()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    for name, text in {
        "toy/__init__.py": PROJECT,
        "toy/late.py": "import torch; torch.set_default_dtype(torch.float64)",
        "benchmarks/__init__.py": "",
        "benchmarks/suite.py": SUITE,
        "benchmarks/eager.py": SETS_ON_IMPORT,
        "huge/__init__.py": "class Huge:\n params = [list(range(100))] * 3\n def time_it(self, *_): pass",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


class Side(Worker):
    def __init__(self, folder, **variables):
        super().__init__(Checkout((str(folder),), ("toy",)), late_variables=variables)
        self.place = {"benchmark_dir": str(folder / "benchmarks")}

    def as_the_gate(self, name):
        self.call(f"{WORKER_CALLS}:series.open", **self.place, benchmark_id=name, checked=False)
        return self.call(f"{WORKER_CALLS}:series.sample", count=1)[0]

    def as_asv(self, name):
        path = os.path.join(self.place["benchmark_dir"], "..", "result")
        arguments = [self.place["benchmark_dir"], name, "{}", "None", path]
        self.call(f"{WORKER_CALLS}:run", arguments=arguments, cwd=os.path.dirname(path))
        with open(path) as stream:
            return json.load(stream)


@pytest.fixture(params=["as_the_gate", "as_asv"])
def how(request):
    return request.param


def test_no_change_reaches_the_next_series(folder, how):
    with Side(folder) as side:
        for case, (change, _, outlives) in enumerate(CHANGES):
            pids = [getattr(side, how)(f"suite.State.track_{name}-{case}") for name in ("change", "seen")]
            assert (pids[0] == pids[1]) == outlives, change


@pytest.mark.parametrize(
    "statement",
    ["torch.set_float32_matmul_precision('high')", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"],
)
def test_what_the_project_sets_on_import_stays(folder, how, statement):
    with Side(folder, ON_IMPORT=statement) as side:
        assert [getattr(side, how)("suite.Misc.track_tf32") for _ in range(4)] == [1] * 4


def test_what_a_benchmark_module_sets_on_import_is_its_own(folder):
    with Side(folder) as side:
        entries = {entry["name"]: entry for entry in side.call(f"{WORKER_CALLS}:discover", **side.place)}
        names = ["suite.Misc", "eager", "eager", "suite.Misc"]
        assert [side.as_the_gate(f"{name}.track_anomaly") for name in names] == [0, 1, 1, 0]
    assert entries["suite.Misc.track_rate"]["higher_is_better"] is True
    assert "higher_is_better" not in entries["suite.Misc.track_tf32"]


def test_each_side_writes_in_a_folder_of_its_own_that_goes_with_it(folder):
    with Side(folder) as base, Side(folder) as head:
        assert [side.as_the_gate("suite.Misc.track_write") for side in (base, head)] == [1, 1]
        own = base.call("os:getcwd")
    assert not os.path.exists(own) and not os.path.exists("litter")


def test_output_and_parameters_have_limits(folder):
    with Side(folder) as side:
        with pytest.raises(WorkerError, match="printed more than the limit of 16 MiB"):
            side.as_the_gate("suite.Misc.track_endless")
        assert side.as_the_gate("suite.Misc.track_chatty") == 1
        assert side.output.startswith("first") and side.output.endswith("last\n") and len(side.output) < 10**5
        with pytest.raises(WorkerError, match=r"Huge\.time_it has more .* than the limit of 20,000"):
            side.call(f"{WORKER_CALLS}:discover", benchmark_dir=str(folder / "huge"))


def test_a_tracked_value_is_one_finite_number(folder):
    with Side(folder) as side:
        for case, text in enumerate(["inf", r"\[1, 2\]", "None"]):
            with pytest.raises(WorkerError, match=f"suite.Plain.track_value returned {text}, which is not"):
                side.as_the_gate(f"suite.Plain.track_value-{case}")
        assert math.isnan(side.as_asv("suite.Plain.track_value-3"))  # a skip
        with pytest.raises(IndexError):  # it gives the gate no sample
            side.as_the_gate("suite.Plain.track_value-3")
        assert side.as_asv("suite.Misc.track_rate") == 3


def test_a_plain_peak_does_not_hide_under_an_earlier_one(folder):
    peaks = []
    for size in (0, 2**25):
        with Side(folder, BYTES=str(size), ON_IMPORT="b'x' * int('100_000_000')") as side:
            peaks.append(side.as_the_gate("suite.peakmem_plain"))
    assert peaks[1] - peaks[0] > 2**24


PLAIN = """
import ctypes

open("litter", "w").close()

def track_endless():
    while True:
        print("x" * 10000)

def track_crash():
    ctypes.string_at(0)

def track_infinite():
    return float("inf")

def track_fine():
    return 7
"""


def test_a_plain_benchmark_in_asvs_own_process_has_the_same_limits(tmp_path):
    toy = Toy(tmp_path, PLAIN)
    commit = toy.commit()
    toy.asv("run", "main^!", status=2)
    values, series = toy.values(commit), toy.details(commit)["series"]
    assert [name for name, value in values.items() if value is not None] == ["suite.track_fine"]
    assert "the limit of 16 MiB" in series["suite.track_endless"]["message"]
    assert "suite.track_infinite returned inf" in series["suite.track_infinite"]["message"]
    assert not (toy.path / "litter").exists()
    assert "-11" in series["suite.track_crash"]["message"]
