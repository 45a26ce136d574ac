"""Whole models: their checks, their traces by module, their causes, and their table."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from perftrack import ModelBenchmark, Shape
from perftrack.asv_plugin import worker_calls
from perftrack.commands.bench import models as bench_models
from perftrack.commands.bench.options import make_plan
from perftrack.errors import PerftrackError, ToleranceError
from perftrack.judge.causes import causes_of, kernel_changes
from perftrack.measure.kernel_sum import KernelSumTimer, own_seconds
from perftrack.measure.module_trace import attribute
from perftrack.measure.records import Kernel
from perftrack.measure.timers import Call, make_timer, take_samples
from perftrack.store.sidefile import Series, series_from, to_json
from perftrack.suite.model_peers import wide_layers
from perftrack.worker.serve import StaleProcessError
from tests.tracker.toy import Toy

SHAPE = Shape(rows=16, width=32, small=True)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).sin())


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return {"states": x.tanh()}


def declared(change=lambda model: None, **members):
    class Tiny(ModelBenchmark):
        shapes = [SHAPE]
        modes = ("step", "forward")

        def model(self, width):
            return Net(width)

        def inputs(self, rows, width):
            return {"x": self.randn(rows, width)}

        def optimize(self, model):
            return change(model)

        def peers(self):
            return {"eager": super().peers()["eager"]}

    return type("Tiny", (Tiny,), members)


def opened(change=lambda model: None, mode="step", **members):
    benchmark = declared(change, **members)()
    benchmark.mode = mode
    benchmark.setup(SHAPE)
    return benchmark


def on_output(function):
    def change(model):
        model.register_forward_hook(lambda _, inputs, output: {"states": function(output["states"])})

    return change


def test_the_error_is_that_of_the_output_against_eager():
    assert opened().track_error(SHAPE) == 0
    assert opened(on_output(lambda y: y * 1.03125)).track_error(SHAPE) == pytest.approx(0.03125, rel=0.05)


def test_training_is_under_autocast_and_inference_has_narrow_parameters():
    step, forward = opened().ours, opened(mode="forward").ours
    assert step.model.training and not forward.model.training
    assert [next(form.model.parameters()).dtype for form in (step, forward)] == [
        torch.float32,
        torch.bfloat16,
    ]
    output, gradients = step.call()
    assert output.dtype == torch.bfloat16 and len(gradients) == 12
    assert not forward.call()[0].requires_grad


def remembering(model):
    first = []
    on_output(lambda y: first.append(y.detach()) or y - y.detach() + first[0])(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (on_output(lambda y: y * 1.2), "wrong result: the relative RMS error of the output is 0.2"),
        (on_output(lambda y: y * torch.nan), "the output is inf"),
        (on_output(lambda y: 2 * y - y.detach()), "of the gradients is 1,"),
        (lambda model: model.blocks[1].up.bias.requires_grad_(False), "blocks.1.up.bias gets no gradient"),
        (remembering, "wrong result after timing"),
    ],
)
def test_a_wrong_model_gets_no_time(change, message):
    with pytest.raises(ToleranceError, match=message):
        opened(change).samples(wall=True, count=4)


def test_padding_may_hold_anything():
    def mask(self, inputs):
        return torch.arange(16, device=inputs["x"].device)[:, None] != 3

    spoil = on_output(lambda y: y.index_fill(0, torch.tensor([3], device=y.device), torch.nan))
    assert len(opened(spoil, output_mask=mask).samples(wall=True, count=None)) == 5
    with pytest.raises(ToleranceError):
        opened(spoil).peak()


def test_a_missing_library_skips_with_its_name():
    with pytest.raises(NotImplementedError, match="no_such_models does not import here"):
        opened(model=lambda self: self.library("no_such_models"))


def test_a_model_that_nothing_optimizes_has_no_error_and_says_so():
    plain = declared(optimize=ModelBenchmark.optimize)
    assert plain.track_error is None and plain.time_step.unchecked == ["result"]
    with pytest.raises(PerftrackError, match='must be "step", "forward" or both'):
        declared(modes=("backward",))


def test_the_trace_names_the_module_of_every_kernel_in_both_passes():
    stock = nn.Module.__call__
    trace = opened().trace()
    assert nn.Module.__call__ is stock
    places = {(kernel.module, kernel.backward) for kernel in trace}
    modules = ("blocks.*.up", "blocks.*.down", "blocks.*", "")
    assert places == {(module, backward) for module in modules for backward in (False, True)}
    sines = [(k.module, k.backward, k.count) for k in trace if "::sin" in k.name or "sin_kernel" in k.name]
    assert sines == [("blocks.*", False, 3)]
    assert [k.module for k in trace if "::cos" in k.name or "cos_kernel" in k.name] == ["blocks.*"]


def test_device_events_go_to_the_module_that_launched_them():
    def event(category, name, start, length, **arguments):
        arguments = {key.replace("_", " "): value for key, value in arguments.items()}
        return {"cat": category, "name": name, "ts": start, "dur": length, "args": arguments}

    events = [
        event("user_annotation", "module:", 0, 50),
        event("user_annotation", "module:norm", 1, 9),
        event("cpu_op", "aten::view", 2, 1, Sequence_number=7),
        event("cuda_driver", "cuLaunchKernelEx", 5, 1, correlation=1),
        event("user_annotation", "module:mlp", 20, 9),
        event("cpu_op", "aten::mm", 21, 5, Sequence_number=7, External_id=3),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 60, 9, Sequence_number=7),
        event("cuda_runtime", "cudaLaunchKernel", 62, 1, correlation=3),
        event("gpu_user_annotation", "module:norm", 100, 10),
        event("kernel", "norm", 100, 10, correlation=1),
        event("kernel", "gemm", 108, 22, correlation=2, External_id=3),
        event("kernel", "gemm", 140, 40, correlation=3),
    ]
    found = [
        (k.name, k.module, k.backward, round(1e6 * k.seconds)) for k in attribute(events[::-1], gpu=True)
    ]
    assert found == [("norm", "norm", False, 10), ("gemm", "mlp", False, 20), ("gemm", "mlp", True, 40)]


def test_kernels_that_overlap_count_once():
    events = [{"ts": start, "dur": length} for start, length in ((5, 10), (7, 2), (12, 8), (30, 1))]
    assert own_seconds(events) == pytest.approx([10e-6, 0, 5e-6, 1e-6])


BEFORE = [
    Kernel("matmul", 8, 1000e-6, registers=128, module="blocks.*.mlp", backward=False),
    Kernel("norm", 8, 200e-6, module="blocks.*.norm", backward=False),
    Kernel("add", 1, 10e-6, module="", backward=False),
]


def test_a_cause_names_modules_and_their_kernels_in_microseconds():
    after = [
        replace(BEFORE[0], seconds=1100e-6, registers=168),
        Kernel("quantize", 8, 300e-6, module="blocks.*.mlp", backward=True),
        replace(BEFORE[1], seconds=150e-6),
        replace(BEFORE[2], seconds=13e-6),
    ]
    assert kernel_changes(BEFORE, after) == [
        "all kernels: +353 µs (1210 → 1563 µs), launches 17 → 25",
        "blocks.*.mlp: +400 µs (1000 → 1400 µs), from quantize +300 µs (new); "
        "matmul +100 µs (registers 128 → 168)",
        "blocks.*.norm: -50 µs (200 → 150 µs), from norm -50 µs",
        "other modules: +3 µs",
    ]


def test_times_alone_blame_no_commit_but_are_shown():
    after = [replace(BEFORE[0], seconds=1200e-6), *BEFORE[1:]]
    assert kernel_changes(BEFORE, after) == []
    assert causes_of(BEFORE, after, wall=True)[2].startswith("blocks.*.mlp: +200 µs")


def test_a_process_that_has_profiled_measures_no_wall_time(monkeypatch):
    monkeypatch.setattr(worker_calls, "has_profiled", lambda: True)
    for method in ("time_wall_step-0", "track_value"):
        with pytest.raises(StaleProcessError, match="the profiler"):
            worker_calls.series.open("benchmarks", f"suite.Net.{method}", checked=False)
        with pytest.raises(StaleProcessError, match="the profiler"):
            worker_calls.peers("benchmarks", [f"suite.Net.{method}"])


def test_a_models_fields_are_stored():
    series = Series("run", "ok", kernels=BEFORE, peer_kernels={"compiled": BEFORE[:1]}, timer="kernel sum")
    assert series_from(json.loads(json.dumps(to_json(series)))) == series


def test_fp8_takes_the_layers_with_many_features_and_rows():
    benchmark = declared()()
    for rows, width, count in ((1024, 1024, 2), (16, 1024, 0), (1024, 32, 0)):
        benchmark.mode, benchmark.dtype = "forward", torch.float32
        benchmark.model = lambda width: nn.Sequential(Block(width))
        benchmark.setup(Shape(rows=rows, width=width, small=True))
        benchmark.case.inputs = tuple(benchmark.case.inputs.values())
        assert len(wide_layers(benchmark, benchmark.ours.model)) == count


def test_the_table_has_the_best_peer_over_our_better_form():
    seconds = {"ours": 0.08, "ours_compiled": 0.05, "eager": 0.1, "compiled": 0.075}
    row = bench_models.ModelRow("Net", {"batch": 8}, "bfloat16", "step", 5, seconds)
    row.peak_bytes = {"ours": 4, "ours_compiled": 3, "compiled": 4}
    row.errors = {"ours_compiled": {"output": 0.0123}}
    lines = list(bench_models.table_lines([row, replace(row, failure="wrong")]))
    assert lines[1].startswith("| model | work | eager | compiled | ours | ours compiled | speed-up |")
    assert lines[3:] == ["| Net | step, batch=8 | 100 ms | 75 ms | 80 ms | 50 ms | 1.50× | 0.75 | 1.2% |"]


def bench_row(cls, *arguments):
    row = bench_models.ModelRow("Tiny", dict(SHAPE), "bfloat16", "step", 1)
    return bench_models.measure_row(cls(), row, make_plan([cls], "models", arguments))


def test_a_row_that_is_wrong_keeps_its_times_and_fails():
    row = bench_row(declared(on_output(lambda y: y * 1.2)))
    assert row.seconds.keys() == {"ours", "eager"} and "ours: the relative RMS error" in row.failure
    with pytest.raises(PerftrackError, match="Unknown peer 'quick'"):
        bench_row(declared(), "peers=quick")


SUITE = """
import torch
from perftrack import ModelBenchmark, Shape, require

