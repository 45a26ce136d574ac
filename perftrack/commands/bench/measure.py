"""Measures one case: correctness first, then ours and every peer in alternation."""

from collections.abc import Iterator, Mapping
from typing import Any

from perftrack.commands.bench.options import Case, Plan
from perftrack.errors import PerftrackError
from perftrack.measure.device import on_gpu
from perftrack.measure.memory import peak_bytes
from perftrack.measure.records import Ceilings
from perftrack.suite.benchmark import KernelBenchmark
from perftrack.suite.rows import OURS, Row
from perftrack.suite.timing import FLOOR, time_workloads, try_each
from perftrack.suite.workload import Mode, Workload


def measure_case(case: Case, plan: Plan, ceilings: Ceilings) -> Iterator[tuple[Row, Mapping[str, Any]]]:
    """Each mode's row, and the record to export for it."""
    benchmark = case.benchmark()
    benchmark.dtype = case.dtype
    benchmark.make_inputs(case.shape)
    benchmark.workload = Workload(benchmark.kernel(), benchmark.arguments)
    errors = benchmark.checked_errors(case.modes)
    peers = {} if plan.peers == [] else {**benchmark.peers(), **benchmark.limits()}
    for name in set(plan.peers or ()) - set(peers):
        raise PerftrackError(f"Unknown peer '{name}'. The valid ones are: {', '.join(peers)}, none.")
    chosen = {name: peers[name] for name in plan.peers or peers}
    workloads = {OURS: benchmark.workload} | benchmark.workloads(chosen)
    for mode in case.modes:
        row = _measure_mode(benchmark, workloads, mode, plan, ceilings)
        row.errors = errors
        yield row, benchmark.export(row)


def _measure_mode(
    benchmark: KernelBenchmark, workloads: dict[str, Workload], mode: Mode, plan: Plan, ceilings: Ceilings
) -> Row:
    unsupported: dict[str, str] = {}
    peaks = try_each(workloads, lambda _, workload: peak_bytes(workload.call(mode, plan.wall)), unsupported)
    runnable = {name: workloads[name] for name in peaks}
    timings = time_workloads(
        benchmark,
        runnable,
        mode,
        unsupported,
        wall=plan.wall,
        graph=plan.graph,
        floor=not plan.wall,
        count=plan.repeat,
    )
    cost = benchmark.cost_of(mode)
    return Row(
        benchmark=type(benchmark).__name__,
        shape=dict(benchmark.shape),
        dtype=str(benchmark.dtype).removeprefix("torch."),
        mode=mode,
        timer="wall" if plan.wall or not on_gpu() else "device",
        cuda_graph=plan.graph,
        repeat=timings.samples,
        flops=cost.flops,
        bytes_moved=cost.bytes_moved,
        least_seconds=ceilings.least_seconds(cost.flops, cost.bytes_moved, cost.matmul_dtype),
        floor_seconds=timings.seconds.pop(FLOOR, None),
        seconds=timings.seconds,
        peak_bytes=peaks,
        unsupported=unsupported,
    )
