"""Keeps one series from changing the next one in the same process."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
from collections.abc import Iterator

import torch

from perftrack.measure.device import on_gpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def seed() -> None:
    # torch.manual_seed also queues a call, with a stack trace, for every backend that is absent.
    torch.default_generator.manual_seed(0)
    if on_gpu():
        torch.cuda.manual_seed(0)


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
def clean_slate() -> Iterator[None]:
    """Start from a fixed seed, then put back torch's switches and the environment and release memory."""
    cudnn = torch.backends.cudnn
    environment = dict(os.environ)
    grad, dtype, threads = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
    precision, deterministic = torch.get_float32_matmul_precision(), torch._C._get_deterministic_algorithms()
    cudnn_switches = cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
    device = torch.get_default_device()
    seed()
    try:
        yield
    finally:
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)
        torch.set_grad_enabled(grad)
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        # The public setter imports torch's compiler, which takes seconds.
        torch._C._set_deterministic_algorithms(deterministic)
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = cudnn_switches
        if torch.get_default_device() != device:
            torch.set_default_device(device)
        gc.collect()
        if on_gpu():
            torch.cuda.empty_cache()
