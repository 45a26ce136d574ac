"""A derivative that the kernels lack is refused, by whatever route it is asked for."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import perfkernels
from perfkernels import nn as ours
from perfkernels._runtime import backend
from tests.kernels.support import DEVICE, randn

LAYERS = {
    "LayerNorm": partial(ours.LayerNorm, 16),
    "GELU": ours.GELU,
    "SwitchBackLinear": partial(ours.SwitchBackLinear, 16, 16),
    "SwitchBackMLP": partial(ours.SwitchBackMLP, 16, 16),
    "LiteMLA": partial(ours.LiteMLA, 16, 1, use_bias=True),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def with_the_kernels(seeded_and_outside_the_interpreter, monkeypatch):
    """The float layers' references have every derivative."""
    monkeypatch.setattr(backend, "TRITON_ON_CPU", backend.INTERPRETER_IS_ON)


@each_layer
def test_a_gradient_penalty_is_refused_for_every_tensor(build):
    layer, x = build().to(DEVICE), randn(1, 2, 16).requires_grad_()
    (dx,) = grad(layer(x).sum(), x, create_graph=True)
    assert torch.equal(dx, *grad(layer(x).sum(), x))
    for tensor in (x, *layer.parameters()):
        with pytest.raises(RuntimeError, match="second derivative"):
            grad(dx.square().sum() + tensor.sum(), tensor, retain_graph=True)


@pytest.mark.parametrize("build", [LAYERS["LayerNorm"], partial(LAYERS["SwitchBackMLP"], mem_efficient=True)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_is_refused_for_activations_and_for_the_layers_around(build, checkpointed):
    layer, before, after = (m.to(DEVICE) for m in (build(), nn.Linear(16, 16), nn.Linear(16, 1)))
    hidden = before(randn(2, 16))
    run = partial(checkpoint, layer, use_reentrant=False) if checkpointed else layer
    for tensor in (hidden, before.weight, after.weight):
        with pytest.raises(RuntimeError, match="second derivative"):
            (dhidden,) = grad(after(run(hidden) + hidden.square()).sum(), hidden, create_graph=True)
            grad(dhidden.square().sum(), tensor)


@each_layer
def test_forward_mode_is_refused(build):
    layer, x = build().to(DEVICE).requires_grad_(False), randn(1, 2, 16)
    layer(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward.mode"):
        layer(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.skipif(not backend.INTERPRETER_IS_ON, reason="concerns Triton's interpreter")
def test_the_interpreter_refuses_bf16():
    x = randn(2, 16, dtype=torch.bfloat16)
    codes, state = perfkernels.quantize_rowwise(x.float())
    for call in (
        lambda: perfkernels.gelu(x),
        lambda: perfkernels.layer_norm(x.float(), x[0]),
        lambda: perfkernels.dequantize_rowwise(codes, state, torch.bfloat16),
    ):
        with pytest.raises(TypeError, match="TRITON_INTERPRET"):
            call()
