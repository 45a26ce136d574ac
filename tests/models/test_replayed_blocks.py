"""An accelerated block costs the host little: it is replayed, and as one step where it can be."""

from unittest import mock

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.models import attention, execution, flow, fusing, inference
from perfkernels.switchback import chain, passes
from tests.models.accelerated import HALF, INT8, in_the_interpreter, infer, pair, step
from tests.models.families import WIDTH, noise
from tests.models.support import distance, int8_layers

pytestmark = pytest.mark.usefixtures("small_layers_gain")


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def test_a_replayed_step_of_the_kernels_is_right_and_keeps_a_retained_graph(monkeypatch):
    """In the interpreter, where there is no GPU. It is the only path on which the backward works in place."""
    plain, fast = (model.to(HALF).layers[0] for model in pair("torch pre-norm"))
    recordings = in_the_interpreter(monkeypatch)
    x, dy = noise(plain, 2, 4, 1, WIDTH)

    def gradients(layer, y, **options):
        return torch.autograd.grad(y, list(layer.parameters()), dy, **options)

    y = fast(x)
    first = gradients(fast, y, retain_graph=True)
    torch.testing.assert_close(gradients(fast, y), first, rtol=0, atol=0)
    torch.testing.assert_close(gradients(fast, fast(x)), first, rtol=0, atol=0)
    assert recordings and all(recording for _, recording in recordings)
    with mock.patch.object(chain, "_backward", side_effect=AssertionError("not replayed")):
        torch.testing.assert_close(gradients(fast, fast(x)), first, rtol=0, atol=0)
    assert max(map(distance, first, gradients(plain, plain(x)))) < INT8


@pytest.mark.parametrize("int8", [False, on_a_gpu(True)])
@pytest.mark.parametrize(
    "name",
    ["torch causal", *map(on_a_gpu, ("bert", "dit", "clip", "sana", "timm"))],
)
def test_inference_replays_a_whole_block_and_follows_its_changes(name, int8, monkeypatch):
    fast = pair(name, int8=int8)[1]
    in_the_interpreter(monkeypatch)
    monkeypatch.setattr(execution, "_run_steps", steps := mock.Mock(wraps=execution._run_steps))

    def new_weights():
        for parameter in fast.parameters():
            parameter.data.mul_(1.1)

    def new_eps():
        for module in fast.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = 0.5

    results = [infer(fast, name)]
    for change in (new_weights, new_eps, *[lambda: perfkernels.prepare_for_eval(fast)] * int8):
        change()
        for _ in range(2):
            infer(fast, name)
        steps.reset_mock()
        results.append(infer(fast, name))
        assert not steps.called
        with mock.patch.object(inference, "_can_replay", return_value=False):
            assert torch.equal(results[-1], infer(fast, name))
    assert not torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])


def one_block(name, monkeypatch, **options):
    model = pair(name, **options)[1].eval()
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and fusing.is_fused(module[0]):
            del module[1:]
    monkeypatch.setattr(attention, "_is_hopper", lambda _: True)
    return model


def chains_of_a_step(model, name, steps=1):
    """How many it has. They must give the bits of a step whose attention runs between two chains."""
    with mock.patch.object(attention, "launches_directly", return_value=False):
        expected = step(model, name, autocast=True)
    for _ in range(steps):
        with mock.patch.object(flow, "run_chain", wraps=flow.run_chain) as chains:
            torch.testing.assert_close(step(model, name, autocast=True), expected, rtol=0, atol=0)
    return chains.call_count


@pytest.mark.parametrize(
    ("name", "weight_gradient"),
    [
        ("bert", "16-bit"),
        on_a_gpu("bert", "8-bit"),
        on_a_gpu("dit", "8-bit"),
        on_a_gpu("clip", "16-bit"),
        on_a_gpu("timm", "16-bit"),
    ],
)
def test_a_training_block_is_one_replay_each_way(name, weight_gradient, monkeypatch):
    model = one_block(name, monkeypatch, weight_gradient=weight_gradient)
    in_the_interpreter(monkeypatch)
    assert chains_of_a_step(model, name, steps=2) == 1
    with mock.patch.object(passes, "mix") as forward, mock.patch.object(passes, "mix_backward") as backward:
        step(model, name, autocast=True)
    assert not forward.called and not backward.called


@pytest.mark.parametrize(("floats", "chains"), [("query", 1), ("attention.output", 2), ("attention", 2)])
def test_attention_may_start_or_end_a_chain(floats, chains, monkeypatch):
    model = one_block("bert", monkeypatch)
    for name, layer in model.named_modules():
        if floats in name and layer in int8_layers(model):
            layer.fewest_rows = 1000
    in_the_interpreter(monkeypatch)
    assert chains_of_a_step(model, "bert") == chains


@pytest.mark.parametrize("trained", ["embeddings", "value.bias", "attention.output.dense.weight"])
def test_any_part_of_a_block_may_be_frozen(trained, monkeypatch):
    model = one_block("bert", monkeypatch)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    in_the_interpreter(monkeypatch)
    assert chains_of_a_step(model, "bert") == 1
