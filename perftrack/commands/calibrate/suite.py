"""The throwaway project's benchmarks. Its package `planted` says how many rows each planted case works on."""

import functools
import importlib
import math
import os
from collections.abc import Callable

import torch

from perftrack import DeviceBenchmark
from perftrack.measure.device import current_device, on_gpu, synchronize
from perftrack.measure.records import midmean
from perftrack.measure.timers import Call, alternate, make_timer

_WIDTH = 1024
_UNCHANGED = int(os.environ.get("PERFTRACK_UNCHANGED_SERIES", "1"))
_PLANTED = int(os.environ.get("PERFTRACK_PLANTED_SERIES", "1"))
_WALL = _UNCHANGED // 20


@functools.cache
def _weight() -> torch.Tensor:
    return _random(_WIDTH)


# Bound by memory, by a reduction, by arithmetic, and by the matmul units.
_OPERATIONS: list[Callable[[torch.Tensor, torch.Tensor], object]] = [
    lambda x, out: torch.mul(x, 1.5, out=out),
    lambda x, out: torch.softmax(x, -1, out=out),
    lambda x, out: torch.erfinv(x, out=out),
    lambda x, out: torch.mm(x, _weight(), out=out),
]


def _random(rows: int) -> torch.Tensor:
    return torch.rand(
        rows, _WIDTH, device=current_device(), dtype=torch.float16 if on_gpu() else torch.float32
    )


def _buffers(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = _random(rows)
    return x, torch.empty_like(x)


def _call(operation: int, rows: int, buffers: tuple[torch.Tensor, ...] | None = None) -> Callable[[], object]:
    return functools.partial(_OPERATIONS[operation], *(buffer[:rows] for buffer in buffers or _buffers(rows)))


def _spread(case: int, cases: int, fewest: int, most: int) -> int:
    return round(fewest * (most / fewest) ** (case / max(cases - 1, 1)))


def _planted_rows(case: int) -> int:
    """From about 55 µs on an H200, or 75 µs on an H100, to four times that."""
    return _spread(case, _PLANTED, 56_000, 200_000) if on_gpu() else 200


def _planted_calls(case: int) -> Callable[[int], Callable[[], object]]:
    """The call for any number of rows, on buffers that are alike on both sides."""
    buffers = _buffers(int(_planted_rows(case) * (1.25 if on_gpu() else 4)))
    # No matmul: its time moves in steps of a whole wave.
    return lambda rows: _call(case % 3, rows, buffers)


def size_slowdowns(slowdown: float) -> list[tuple[int, int, float, float]]:
    """For each planted case: its rows before and after, its seconds, and the ratio that they measure."""
    sized = []
    for case in range(_PLANTED):
        rows, call_on = _planted_rows(case), _planted_calls(case)
        # A call has a fixed cost too, so the slope is measured, over a step that is large beside the noise.
        before, after = _times(call_on(rows), call_on(rows + rows // 5))
        slope = min(max((after / before - 1) * 5, 0.4), 1.5)
        more_rows = rows + math.ceil(rows * slowdown / slope)
        before, after = _times(call_on(rows), call_on(more_rows))
        sized.append((rows, more_rows, before, after / before))
    return sized


def _times(*calls: Callable[[], object]) -> list[float]:
    timers = {str(index): make_timer(Call(call)) for index, call in enumerate(calls)}
    return [midmean(samples) for samples in alternate(timers, 100).values()]


class Unchanged(DeviceBenchmark):
    params = [list(range(_UNCHANGED - _WALL))]
    param_names = ["case"]

    def setup(self, case: int) -> None:
        rows = _spread(case, len(self.params[0]), 16, 100_000 if on_gpu() else 100)
        self.call = _call(case % len(_OPERATIONS), rows)

    def time_call(self, case: int) -> None:
        self.call()


class UnchangedWall(DeviceBenchmark):
    params = [list(range(max(_WALL, 1)))]
    param_names = ["case"]

    def setup(self, case: int) -> None:
        if case >= _WALL:
            raise NotImplementedError("too few series for one in twenty to be wall time")
        self.call = _call(case % len(_OPERATIONS), 16)

    def time_wall_call(self, case: int) -> None:
        self.call()


class Planted(DeviceBenchmark):
    params = [list(range(_PLANTED))]
    param_names = ["case"]

    def setup(self, case: int) -> None:
        self.call = _planted_calls(case)(importlib.import_module("planted").ROWS[case])

    def time_call(self, case: int) -> None:
        self.call()


class _Tiny:
    """So little work that a series' duration is all overhead. `time_a_first` absorbs the start-up cost."""

    rounds = 1
    warmup_time = 0
    param_names = ["case"]

    def setup(self, case: int) -> None:
        self.call = _call(0, 16)

    def time_a_first(self, case: int) -> None:
        self.call()

    def time_tiny(self, case: int) -> None:
        self.call()


class WarmOverhead(_Tiny, DeviceBenchmark):
    params = [list(range(30))]


class StockOverhead(_Tiny):
    params = [list(range(2))]

    def teardown(self, case: int) -> None:
        synchronize()
