"""Tiles of the Hopper int8 matmul. The baseline is fp16 cuBLAS."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from perfkernels.switchback import _launch
from perfkernels.switchback._configs import HOPPER_KERNEL, WARPGROUP_ROWS, Tile
from perftrack.measure.timers import Call
from scripts.tuning.search import Search

_ROWS = 32768


def searches() -> Iterator[Search]:
    for depth, columns in ((1024, 4096), (4096, 1024), (2048, 8192), (4096, 16384), (5632, 1408)):
        yield Search(
            f"{depth} to {columns}",
            "perfkernels.switchback._configs.matmul_tile",
            list(_tiles()),
            functools.partial(_make_call, depth, columns),
            functools.partial(_cublas, depth, columns),
        )


def _tiles() -> Iterator[Tile]:
    # As many stages as fit in shared memory beside the buffers for the output.
    rings = [(2, 128, 4, 2), (2, 64, 8, 2), (3, 128, 3, 2), (3, 64, 7, 1)]
    for (warpgroups, depth, stages, buffers), group in itertools.product(rings, (4, 8, 16)):
        yield Tile(HOPPER_KERNEL, warpgroups * WARPGROUP_ROWS, 256, depth, stages, group, True, buffers)


def _make_call(depth: int, columns: int, device: str) -> Callable[[], object]:
    a, w = (torch.empty(rows, depth, dtype=torch.int8, device=device) for rows in (_ROWS, columns))
    if device == "cuda":
        for codes in (a, w):  # power, and so the clock, depends on the data
            codes.copy_(torch.randn(codes.shape, device=device).mul_(32).round_().clamp_(-127, 127))
    scales = torch.rand(_ROWS, device=device), torch.rand(1, device=device)
    bias = torch.rand(columns, dtype=torch.float16, device=device)
    return functools.partial(_launch.matmul_dequantize, a, w, *scales, bias, torch.float16)


def _cublas(depth: int, columns: int) -> Call:
    x, w = (torch.randn(rows, depth, dtype=torch.float16, device="cuda") for rows in (_ROWS, columns))
    return Call(functools.partial(torch.mm, x, w.t()))
