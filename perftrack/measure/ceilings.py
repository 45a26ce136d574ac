"""The rates that bound every kernel on this device."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable

import torch

from perftrack.measure.device import current_device, on_gpu
from perftrack.measure.records import Ceilings
from perftrack.measure.timers import Call, median_time

# How far a kernel may beat a measured copy and a measured fp16 matmul. A copy from the L2 cache is faster.
_COPY_MARGIN, _CACHE_MARGIN, _MATMUL_MARGIN = 1.5, 10, 2.5
# A CPU's rates are too unsteady to measure. No core comes near these.
_CORE_BYTES_PER_SECOND, _CORE_FLOPS_PER_SECOND = 4e11, 8e12


def copy_call(bytes_moved: int) -> Call:
    """A copy that reads and writes this many bytes in all: the floor of a kernel bound by memory."""
    source = torch.randn(max(bytes_moved // 8, 1), dtype=torch.float32, device=current_device())
    return Call(functools.partial(torch.empty_like(source).copy_, source))


def measure_ceilings() -> Ceilings:
    bytes_moved = 2**31 if on_gpu() else 2**27
    side = 8192 if on_gpu() else 512
    matmul_rates = {}
    for dtype in ("float16", "bfloat16", "int8", "float8") if on_gpu() else ("float32",):
        with contextlib.suppress(RuntimeError):  # older cards have no fp8
            matmul_rates[dtype] = 2 * side**3 / median_time(Call(_matmul(dtype, side)))
    return Ceilings(bytes_moved / median_time(copy_call(bytes_moved)), matmul_rates)


def least_possible_seconds(
    flops: float, bytes_moved: float, matmul_dtype: str | None, measure_again: bool = False
) -> float:
    """A time that no kernel can beat for this work, even from a warm cache."""
    if not on_gpu():
        return max(bytes_moved / _CORE_BYTES_PER_SECOND, flops / _CORE_FLOPS_PER_SECOND) / (
            os.cpu_count() or 1
        )
    if measure_again:
        _card_rates.cache_clear()
    copy_rate, matmul_rate, cache_bytes = _card_rates()
    bits = re.search(r"\d+", matmul_dtype or "")
    narrower = max(16 / int(bits[0]), 1) if bits else 1  # int8 and fp8 run at twice the rate
    return max(
        (bytes_moved - 2 * cache_bytes) / (_COPY_MARGIN * copy_rate),
        bytes_moved / (_CACHE_MARGIN * copy_rate),
        flops / (_MATMUL_MARGIN * narrower * matmul_rate),
    )


@functools.cache
def _card_rates() -> tuple[float, float, int]:
    """Bytes and fp16 FLOPs a second, from smaller calls than the ceilings', and the size of the L2 cache."""
    bytes_moved, side, matmul_rate = 2**29, 4096, math.inf
    with contextlib.suppress(RuntimeError):  # the project may have set torch to refuse cuBLAS
        matmul_rate = 2 * side**3 / median_time(Call(_matmul("float16", side)))
    copy_rate = bytes_moved / median_time(copy_call(bytes_moved))
    return copy_rate, matmul_rate, torch.cuda.get_device_properties().L2_cache_size


def _matmul(dtype: str, side: int) -> Callable[[], object]:
    a, b = torch.randn(2, side, side, device=current_device())
    if dtype == "int8":
        return functools.partial(torch._int_mm, (a * 25).to(torch.int8), (b * 25).to(torch.int8).t())
    if dtype == "float8":
        one = torch.ones((), device=a.device)
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return functools.partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.float16)
    return functools.partial(torch.mm, a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype)).t())
