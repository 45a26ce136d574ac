"""The kernels that a call launches, as torch's profiler sees them."""

import dataclasses
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch.autograd.profiler import profile

from perftrack.measure.binaries import triton_launches
from perftrack.measure.device import exclusive, on_gpu, synchronize
from perftrack.measure.records import Kernel
from perftrack.measure.timers import Call, hold_stream_and_flush

_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_LONGEST_NAME = 200

Event = dict[str, Any]


def trace_kernels(call: Call, repeats: int = 3) -> list[Kernel]:
    """One entry for each distinct launch, in launch order. On a CPU, torch's operators stand in for them."""
    with exclusive():
        call()
        return _cuda_kernels(call, repeats) if on_gpu() else _cpu_operators(call)


def device_events(call: Call, repeats: int) -> list[list[Event]]:
    """The profiler's device events for each of `repeats` runs of the call, each from a cold L2."""
    synchronize()
    with profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiler:
        for _ in range(repeats):
            if call.prepare:
                call.prepare()
            hold_stream_and_flush(1e-3)
            call.run()
            hold_stream_and_flush(0)
            synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    events = sorted((e for e in events if e.get("cat") in _DEVICE_CATEGORIES), key=lambda e: e["ts"])
    # Each run lies between two spin kernels, after the flush that follows the first.
    spins = [index for index, event in enumerate(events) if "spin_kernel" in event["name"]]
    if len(spins) != 2 * repeats:
        return []  # the profiler is unavailable here, or dropped events
    return [events[first + 2 : last] for first, last in zip(spins[::2], spins[1::2], strict=True)]


def _cuda_kernels(call: Call, repeats: int) -> list[Kernel]:
    runs = device_events(call, repeats)
    if not runs:
        return []
    runs = [run for run in runs if len(run) == len(runs[0])]
    binaries = triton_launches(call)
    seconds: dict[Kernel, list[float]] = defaultdict(list)
    for events in zip(*runs, strict=True):
        name, launch = events[0]["name"], events[0].get("args", {})
        kernel = Kernel(
            name=name[:_LONGEST_NAME],
            registers=launch.get("registers per thread"),
            shared_bytes=launch.get("shared memory"),
            grid=tuple(launch.get("grid", ())),
            block=tuple(launch.get("block", ())),
        )
        if binaries.get(name):
            kernel = dataclasses.replace(kernel, **binaries[name].pop(0))
        seconds[kernel].append(statistics.median(event["dur"] for event in events) * 1e-6)
    return _totals(seconds)


def _cpu_operators(call: Call) -> list[Kernel]:
    if call.prepare:
        call.prepare()
    with profile(use_kineto=True) as profiler:
        call.run()
    seconds: dict[Kernel, list[float]] = defaultdict(list)
    for event in profiler.function_events:
        parent = event.cpu_parent
        if event.name.startswith("aten::") and not (parent and parent.name.startswith("aten::")):
            seconds[Kernel(name=event.name)].append(event.cpu_time_total * 1e-6)
    return _totals(seconds)


def _totals(seconds: dict[Kernel, list[float]]) -> list[Kernel]:
    return [
        dataclasses.replace(kernel, count=len(times), seconds=round(sum(times), 9))
        for kernel, times in seconds.items()
    ]