class Encoder(ModelBenchmark):
    shapes = [Shape(batch=2, small=True)]
    dtype = torch.float32

    def model(self):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        return torch.nn.TransformerEncoder(layer, 2)

    def inputs(self, batch):
        return (self.randn(batch, 8, 16),)

    def optimize(self, model):
        require("toy", "tune")(model)

    def peers(self):
        return {name: peer for name, peer in super().peers().items() if name != "compiled"}
"""
SLOWER = """
import torch

def tune(model):
    for layer in model.layers:
        layer.linear1.register_forward_hook(lambda *_: torch.ones(10**6).cumsum(0).numel() and None)
"""


def test_a_model_is_tracked_explained_and_benched(tmp_path):
    toy = Toy(tmp_path, SUITE)
    toy.write("toy/__init__.py", "def tune(model): pass")
    toy.commit()
    toy.write("toy/__init__.py", SLOWER)
    head = toy.commit()
    log = toy.asv("run", "ALL", "--show-stderr")
    assert "in a new process" not in log
    assert log.index("Encoder.time_wall_step") < log.index("Encoder.peakmem_step")

    suite = json.loads((toy.path / "results/benchmarks.json").read_text())
    assert suite["suite.Encoder.time_step"]["subject"] == "model"
    values, series = toy.values(head), toy.details(head)["series"]
    assert values["suite.Encoder.track_error(batch=2)"] == 0
    assert values["suite.Encoder.peakmem_step(batch=2)"] > 8 * 10**6
    timed = series["suite.Encoder.time_step(batch=2)"]
    assert timed["unsupported_peers"].keys() == {"fp8"} and timed["peers"].keys() == {"eager"}
    assert "layers.*.self_attn" in {kernel["module"] for kernel in timed["peer_kernels"]["eager"]}

    text = toy.perftrack("explain", "HEAD~", "HEAD", "--bench", "time_step", "--perfetto", "trace.json")
    assert "layers.*.linear1: +" in text and "aten::cumsum +" in text
    events = json.loads((toy.path / "trace.json").read_text())["traceEvents"]
    sides = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert {event["tid"] for event in events if event["name"] == "aten::cumsum"} == {sides["HEAD"]}
    for category in ("module", "kernel"):
        slices = [event for event in events if event.get("cat") == category and event["tid"] == sides["HEAD"]]
        ends = [0, *(event["ts"] + event["dur"] for event in slices)]
        assert [event["ts"] for event in slices] == pytest.approx(ends[:-1])
        assert ends[-1] == pytest.approx(1e6 * sum(kernel["seconds"] for kernel in timed["kernels"]))
    assert sides.keys() == {"HEAD~", "HEAD"}

    text = toy.perftrack("bench", "models", "batch=3", "repeat=1", "--jsonl", "out.jsonl")
    record = json.loads((toy.path / "out.jsonl").read_text())
    assert record["speedup"] == pytest.approx(record["eager_ms"] / record["ours_ms"])
    assert "| Encoder | step, batch=3 |" in text


@pytest.mark.gpu
def test_the_sum_of_kernels_is_the_device_time_less_the_gaps():
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    queued = min(take_samples(make_timer(Call(lambda: x @ x @ x)), 5))
    summed = min(take_samples(KernelSumTimer(Call(lambda: (x @ x @ x)[0, 0].item())), 5))
    assert summed == pytest.approx(queued, rel=0.2)


@pytest.mark.gpu
def test_the_default_peers_are_measured_and_traced_on_a_card():
    benchmark = declared(peers=ModelBenchmark.peers)()
    (fields,) = benchmark.measure_peers(SHAPE, [("time_step", "step")])
    assert fields["peers"].keys() == {"eager", "compiled"}
    ((fastest, trace),) = fields["peer_kernels"].items()
    assert sum(kernel.seconds for kernel in trace) == pytest.approx(fields["peers"][fastest], rel=0.5)
    assert {kernel.backward for kernel in trace if kernel.module.startswith("blocks.*")} == {False, True}
