"""Peak tensor memory of a call."""

import gc
import itertools

import torch
from torch.autograd.profiler import profile

from perftrack.measure.device import exclusive, on_gpu
from perftrack.measure.timers import Call


def peak_bytes(call: Call) -> int:
    """The most bytes that tensors took during the call, above those live before it."""
    with exclusive():
        call()  # leaves out the workspaces that a first call allocates and keeps
        gc.collect()
        if call.prepare:
            call.prepare()
        return _cuda_peak(call) if on_gpu() else _cpu_peak(call)


def _cuda_peak(call: Call) -> int:
    # Counts requested bytes, because allocated bytes round up to whichever cached block is free.
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call.run()
    torch.cuda.synchronize()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def _cpu_peak(call: Call) -> int:
    with profile(profile_memory=True, use_kineto=True) as profiler:
        call.run()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
