"""A call with known layouts is replayed, and gives what a first call would."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import perfkernels
from perfkernels import nn
from perfkernels._runtime import replay
from perfkernels._runtime.plans import clear_plans
from perfkernels._runtime.recorder import record
from perfkernels._runtime.replay import PLAIN_CALLS, replayed
from perfkernels.switchback import linear, steps
from perftrack.measure.memory import peak_bytes
from perftrack.measure.timers import Call
from tests.kernels import support
from tests.kernels.support import COMPILE_BACKEND, DEVICE, randn

LAYERS = {
    "linear": lambda: nn.SwitchBackLinear(32, 64),
    "odd widths": lambda: nn.SwitchBackLinear(32, 21, vector_wise_quantization=True, mem_efficient=True),
    "rotated": lambda: nn.SwitchBackLinear(32, 64, rotate=True, weight_gradient="8-bit"),
    "mlp": lambda: nn.SwitchBackMLP(32, 64),
    "attention": lambda: nn.AttentionBlock(32, 2, use_sdpa=False),
    "lite_mla": lambda: nn.LiteMLA(32, 2),
    "layer_norm": lambda: nn.LayerNorm(32),
}


def make(name="linear"):
    return LAYERS[name]().to(DEVICE, torch.float16)


def new_input():
    return randn(2, 4, 32, dtype=torch.float16)


def step(layer, x):
    return support.step(layer, [x], module=layer)


def until_replayed(call):
    for _ in range(PLAIN_CALLS + 1):
        call()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def plain_step(layer, x):
    """A dispatch mode keeps every call from being replayed."""
    with FlopCounterMode(display=False), mock.patch("torch.utils.module_tracker.register_multi_grad_hook"):
        return step(layer, x)


@pytest.fixture(autouse=True)
def no_plans():
    clear_plans()


@pytest.fixture
def replayed_linear():
    layer = make()
    until_replayed(lambda: step(layer, new_input()))
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_a_replay_gives_a_first_calls_bits_on_new_values(name, monkeypatch):
    layer, x, recorded = make(name), new_input(), []
    monkeypatch.setattr(replay, "record", lambda *call: recorded.append(record(*call)) or recorded[-1])
    expected = step(layer, x)
    for _ in range(PLAIN_CALLS):
        step(layer, new_input())
    assert recorded and all(recording for _, recording in recorded)
    assert_equal(step(layer, x), expected)


def all_gather(layer):
    """As FSDP does: it frees the storage, fills a new one, and leaves the version counter as it was."""
    storage, values = layer.weight.untyped_storage(), torch.randn_like(layer.weight)
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    layer.weight.data.copy_(values)


def optimizer_step(layer):
    layer(new_input().requires_grad_()).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()


def test_a_replay_follows_every_change_of_the_weight(replayed_linear):
    layer, x = replayed_linear, new_input()
    for change in (
        optimizer_step,
        all_gather,
        lambda layer: layer.weight.data.mul_(-2),
        lambda layer: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
        lambda layer: layer.load_state_dict(make().state_dict()),
    ):
        with mock.patch.object(steps, "project", side_effect=AssertionError("not replayed")):
            before = step(layer, x)[0]
            change(layer)
            after = step(layer, x)
        assert not torch.equal(after[0], before)
        assert_equal(after, plain_step(layer, x))


def test_other_layouts_and_settings_do_not_take_the_replay(replayed_linear):
    layer, x = replayed_linear, new_input()
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    assert_equal(step(layer, unaligned), plain_step(layer, x))
    assert_equal(step(layer, x.transpose(0, 1).contiguous().transpose(0, 1)), plain_step(layer, x))
    layer.weight.requires_grad_(False)
    until_replayed(lambda: step(layer, x))
    layer.weight.requires_grad_(True)
    layer.bias.requires_grad_(False)
    assert_equal(step(layer, x), plain_step(layer, x))
    with torch.autocast(DEVICE, torch.float16):
        until_replayed(lambda: layer(x.float()))
    with pytest.raises(TypeError, match="autocast is off"):
        layer(x.float())


def test_an_ops_replays_keep_their_own_settings_and_autograd_mode():
    x, weight = randn(4, 32).requires_grad_(), randn(32)
    for _ in range(PLAIN_CALLS + 2):
        for eps in (1e-5, 1.0):
            expected = torch.nn.functional.layer_norm(x, (32,), weight, None, eps)
            with torch.no_grad():
                inferred = perfkernels.layer_norm(x, weight, None, eps)
            trained = perfkernels.layer_norm(x, weight, None, eps)
            assert not inferred.requires_grad
            torch.testing.assert_close((inferred, trained), (expected, expected))
            torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (trained, expected)))


def test_a_replayed_output_can_be_changed_in_place(replayed_linear):
    replayed_linear(new_input().requires_grad_()).relu_().sum().backward()
    assert replayed_linear.weight.grad.any()


def test_a_call_that_reads_values_or_other_tensors_is_never_replayed():
    outside = [randn(4, 32)]
    reads_value = replayed(lambda x: perfkernels.gelu(x) * x[0, 0].item())
    reads_outside = replayed(lambda x: perfkernels.gelu(x) + outside[0])
    for _ in range(PLAIN_CALLS + 2):
        x, outside[0] = randn(4, 32), randn(4, 32)
        assert_equal(reads_value(x), perfkernels.gelu(x) * x[0, 0].item())
        assert_equal(reads_outside(x), perfkernels.gelu(x) + outside[0])


def test_arguments_that_overlap_while_recording_may_be_apart_later():
    second_rows = replayed(lambda a, b: perfkernels.gelu(b[1:2]))
    rows = randn(5, 32)
    until_replayed(lambda: second_rows(rows[:4], rows[1:]))
    a, b = randn(4, 32), randn(4, 32)
    assert_equal(second_rows(a, b), perfkernels.gelu(b[1:2]))


def test_compiled_code_replays_too(replayed_linear):
    compiled, x = torch.compile(replayed_linear, fullgraph=True, backend=COMPILE_BACKEND), new_input()

    def calls():
        with torch.no_grad():
            inferred = compiled(x)
        return inferred, *step(compiled, x)

    until_replayed(calls)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = calls()
    expected = plain_step(replayed_linear, x)
    assert_equal(results, (expected[0], *expected))
    assert [event.name for event in profile.events() if event.name.startswith("perfkernels::")] == []


@pytest.mark.parametrize("case", ["odd widths", "rotated", "autocast", "prepared", "large"])
def test_a_compiled_layer_saves_what_an_eager_one_does(case, monkeypatch):
    layer, x = make(case if case in LAYERS else "rotated" if case == "prepared" else "linear"), new_input()
    if case == "prepared":
        layer.eval().prepare_for_eval()
    monkeypatch.setattr(linear, "_FEWEST_PRODUCTS_TO_TRACE", 1 if case == "large" else 2**35)
    torch.compiler.reset()
    with torch.autocast(DEVICE, torch.float16, enabled=case == "autocast"):
        x = x.float() if case == "autocast" else x
        assert_equal(step(torch.compile(layer, fullgraph=True, backend="aot_eager"), x), step(layer, x))


@pytest.mark.gpu
def test_a_replay_takes_the_callers_stream_and_thread(replayed_linear):
    x, values, stream = new_input().requires_grad_(), new_input(), torch.cuda.Stream()
    expected = plain_step(replayed_linear, values)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        x.data.copy_(values)
        y = replayed_linear(x)
    stream.synchronize()
    assert_equal(y, expected[0])
    with ThreadPoolExecutor(1) as thread:
        assert_equal(thread.submit(replayed_linear, x).result(), expected[0])


@pytest.mark.gpu
def test_a_captured_replay_follows_the_weight(replayed_linear):
    graph, x = torch.cuda.CUDAGraph(), new_input()
    with torch.cuda.graph(graph):
        captured = step(replayed_linear, x)
    replayed_linear.load_state_dict(make().state_dict())
    graph.replay()
    assert_equal(captured, plain_step(replayed_linear, x))


@pytest.mark.gpu
def test_training_under_reduce_overhead_replays_cuda_graphs_and_matches_eager():
    eager = torch.nn.Sequential(make("mlp"), make("layer_norm"), make())
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    run_graph = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=run_graph) as replays:
        for _ in range(5):
            x = new_input()
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(step(compiled, x), step(eager, x), rtol=2e-3, atol=1e-3)
            for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
                theirs.data.copy_(ours.data.mul_(0.9))
    assert replays.call_count >= 6


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_replay_has_a_plain_calls_peak(name):
    layer, x = make(name), randn(1, 64, 32, dtype=torch.float16)
    call = Call(lambda: step(layer, x))
    plain = peak_bytes(call)  # of the second call
    until_replayed(call)
    assert 0 < peak_bytes(call) <= 1.01 * plain
