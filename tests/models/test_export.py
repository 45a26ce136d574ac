from functools import partial

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels import nn as ours
from tests.kernels.support import DEVICE, randn
from tests.models.support import converted, distance, mlp, prepared


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mha = ours.CompositeMHA(32, 2, batch_first=True)

    def forward(self, x):
        return self.mha(x, x, x, key_padding_mask=x[..., 0] > 1)[0]


class Modulated(nn.Module):
    def forward(self, x):
        return perfkernels.layer_norm_modulate(x, x[:, 0], x[:, 1])


LAYERS = {
    "LayerNorm": partial(ours.LayerNorm, 32),
    "GELU": partial(ours.GELU, "tanh"),
    "modulate": Modulated,
    "CompositeMHA": SelfAttention,
    "SwitchBackLinear": partial(ours.SwitchBackLinear, 32, 40),
    "SwitchBackMLP": partial(ours.SwitchBackMLP, 32, 40),
    "AttentionBlock": partial(ours.AttentionBlock, 32, 2, use_sdpa=False),
    "prepared": lambda: prepared(nn.Sequential(nn.Linear(32, 40), nn.Linear(40, 32)), rotate=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("dynamo", "names"), [(False, [name for name in LAYERS if name != "modulate"]), (True, list(LAYERS))]
)
def test_onnxruntime_agrees_at_other_sizes(tmp_path, dynamo, names):
    """An export takes seconds for any model, so it gets all the layers at once."""
    onnxruntime, path = pytest.importorskip("onnxruntime"), tmp_path / "model.onnx"

    class SideBySide(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model = SideBySide(LAYERS[name]() for name in names).to(DEVICE).eval()
    model(example := randn(2, 8, 32))  # a plan of an earlier call must not hide the export
    axes = {0: "batch", 1: "tokens"}
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(model, (example,), path, input_names=["x"], opset_version=18, dynamo=dynamo, **sizes)
    session, x = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), randn(3, 11, 32)
    for name, actual, expected in zip(
        names, session.run(None, {"x": x.cpu().numpy()}), model(x), strict=True
    ):
        assert distance(torch.from_numpy(actual), expected.cpu()) < 3e-3, name


class Residual(nn.Sequential):
    def forward(self, x):
        return x + self[0](x)


@pytest.mark.parametrize(
    ("build", "strict"),
    [
        (lambda: converted(mlp()), False),
        (lambda: converted(mlp()), True),
        (lambda: prepared(mlp(), rotate=True), False),
        (partial(ours.SwitchBackMLP, 32, 40), False),
        (partial(ours.AttentionBlock, 32, 2), True),
        pytest.param(partial(ours.LiteMLA, 32, 1), True, marks=pytest.mark.gpu),
    ],
)
def test_an_exported_int8_model_runs_and_refuses_a_backward(build, strict):
    model, x = Residual(build()).to(DEVICE).eval(), randn(2, 5, 32)
    y = torch.export.export(model, (x,), strict=strict).module()(x.requires_grad_())
    torch.testing.assert_close(y, model(x))
    with pytest.raises(RuntimeError, match=r"torch\.export drops the backward"):
        torch.autograd.grad(y.sum(), x)


def test_an_exported_float_layer_has_its_gradient():
    model, x = nn.Sequential(ours.LayerNorm(32), ours.GELU()).to(DEVICE), randn(5, 32).requires_grad_()
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), x) for m in (exported, model)))
