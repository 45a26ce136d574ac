"""Measures the rows under "Launch cost" in docs/performance.md, and prints each as JSON. It needs a GPU."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import perfkernels
from benchmarks.blocks import Bfloat16Mlp
from benchmarks.rowwise import LayerNorm
from benchmarks.switchback import Linear, MatmulRowwise, MidSizedLinear
from perftrack import KernelBenchmark
from perftrack.measure.timers import back_to_back
from perftrack.suite.workload import Mode, Workload

Call = Callable[[], object]
Row = dict[str, Any]
_SECONDS, _ROUNDS = 0.25, 3
# A small call's ratio differs between processes by more than its distance from a must.
_PROCESSES = 5
_FEW_LAYERS, _MANY_LAYERS = 2, 18
# The call, its benchmark, the index of its shape, its rival, the must and the aim.
_TARGETS = (
    ("`layer_norm` step, 128 × 768", LayerNorm, 0, "eager", 0.9, 1.1),
    ("Int8 matmul, 64 × 256 → 512", MatmulRowwise, 0, "cublas", 0.8, 1.0),
    ("`SwitchBackLinear` step, 64 × 256 → 512", Linear, 0, "eager", 0.6, 0.9),
    ("The same in bf16, 2048 × 1024 → 4096", MidSizedLinear, 0, "eager", 0.8, 1.1),
    ("The same in bf16, 4096 × 4096 → 4096", MidSizedLinear, 1, "eager", 1.0, 1.25),
    ("`SwitchBackMLP` step, bf16, 32768 × 1024", Bfloat16Mlp, 0, "eager", 1.28, 1.4),
)


def _times(*calls: Call) -> list[float]:
    """Each call's median over rounds of a quarter of a second, taken in turn."""
    for call in calls:
        back_to_back(call, 5)
    counts = {call: round(_SECONDS / back_to_back(call, 20)) for call in calls}
    times = [[back_to_back(call, count) for call, count in counts.items()] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*times, strict=True)))


def _row(label: str, ours: float, rival: float, must: float, aim: float | None) -> Row:
    return {"call": label, "ours_ms": 1e3 * ours, "rival_ms": 1e3 * rival, "must": must, "aim": aim}


def against_eager_torch(
    label: str, kind: type[KernelBenchmark], shape: int, rival: str, must: float, aim: float
) -> Row:
    benchmark = kind()
    benchmark.setup(kind.shapes[shape])
    sides = benchmark.workload, Workload(benchmark.peers()[rival], benchmark.arguments)
    our_time, rival_time = _times(*(side.call(kind.modes[0], wall=True).run for side in sides))
    return _row(label, our_time, rival_time, must, aim)


def compiled_against_eager(mode: Mode) -> Row:
    """What each further layer adds, since torch.compile also has a cost for a graph, whatever is in it."""
    x, calls = torch.randn(64, 256, device="cuda", dtype=torch.float16, requires_grad=True), []
    for depth in (_FEW_LAYERS, _MANY_LAYERS):
        stack = torch.nn.Sequential(*(perfkernels.nn.SwitchBackLinear(256, 256) for _ in range(depth))).to(x)
        for model in (torch.compile(stack, fullgraph=True), stack):
            calls.append(
                Workload(lambda x, *_, model=model: model(x), (x, *stack.parameters())).call(mode).run
            )
    times = _times(*calls)
    compiled, eager = ((times[side + 2] - times[side]) / (_MANY_LAYERS - _FEW_LAYERS) for side in (0, 1))
    return _row(
        f"A small layer's {mode} under `torch.compile`, against the same eagerly", compiled, eager, 1.0, None
    )


def measure_rows() -> list[Row]:
    rows = [against_eager_torch(*target) for target in _TARGETS]
    return [*rows, compiled_against_eager("forward"), compiled_against_eager("step")]


def median_row(rows: Sequence[Row]) -> Row:
    """Of one call's rows from several processes, that with the median ratio. It lists every ratio."""
    ratios = [row["rival_ms"] / row["ours_ms"] for row in rows]
    return rows[ratios.index(statistics.median_low(ratios))] | {"ratios": ratios}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh_processes:
        runs = [fresh_processes.submit(measure_rows).result() for _ in range(_PROCESSES)]
    for rows in zip(*runs, strict=True):
        print(json.dumps(median_row(rows), ensure_ascii=False))
