"""Keeps one series from changing the next one in the same process."""

import contextlib
import ctypes
import functools
import gc
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from perftrack.measure.device import on_gpu
from perftrack.measure.switches import put_back, read_switches

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def seed(value: int = 0) -> None:
    # torch.manual_seed also queues a call, with a stack trace, for every backend that is absent.
    torch.default_generator.manual_seed(value)
    if on_gpu():
        torch.cuda.manual_seed(value)
    random.seed(value)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(value)


@functools.cache
def load_compiler() -> None:
    """Import torch's compiler, and hide all that exists from the garbage collector. Call it before inputs.

    Every peak starts with a collection, which would otherwise spend a third of a second on torch's objects.
    """
    if not on_gpu():
        return  # a CPU runs too few shapes for the import to pay off
    for module in ("torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.codegen.triton"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    gc.collect()
    gc.freeze()


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning freed CPU tensors to the system.

    Whether it does depends on earlier allocations, and faulting them back in can slow a call fivefold.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the largest value that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def clean_slate(switches: dict[str, Any] | None = None, stuck: list[str] | None = None) -> Iterator[None]:
    """Start from a fixed seed, then put back the process's switches and release memory.

    `switches` are those of now, if they have been read. The names of any that stay changed go into `stuck`.
    """
    switches = switches or read_switches()
    seed()
    try:
        yield
    finally:
        left = put_back(switches)
        if stuck is not None:
            stuck += left
        gc.collect()
        if on_gpu():
            torch.cuda.empty_cache()
