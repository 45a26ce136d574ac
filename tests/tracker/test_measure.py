import math
import os
import platform
import statistics
import subprocess
import sys
import time

import pytest
import torch

from perftrack.errors import PerftrackError
from perftrack.measure.accuracy import relative_rms_error
from perftrack.measure.device import current_device
from perftrack.measure.memory import peak_bytes
from perftrack.measure.records import Identity, Kernel
from perftrack.measure.timers import Call, median_time
from perftrack.measure.trace import device_events, trace_kernels
from perftrack.store.sidefile import Details, Run, Series, read_details, write_details
from perftrack.suite.workload import Workload, as_cuda_graph


def test_error_is_infinite_for_nan_and_for_a_shape_that_would_broadcast():
    ones = torch.ones(4)
    assert relative_rms_error(ones * 1.5, ones) == 0.5
    assert relative_rms_error(torch.tensor([1, 1, 1, math.nan]), ones) == math.inf
    assert relative_rms_error(torch.ones(1), ones) == math.inf


def test_a_wrong_gradient_is_found_behind_a_right_output():
    x = torch.randn(100, requires_grad=True)
    errors = Workload(lambda x: x + x.detach(), [x]).errors(lambda x: 2 * x, gradients=True)
    assert errors == pytest.approx({"output 0": 0, "gradient 0": 0.5})


def test_peak_counts_what_is_live_at_once_and_not_what_was_live_before():
    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device=current_device())

    kept = allocate(10**6)
    assert peak_bytes(Call(lambda: [allocate(1000).numel(), allocate(300), allocate(800), kept])) == 1100


PAGE_FAULTS = """
import resource, torch
from perftrack.measure.timers import Call
from perftrack.measure.timers import make_timer

timer = make_timer(Call(lambda: [torch.ones(2**18) for _ in range(32)]))
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    timer.sample()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_a_cpu_timing_does_not_fault_its_temporaries_back_in():
    # glibc's first threshold, fixed: left alone, it drifts with what the process has freed.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "131072"}
    faults = subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], env=environment)
    assert int(faults) < 32 * 2**20 // 4096  # the pages of one call


def test_side_file_format_1_opens_whole(tmp_path):
    path = tmp_path / "a.perftrack"
    path.write_text(
        '{"format":1,"unfinished":false,"runs":{"r":{"started":"2026-01-01","identity":{"kind":"gpu","model":"H"}}},'
        '"series":{"s":{"run":"r","status":"ok","peers":{"eager":2.0},"kernels":[{"name":"k","count":2,'
        '"seconds":1.0,"spills":0,"grid":[4,1,1],"settings":{"num_warps":4}}]}}}'
    )
    kernel = Kernel("k", 2, 1.0, spills=0, grid=(4, 1, 1), settings=(("num_warps", 4),))
    expected = Details(
        {"r": Run("2026-01-01", Identity("gpu", "H"))},
        {"s": Series("r", "ok", peers={"eager": 2.0}, kernels=[kernel])},
    )
    assert read_details(path) == expected
    write_details(path, expected)
    assert read_details(path) == expected
    path.write_text('{"format": 2}')
    with pytest.raises(PerftrackError, match="upgrade perftrack"):
        read_details(path)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 2**22, 2**27])
def test_device_time_is_the_profilers_however_slow_the_host(size):
    x = torch.randn(size, device="cuda")
    call = Call(lambda: (time.sleep(3e-4), x * 2))
    profiled = statistics.median(run[0]["dur"] for run in device_events(call, 15)) * 1e-6
    assert median_time(call) == pytest.approx(profiled, rel=0.03, abs=3e-6)


@pytest.mark.gpu
def test_a_call_that_waits_for_the_device_has_no_device_time():
    x = torch.ones(1, device="cuda")
    with pytest.raises(PerftrackError, match="waits for the device"):
        median_time(Call(x.item))


@pytest.mark.gpu
def test_the_trace_describes_triton_kernels_and_a_graph_replays_them():
    from perfkernels import fused_modulate

    inputs = [
        torch.randn(shape, device="cuda", requires_grad=True) for shape in ((2, 64, 256), (2, 256), (2, 256))
    ]
    backward = Workload(fused_modulate, inputs).call("backward")
    kernels = trace_kernels(backward)
    assert [(kernel.name, kernel.count, kernel.spills) for kernel in kernels] == [
        ("modulate_backward", 1, 0),
        ("sum_partials", 1, 0),
    ]
    assert kernels[0].registers > 16 and dict(kernels[0].settings)["DIM"] == 256
    assert kernels[0].binary != kernels[1].binary
    assert [kernel.name for kernel in trace_kernels(as_cuda_graph(backward))] == [k.name for k in kernels]
