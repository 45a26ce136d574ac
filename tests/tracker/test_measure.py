import gc
import math
import os
import platform
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from perftrack.errors import PerftrackError
from perftrack.measure import memory, nvml, timers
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


def test_an_unsupported_nvml_query_leaves_the_others_on(monkeypatch):
    def unsupported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(nvml, "_handle", lambda uuid: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: [1, 2])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda card: 0x80)
    assert nvml.card_state("") == nvml.CardState(0, 2, ("power brake",), ("utilization",))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda card: SimpleNamespace(gpu=90))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", unsupported)
    assert nvml.wait_until_idle("", 0) == nvml.CardState(90, 2, (), ("throttling",))


@pytest.mark.parametrize("backend", ["cudaMallocAsync", "native"])
def test_an_allocator_that_counts_nothing_gives_no_peak(monkeypatch, backend):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"requested_bytes.all.current": 0})
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    with pytest.raises(PerftrackError, match="cudaMallocAsync out of PYTORCH_ALLOC_CONF"):
        memory._cuda_peak(Call(list))


@pytest.fixture
def card(monkeypatch):
    """A made-up card and clock. A call moves `now`, and leaves `other_stream` seconds of work behind."""
    card = SimpleNamespace(now=0.0, other_stream=0.0, device_seconds=210e-6)

    def synchronize():
        card.now, card.other_stream = card.now + card.other_stream + 8e-6, 0.0

    monkeypatch.setattr(timers, "on_gpu", lambda: True)
    monkeypatch.setattr(timers, "synchronize", synchronize)
    monkeypatch.setattr(timers, "perf_counter", lambda: card.now)
    monkeypatch.setattr(timers, "DeviceTimer", lambda _: SimpleNamespace(sample=lambda: card.device_seconds))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=list))
    return card


@pytest.mark.parametrize(("host", "expected"), [(30e-6, 210e-6), (2030e-6, 2030e-6)])
def test_a_call_costs_the_longer_of_its_host_time_and_its_device_time(card, host, expected):
    timer = timers.make_bottleneck_timer(Call(lambda: setattr(card, "now", card.now + host)))
    assert timer.sample() == pytest.approx(expected)


def test_work_left_on_another_stream_is_refused_and_a_stall_is_not(card):
    stalls = iter([1e-3, 1e-3])
    timers.refuse_unjoined_work(Call(lambda: setattr(card, "other_stream", next(stalls, 0.0))))
    with pytest.raises(PerftrackError, match="unjoined stream: the call leaves 212 µs"):
        timers.refuse_unjoined_work(Call(lambda: setattr(card, "other_stream", 212e-6)))


def test_a_long_call_may_wake_the_host_late_but_may_not_hide_2_percent(card):
    def call(late):
        card.now, card.other_stream = card.now + 12e-3, late

    timers.refuse_unjoined_work(Call(lambda: call(110e-6)))
    with pytest.raises(PerftrackError, match="unjoined stream: the call leaves 240 µs"):
        timers.refuse_unjoined_work(Call(lambda: call(240e-6)))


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
    assert timers.make_bottleneck_timer(Call(x.item)).sample() > 0


@pytest.mark.gpu
def test_host_time_shows_once_it_is_the_longer():
    x = torch.randn(2**26, device="cuda")
    quick, slow = (Call(lambda pause=pause: (pause and time.sleep(pause), x * 2)) for pause in (0, 0.002))
    seconds = [statistics.median(timers.take_samples(timers.make_bottleneck_timer(c))) for c in (quick, slow)]
    assert seconds[0] == pytest.approx(median_time(quick), rel=0.05) and seconds[1] >= 0.002


@pytest.mark.gpu
def test_cuda_malloc_async_is_refused():
    code = "from perftrack.measure.memory import Call, peak_bytes; peak_bytes(Call(list))"
    variables = dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "backend:cudaMallocAsync")
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True)
    assert b"so it gives no peak" in done.stderr


@pytest.mark.gpu
def test_the_trace_describes_triton_kernels_and_a_graph_replays_them():
    from perfkernels import fused_modulate

    inputs = [
        torch.randn(shape, device="cuda", requires_grad=True) for shape in ((2, 64, 256), (2, 256), (2, 256))
    ]
    backward = Workload(fused_modulate, inputs).call("backward")
    backward()
    gc.freeze()  # as a worker does after importing a model's library, which hides the binaries from gc
    kernels = trace_kernels(backward)
    assert [(kernel.name, kernel.count, kernel.spills) for kernel in kernels] == [
        ("modulate_backward", 1, 0),
        ("sum_partials", 1, 0),
    ]
    assert kernels[0].registers > 16 and dict(kernels[0].settings)["DIM"] == 256
    assert kernels[0].binary != kernels[1].binary
    assert [kernel.name for kernel in trace_kernels(as_cuda_graph(backward))] == [k.name for k in kernels]
