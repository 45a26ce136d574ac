import copy

import pytest
import torch

from perfkernels.integrations.diffusers import LinearAttnProcessor, use_linear_attention
from tests.kernels.support import DEVICE, randn, run_python

diffusers = pytest.importorskip("diffusers")


def small_sana(qk_norm=None, bias=False):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "cross_attention_dim": 64,
        "caption_channels": 8,
    }
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
    model = diffusers.SanaTransformer2DModel(
        4, 4, num_layers=2, sample_size=6, qk_norm=qk_norm, attention_bias=bias, **sizes, **cross
    )
    return model.to(DEVICE)


def both(model):
    ours = copy.deepcopy(model)
    assert use_linear_attention(ours) == 2
    return ours, model


@pytest.mark.parametrize("qk_norm, bias", [(None, False), (None, True), ("rms_norm_across_heads", False)])
def test_outputs_and_gradients_agree(qk_norm, bias):
    latents, caption, dy = randn(2, 4, 6, 6).requires_grad_(), randn(2, 5, 8), randn(2, 4, 6, 6)

    def step(model):
        out = model(latents, caption, torch.tensor([3.0, 500.0], device=DEVICE)).sample
        return out, *torch.autograd.grad(out, [latents, *model.parameters()], dy)

    with torch.backends.cudnn.flags(enabled=False):  # its TF32 would magnify the last bits
        ours, theirs = map(step, both(small_sana(qk_norm, bias)))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_only_linear_attention_is_replaced_and_only_once():
    ours, original = both(small_sana())
    for name, processor in ours.attn_processors.items():
        assert type(processor) is (
            LinearAttnProcessor if "attn1" in name else type(original.attn_processors[name])
        )
    assert use_linear_attention(ours) == 0 and list(ours.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("change", ["none", "hook", "context", "dropout", "overflow"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_layer_agrees_in_fp16(change):
    x = randn(2, 256 if DEVICE == "cuda" else 20, 64, dtype=torch.float16) + 1
    context = randn(2, 7, 64, dtype=torch.float16) if change == "context" else None
    outputs = []
    for model in both(small_sana()):
        attention = model.transformer_blocks[0].attn1.half()
        if change == "hook":
            attention.to_v.register_forward_hook(lambda module, arguments, out: -out)
        elif change == "dropout":
            attention.to_out[1].p = 1.0
        elif change == "overflow":
            attention.to_v.weight.data.fill_(1)
            attention.to_out[0].weight.data.fill_(1000)
        outputs.append(attention(x, context))
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=2e-3)


def test_a_pipeline_is_refused():
    with pytest.raises(TypeError, match=r"pipeline\.transformer"):
        use_linear_attention(object())


def test_diffusers_is_optional():
    script = """
import sys, torch
class Absent:
    def find_spec(self, name, *_):
        if name == "diffusers":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
from perfkernels.integrations.diffusers import use_linear_attention
try:
    use_linear_attention(torch.nn.Identity())
except ImportError as error:
    print(error)
"""
    assert "pip install" in run_python("-c", script)
