"""Peak tensor memory of a call."""

import contextlib
import gc
import itertools
from pathlib import Path

import torch
from torch.autograd.profiler import profile

from perftrack.errors import PerftrackError
from perftrack.measure.device import current_device, exclusive, on_gpu
from perftrack.measure.timers import Call


def peak_bytes(call: Call) -> int:
    """The most bytes that tensors took during the call, above those live before it."""
    with exclusive():
        call()  # leaves out the workspaces that a first call allocates and keeps
        gc.collect()
        if call.prepare:
            call.prepare()
        return _cuda_peak(call) if on_gpu() else _cpu_peak(call)


def reset_process_peak() -> None:
    """Forget the peak of resident memory so far, under which a benchmark's own could hide."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def process_peak_on_device() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0


def _cuda_peak(call: Call) -> int:
    torch.cuda.synchronize()
    before = _requested("current")
    probe = torch.empty(1, dtype=torch.uint8, device=current_device())
    if torch.cuda.get_allocator_backend() != "native" or _requested("current") == before:
        raise PerftrackError(
            "this CUDA allocator does not count requested bytes, so it gives no peak; take "
            "backend:cudaMallocAsync out of PYTORCH_ALLOC_CONF, and unset PYTORCH_NO_CUDA_MEMORY_CACHING"
        )
    del probe
    torch.cuda.reset_peak_memory_stats()
    before = _requested("current")
    call.run()
    torch.cuda.synchronize()
    return _requested("peak") - before


def _requested(which: str) -> int:
    # Allocated bytes would round up to whichever cached block is free.
    return int(torch.cuda.memory_stats().get(f"requested_bytes.all.{which}", 0))


def _cpu_peak(call: Call) -> int:
    with profile(profile_memory=True, use_kineto=True) as profiler:
        call.run()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
