"""The rates that bound every kernel on this device."""

import contextlib
import functools
from collections.abc import Callable

import torch

from perftrack.measure.device import current_device, on_gpu
from perftrack.measure.records import Ceilings
from perftrack.measure.timers import Call, median_time


def copy_call(bytes_moved: int) -> Call:
    """A copy that reads and writes this many bytes in all: the floor of a kernel bound by memory."""
    source = torch.randn(max(bytes_moved // 8, 1), device=current_device())
    return Call(functools.partial(torch.empty_like(source).copy_, source))


def measure_ceilings() -> Ceilings:
    bytes_moved = 2**31 if on_gpu() else 2**27
    side = 8192 if on_gpu() else 512
    matmul_rates = {}
    for dtype in ("float16", "bfloat16", "int8", "float8") if on_gpu() else ("float32",):
        with contextlib.suppress(RuntimeError):  # older cards have no fp8
            matmul_rates[dtype] = 2 * side**3 / median_time(Call(_matmul(dtype, side)))
    return Ceilings(bytes_moved / median_time(copy_call(bytes_moved)), matmul_rates)


def _matmul(dtype: str, side: int) -> Callable[[], object]:
    a, b = torch.randn(2, side, side, device=current_device())
    if dtype == "int8":
        return functools.partial(torch._int_mm, (a * 25).to(torch.int8), (b * 25).to(torch.int8).t())
    if dtype == "float8":
        one = torch.ones((), device=a.device)
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return functools.partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.float16)
    return functools.partial(torch.mm, a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype)).t())
