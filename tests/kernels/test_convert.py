import copy

import pytest
import torch
from torch import nn

from perfkernels import convert
from perfkernels.nn import SwitchBackLinear
from perfkernels.nn.composite_mha import CompositeMHA
from tests.kernels.support import DEVICE, randn


def test_parameters_are_shared_and_ties_and_flags_kept(capsys):
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(40, 32), "a": shared, "b": shared, "head": nn.Linear(32, 40, False)}
    )
    model.head.weight = model.embed.weight
    shared.bias.requires_grad_(False)
    model.half().eval()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    report = convert(model, ".", min_features=32, mem_efficient=True)
    assert report.converted == ["a", "b", "head"] and "converted 3 of 3" in capsys.readouterr().out
    assert model.a is model.b and type(model.a) is SwitchBackLinear and model.a.mem_efficient
    assert model.head.weight is model.embed.weight and not model.a.training and not model.a.bias.requires_grad
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys
    assert convert(model, min_features=32).converted == []


def test_what_is_left_and_why():
    class Gated(nn.Linear):
        pass

    with torch.device("meta"):
        layers = {name: nn.Linear(1024, 1024) for name in ("big", "hooked", "double", "head", "other")}
        model = nn.ModuleDict({f"{k}_layer": v for k, v in layers.items()})
        model.update({"small_layer": nn.Linear(4096, 10), "gated_layer": Gated(1024, 1024)})
    model.hooked_layer.register_forward_hook(print)
    model.double_layer.double()
    report = convert(model, include=lambda name: name != "other_layer", exclude="^head", verbose=False)
    assert report.converted == ["big_layer"]
    reasons = {"hooked": "hooks", "double": "float64", "head": "name", "other": "name", "small": "too small"}
    for name, reason in (reasons | {"gated": "subclass"}).items():
        assert reason in report.left[f"{name}_layer"] and reason in str(report)


def test_a_transformer_encoder_really_runs_the_new_layers(monkeypatch):
    encoder = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).to(DEVICE).eval()
    )
    x, padding = randn(2, 5, 32), torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=DEVICE)
    expected = encoder(x, src_key_padding_mask=padding)
    convert(encoder, min_features=1)
    calls, forward = [], SwitchBackLinear.forward
    monkeypatch.setattr(SwitchBackLinear, "forward", lambda self, x: calls.append(self) or forward(self, x))
    with torch.no_grad():
        actual = encoder(x, src_key_padding_mask=padding)
    assert len(calls) == 2
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.fixture
def attention_calls(monkeypatch):
    """Whether each call's query was nested. A hook would itself turn off torch's fused path."""
    calls, forward = [], CompositeMHA.forward

    def recording(self, query, *args, **kwargs):
        calls.append(query.is_nested)
        return forward(self, query, *args, **kwargs)

    monkeypatch.setattr(CompositeMHA, "forward", recording)
    return calls


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])
def test_a_transformer_encoder_really_runs_our_attention(training, attention_calls):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    original = nn.TransformerEncoder(layer, 2).to(DEVICE).train(training)
    encoder = copy.deepcopy(original)
    report = convert(encoder, linear=False, attention=True)
    assert report.converted == ["layers.0.self_attn", "layers.1.self_attn"] and not report.left
    x, padding = randn(2, 5, 32), torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=DEVICE)
    with torch.set_grad_enabled(training):
        for mask in (padding, padding.flip(1), None):
            outputs = [model(x, src_key_padding_mask=mask) for model in (encoder, original)]
            torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert attention_calls == [not training] * 2 + [False] * 4


def test_a_whole_transformer_with_both_kinds_of_layer(attention_calls):
    model = nn.Transformer(32, 2, 1, 1, 64, batch_first=True).to(DEVICE).eval()
    inputs = randn(2, 5, 32), randn(2, 4, 32), None, model.generate_square_subsequent_mask(4, DEVICE)
    expected = model(*inputs)
    assert len(convert(model, attention=True, min_features=1).converted) == 7
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs), expected, atol=0.05, rtol=0)
    assert len(attention_calls) == 3


def test_attention_is_left_unless_asked_for_and_supported():
    model = nn.ModuleDict(
        {"a": nn.MultiheadAttention(8, 2), "b": nn.MultiheadAttention(8, 2, add_bias_kv=True)}
    )
    assert convert(model).converted == []
    report = convert(model, attention=True)
    assert report.converted == ["a"] and "add_bias_kv" in report.left["b"]
    assert convert(model, attention=True).converted == []


def test_bad_arguments():
    with pytest.raises(ValueError, match="from_torch"):
        convert(nn.MultiheadAttention(4, 2), attention=True)
    with pytest.raises(ValueError, match="from_linear"):
        convert(nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"^exclude "):
        convert(nn.Sequential(), exclude="(")
    with pytest.raises(TypeError, match=r"^model "):
        convert({})
