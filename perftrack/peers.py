"""Measures a benchmark's peers the way its own series are measured."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perftrack.benchmark import KernelBenchmark
from perftrack.measure.ceilings import copy_call
from perftrack.measure.memory import peak_bytes
from perftrack.measure.timers import alternate, make_timer, median_time
from perftrack.store.records import rounded
from perftrack.worker.serve import summarize
from perftrack.workload import Mode, Workload

_OURS = "<ours>"


@dataclass(frozen=True)
class PeerRequest:
    method: str
    mode: Mode | None


def measure_peers(benchmark: KernelBenchmark, requests: Sequence[PeerRequest]) -> list[dict[str, Any]]:
    """Fields of a `Series` for each request. The benchmark has its inputs."""
    workloads = {name: Workload(peer, benchmark.arguments) for name, peer in benchmark.peers().items()}
    return [_measure_all(benchmark, workloads, request) for request in requests]


def _measure_all(
    benchmark: KernelBenchmark, workloads: dict[str, Workload], request: PeerRequest
) -> dict[str, Any]:
    if request.mode is None and request.method != "track_error":
        return {}  # written by hand, so there is no telling what a peer would run
    if request.mode and request.method.startswith("time_wall_"):
        return _wall_times(benchmark, workloads, request.mode)
    unsupported: dict[str, str] = {}

    def measure_each(rivals: dict[str, Workload]) -> dict[str, float]:
        values = {}
        for name, workload in rivals.items():
            try:
                if request.method == f"time_{request.mode}":
                    benchmark.check_timeable(name, wall=False)
                values[name] = _measure(benchmark, workload, request)
            except Exception as error:  # one that refuses a shape is recorded with its reason
                unsupported[name] = summarize(error)
        return values

    fields: dict[str, Any] = {"peers": measure_each(workloads), "unsupported_peers": unsupported}
    if request.mode and request.method == f"time_{request.mode}":
        limits = {name: Workload(limit, benchmark.arguments) for name, limit in benchmark.limits().items()}
        fields["limits"] = measure_each(limits)
        floor = copy_call(int(benchmark.cost_of(request.mode).bytes_moved))
        fields["floor_seconds"] = rounded(median_time(floor))
    return fields


def _measure(benchmark: KernelBenchmark, workload: Workload, request: PeerRequest) -> float:
    if request.mode is None:
        return benchmark.distance_from_exact(workload)
    if request.method.startswith("peakmem_"):
        return peak_bytes(workload.call(request.mode))
    return rounded(median_time(workload.call(request.mode)))


def _wall_times(benchmark: KernelBenchmark, workloads: dict[str, Workload], mode: Mode) -> dict[str, Any]:
    """In turn with ours, since a shared host's speed can halve from one second to the next."""
    timers, unsupported = {}, {}
    for name, workload in workloads.items():
        try:
            timers[name] = make_timer(workload.call(mode, wall=True), wall=True)
        except Exception as error:
            unsupported[name] = summarize(error)
    with contextlib.suppress(Exception):  # its own series reports it, and other commits need the peers
        ours = Workload(benchmark.kernel(), benchmark.arguments)
        timers[_OURS] = make_timer(ours.call(mode, wall=True), wall=True)
    seconds = {name: rounded(statistics.median(samples)) for name, samples in alternate(timers).items()}
    return {"beside_peers": seconds.pop(_OURS, None), "peers": seconds, "unsupported_peers": unsupported}
