"""The kernels that a call launches, as torch's profiler and Triton see them."""

import dataclasses
import hashlib
import io
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from torch.autograd.profiler import profile

from perftrack.measure.device import exclusive, on_gpu, synchronize
from perftrack.measure.records import Kernel
from perftrack.measure.timers import Call, hold_stream_and_flush

DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_LONGEST_NAME = 200

Event = dict[str, Any]
_has_profiled = False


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
    events = exported_events(profiler)
    events = sorted((e for e in events if e.get("cat") in DEVICE_CATEGORIES), key=lambda e: e["ts"])
    # Each run lies between two spin kernels, after the flush that follows the first.
    spins = [index for index, event in enumerate(events) if "spin_kernel" in event["name"]]
    if len(spins) != 2 * repeats:
        return []  # the profiler is unavailable here, or dropped events
    return [events[first + 2 : last] for first, last in zip(spins[::2], spins[1::2], strict=True)]


def exported_events(profiler: profile) -> list[Event]:
    global _has_profiled
    _has_profiled = on_gpu()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return list(json.loads(path.read_text())["traceEvents"])


def has_profiled() -> bool:
    """Whether the profiler has run on the card, which leaves launches slower for the rest of the process."""
    return _has_profiled


def kernel_of(event: Event) -> Kernel:
    launch = event.get("args", {})
    return Kernel(
        name=event["name"][:_LONGEST_NAME],
        registers=launch.get("registers per thread"),
        shared_bytes=launch.get("shared memory"),
        grid=tuple(launch.get("grid", ())),
        block=tuple(launch.get("block", ())),
    )


def _cuda_kernels(call: Call, repeats: int) -> list[Kernel]:
    runs = device_events(call, repeats)
    if not runs:
        return []
    runs = [run for run in runs if len(run) == len(runs[0])]
    binaries = triton_launches(call)
    seconds: dict[Kernel, list[float]] = defaultdict(list)
    for events in zip(*runs, strict=True):
        name, kernel = events[0]["name"], kernel_of(events[0])
        if binaries.get(name):
            kernel = dataclasses.replace(kernel, **binaries[name].pop(0))
        seconds[kernel].append(statistics.median(event["dur"] for event in events) * 1e-6)
    return totals(seconds)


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
    return totals(seconds)


def totals(seconds: dict[Kernel, list[float]]) -> list[Kernel]:
    return [
        dataclasses.replace(kernel, count=len(times), seconds=round(sum(times), 9))
        for kernel, times in seconds.items()
    ]


def triton_launches(call: Call) -> dict[str, list[dict[str, Any]]]:
    """What the profiler does not know: each launch's spills, settings and binary hash, by kernel name."""
    if "triton" not in sys.modules:
        return {}
    from triton import knobs
    from triton.compiler import CompiledKernel

    launches: dict[str, list[dict[str, Any]]] = defaultdict(list)
    stock = CompiledKernel.launch_metadata

    def note(kernel: Any, *arguments: Any) -> Any:
        metadata = stock(kernel, *arguments)
        launches[kernel.name].append(_describe(kernel))
        return metadata

    def hook(_: Any) -> None:
        """It gets no binary, but makes launchers that bypass Triton's ask for the metadata too."""

    if call.prepare:
        call.prepare()
    knobs.runtime.launch_enter_hook.add(hook)
    CompiledKernel.launch_metadata = note
    try:
        call.run()
    finally:
        CompiledKernel.launch_metadata = stock
        knobs.runtime.launch_enter_hook.remove(hook)
    return launches


def _describe(kernel: Any) -> dict[str, Any]:
    settings = {"num_warps": kernel.metadata.num_warps, "num_stages": kernel.metadata.num_stages}
    for (position, *nested), value in getattr(kernel.src, "constants", {}).items():
        if not nested and isinstance(value, int | float | str):
            settings[kernel.src.fn.arg_names[position]] = value
    return {
        "spills": kernel.n_spills,
        "settings": tuple(settings.items()),
        "binary": machine_code_hash(kernel.asm["cubin"]),
    }


def machine_code_hash(cubin: bytes) -> str:
    """A hash of the instructions alone: the rest of a cubin changes with source paths and line numbers."""
    digest = hashlib.sha256()
    for section in ELFFile(io.BytesIO(cubin)).iter_sections():
        if section.name.startswith(".text"):
            digest.update(section.data())
    return digest.hexdigest()[:12]
