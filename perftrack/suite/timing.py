"""Times implementations beside each other, for `asv run`, `perftrack bench` and benchmarks' own exports."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from perftrack.errors import PerftrackError, summarize
from perftrack.measure.ceilings import copy_call
from perftrack.measure.device import on_gpu
from perftrack.measure.timers import WAITS_FOR_DEVICE, Call, Timer, alternate, make_timer
from perftrack.suite.benchmark import KernelBenchmark
from perftrack.suite.rows import OURS
from perftrack.suite.workload import Mode, Workload, as_cuda_graph

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")

FLOOR = "<floor>"


@dataclass
class Timings:
    seconds: dict[str, float]
    """The median of each implementation that ran."""
    samples: int
    """How many samples are behind each median."""


def median_times(
    calls: Mapping[str, Callable[[], object]], count: int | None = None, *, wall: bool = False
) -> dict[str, float]:
    """Device or wall seconds of each call, taken in alternation. For a family's own fields in `export`."""
    return _medians({name: make_timer(Call(call), wall) for name, call in calls.items()}, count).seconds


def time_workloads(
    benchmark: KernelBenchmark,
    workloads: Mapping[str, Workload],
    mode: Mode,
    unsupported: dict[str, str],
    *,
    wall: bool = False,
    graph: bool = False,
    floor: bool = False,
    count: int | None = None,
) -> Timings:
    """Time them in alternation. `floor` adds a copy of the bytes that the benchmark declares, as `FLOOR`."""

    def timer(name: str, workload: Workload) -> Timer:
        if name in benchmark.waiting_peers and on_gpu() and (graph or not wall):
            raise PerftrackError(WAITS_FOR_DEVICE)
        call = workload.call(mode, wall)
        return make_timer(as_cuda_graph(call) if graph else call, wall)

    timers = try_each(workloads, timer, unsupported)
    if floor:
        timers[FLOOR] = make_timer(copy_call(int(benchmark.cost_of(mode).bytes_moved)))
    return _medians(timers, count)


def try_each(
    items: Mapping[str, _Item], measure: Callable[[str, _Item], _Value], unsupported: dict[str, str]
) -> dict[str, _Value]:
    """A peer that raises goes into `unsupported` with its reason. An error of our own kernel is raised."""
    values = {}
    for name, item in items.items():
        try:
            values[name] = measure(name, item)
        except Exception as error:
            if name == OURS:
                raise
            unsupported[name] = summarize(error)
    return values


def _medians(timers: Mapping[str, Timer], count: int | None) -> Timings:
    samples = alternate(timers, count)
    medians = {name: statistics.median(values) for name, values in samples.items()}
    return Timings(medians, max(map(len, samples.values()), default=0))
