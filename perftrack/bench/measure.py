"""Measures one case: correctness first, then ours and every peer in alternation."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from perftrack.bench.options import Case, Sweep
from perftrack.bench.rows import OURS, Row
from perftrack.benchmark import KernelBenchmark
from perftrack.errors import PerftrackError
from perftrack.measure.ceilings import copy_call
from perftrack.measure.device import on_gpu
from perftrack.measure.memory import peak_bytes
from perftrack.measure.timers import Timer, alternate, make_timer
from perftrack.store.records import Ceilings
from perftrack.worker.serve import summarize
from perftrack.workload import Mode, Workload, as_cuda_graph

_FLOOR = "<floor>"


def measure_case(case: Case, sweep: Sweep, ceilings: Ceilings) -> Iterator[tuple[Row, Mapping[str, Any]]]:
    """Each mode's row, and the record to export for it."""
    benchmark = case.benchmark()
    benchmark.dtype = case.dtype
    benchmark.make_inputs(case.shape)
    benchmark.workload = Workload(benchmark.kernel(), benchmark.arguments)
    errors = benchmark.checked_errors(case.modes)
    peers = {} if sweep.peers == [] else {**benchmark.peers(), **benchmark.limits()}
    for name in set(sweep.peers or ()) - set(peers):
        raise PerftrackError(f"Unknown peer '{name}'. The valid ones are: {', '.join(peers)}, none.")
    workloads = {OURS: benchmark.workload}
    workloads |= {name: Workload(peers[name], benchmark.arguments) for name in sweep.peers or peers}
    for mode in case.modes:
        row = _measure_mode(benchmark, workloads, mode, sweep, ceilings)
        row.errors = errors
        yield row, benchmark.export(row)


def _measure_mode(
    benchmark: KernelBenchmark, workloads: dict[str, Workload], mode: Mode, sweep: Sweep, ceilings: Ceilings
) -> Row:
    cost = benchmark.cost_of(mode)
    wall = sweep.wall or not on_gpu()
    row = Row(
        benchmark=type(benchmark).__name__,
        shape=dict(benchmark.shape),
        dtype=str(benchmark.dtype).removeprefix("torch."),
        mode=mode,
        timer="wall" if wall else "device",
        cuda_graph=sweep.graph,
        repeat=0,
        flops=cost.flops,
        bytes_moved=cost.bytes_moved,
        least_seconds=ceilings.least_seconds(cost.flops, cost.bytes_moved, cost.matmul_dtype),
    )
    timers: dict[str, Timer] = {}
    for name, workload in workloads.items():
        try:
            call = workload.call(mode, sweep.wall)
            row.peak_bytes[name] = peak_bytes(call)
            benchmark.check_timeable(name, sweep.wall and not sweep.graph)
            timers[name] = make_timer(as_cuda_graph(call) if sweep.graph else call, wall)
        except Exception as error:
            if name == OURS:
                raise
            row.unsupported[name] = summarize(error)
    if not sweep.wall:
        timers[_FLOOR] = make_timer(copy_call(int(cost.bytes_moved)))
    samples = alternate(timers, sweep.repeat)
    row.repeat = len(samples[OURS])
    row.seconds = {name: statistics.median(values) for name, values in samples.items()}
    row.floor_seconds = row.seconds.pop(_FLOOR, None)
    return row
