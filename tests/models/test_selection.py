"""What `convert` takes, what it keeps of a layer, and what a second call does."""

import copy
import warnings

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.nn import AttentionBlock, CompositeMHA, LiteMLA, SwitchBackLinear, SwitchBackMLP
from tests.kernels.support import DEVICE, randn
from tests.models.support import (
    TOKENS,
    convert,
    converted,
    distance,
    forms,
    int8_layers,
    language_model,
    logits,
    mlp,
    prepared,
)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_models_head_is_left_unless_included(tied):
    model = language_model("llama", tie_word_embeddings=tied)
    report = convert(model)
    assert len(report.converted) == 7 and list(report.left) == ["lm_head"] and "include" in str(report)
    assert convert(model, "lm_head").converted == ["lm_head"]


@pytest.mark.parametrize(
    ("name", "rows", "tied"), [("head", 9, False), ("out", 50, False), ("out", 32, True)]
)
def test_a_head_is_known_by_its_name_its_size_or_its_tie(name, rows, tied):
    embedding, head = nn.Embedding(rows, 32), nn.Linear(32, max(rows, 20))
    if tied:
        head.weight = embedding.weight
    report = convert(nn.ModuleDict({"embed": embedding, "body": nn.Linear(32, 50), name: head}))
    assert report.converted == ["body"] and "head" in report.left[name]


@forms
def test_gpt2_converts_and_trains(form):
    original = language_model("gpt2")
    model = copy.deepcopy(original)
    parameters = list(model.parameters())
    assert len(convert(model, **form).converted) == 4 and "SwitchBackConv1D(nf=96" in repr(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for each in (model, original):
        each(TOKENS, labels=TOKENS).loss.backward()
    for ours, theirs in zip(
        model.transformer.h.parameters(), original.transformer.h.parameters(), strict=True
    ):
        assert 0 < distance(ours.grad, theirs.grad) < 0.06
    perfkernels.restore(model)
    assert torch.equal(logits(model), logits(original)) and repr(model) == repr(original)


def test_the_report_gives_the_share_of_the_weights():
    model = language_model("mixtral")
    report = convert(model)
    assert report.int8_share == 4 * 32 * 32 / model.num_parameters() and "2% of the weights" in str(report)
    assert "3-D" in report.left["model.layers.0.mlp.experts"]
    perfkernels.prepare_for_eval(model)
    assert convert(model).int8_share == report.int8_share


@pytest.mark.parametrize("build", [lambda: nn.Linear(32, 32), lambda: nn.MultiheadAttention(32, 2)])
def test_a_layer_keeps_its_own_buffers_parameters_and_attributes(build):
    old = build()
    old.register_buffer("mask", torch.ones(3))
    old.register_buffer("cache", torch.ones(3), persistent=False)
    old.gain, old.child, old.role = nn.Parameter(torch.ones(3)), nn.Identity(), "query"
    model = nn.Sequential(old)
    keys, before = list(model.state_dict()), set(vars(old))
    by_hand = SwitchBackLinear.from_linear if isinstance(old, nn.Linear) else CompositeMHA.from_torch
    for new in (by_hand(old), converted(model, attention=True)[0]):
        assert type(new) is not type(old) and list(nn.Sequential(new).state_dict()) == keys
        assert all(
            getattr(new, name) is getattr(old, name) for name in ("mask", "cache", "gain", "child", "role")
        )
    perfkernels.restore(model)
    assert type(model[0]) is type(old) and set(vars(model[0])) == before


def test_a_layer_keeps_its_loading_hooks():
    model, calls = mlp(), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: calls.append(module))
    converted(model).load_state_dict(model.state_dict())
    assert calls == [model[0]]


def test_filters_take_lists_and_warn_of_what_matches_nothing():
    def eleven():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(11)))

    with pytest.warns(UserWarning, match="exclude='lm_haed' matches no module"):
        convert(eleven(), exclude="lm_haed")
    with pytest.warns(UserWarning, match="include='x'"):
        assert convert(eleven(), include=("2", "x", "[78]")).converted == ["2", "7", "8"]
    with warnings.catch_warnings(action="error"):
        assert list(convert(eleven(), exclude=["1", "3"]).left) == ["1", "3"]
        assert list(convert(eleven(), exclude="1").left) == ["1", "10"]
        assert convert(eleven(), include=[]).converted == []
    with pytest.raises(ValueError, match=r"^exclude "):
        convert(eleven(), exclude=[1])
    with pytest.raises(ValueError, match=r"^weight_gradient "):
        convert(nn.Sequential(), weight_gradient="4-bit")


def test_a_second_call_applies_its_options_and_its_exclusions():
    model, options = converted(mlp()), {"rotate": True, "weight_gradient": "8-bit"}
    weight = model[2].weight
    assert convert(model, **options).updated == ["0", "2"] and "2 were converted already" in str(
        convert(model, **options)
    )
    assert model[0].rotate and model[0].weight_gradient == "8-bit"
    assert convert(model, "0").updated == ["0"] and model[2].rotate and not model[0].rotate
    assert list(convert(model, exclude=["2"]).left) == ["2"]
    assert type(model[2]) is nn.Linear and model[2].weight is weight
    perfkernels.prepare_for_eval(model)
    assert "restore" in convert(model, rotate=True).left["0"] and not model[0].rotate


def test_blocks_take_the_options_and_keep_their_own():
    block = SwitchBackMLP(32, 64, rotate=True, weight_gradient="8-bit")
    assert convert(block).updated == []
    assert [(layer.rotate, layer.weight_gradient) for layer in int8_layers(block)] == [(True, "8-bit")] * 2
    assert len(convert(AttentionBlock(32, 2), rotate=True).updated) == 2


def test_a_weight_that_another_library_manages_is_left_with_a_remedy():
    class Quantized(torch.Tensor):
        pass

    model = mlp()
    model[0].weight = nn.Parameter(model[0].weight.detach().as_subclass(Quantized))
    report = convert(model)
    assert report.converted == ["2"] and "Quantized" in report.left["0"] and "not yet" in report.left["0"]


def test_an_offloaded_model_converts_measures_and_restores():
    accelerate = pytest.importorskip("accelerate")
    original, x = mlp(), randn(5, 32)
    model = accelerate.cpu_offload(copy.deepcopy(original), torch.device(DEVICE))
    assert model[0].weight.is_meta and convert(model).converted == ["0", "2"]
    assert torch.equal(model(x), converted(copy.deepcopy(original))(x))
    assert 0 < perfkernels.measure_error(model, lambda m: m(x)).output < 0.03
    with pytest.raises(ValueError, match="dispatch it afterwards"):
        perfkernels.prepare_for_eval(model)
    perfkernels.restore(model)
    assert torch.equal(model(x), original(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("change", [converted, prepared])
@pytest.mark.parametrize("part", ["layers", "layers.0", "layers.1"])
def test_part_of_an_encoder_converts_under_its_fast_path(part, change):
    original = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
    encoder = copy.deepcopy(original.to(DEVICE).eval())
    x, padding = randn(2, 5, 32), torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    change(encoder.get_submodule(part))
    with torch.no_grad():
        assert (
            1e-4 < distance(*(model(x, src_key_padding_mask=padding) for model in (encoder, original))) < 0.02
        )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_layer_takes_nested_tensors(layout):
    layer, rows = SwitchBackLinear(32, 40, device=DEVICE), randn(5, 32)
    nested = torch.cat(layer(torch.nested.as_nested_tensor(list(rows.split([2, 3])), layout=layout)).unbind())
    dense = layer(rows)
    assert torch.equal(nested, dense)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (nested, dense)))


def test_restore_gives_an_encoder_its_fast_path_back():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1)
    for _ in range(2):
        convert(encoder, attention=True)
    perfkernels.restore(encoder)
    assert encoder.use_nested_tensor and encoder.layers[0].activation_relu_or_gelu == 1
    assert type(encoder.layers[0].self_attn) is nn.MultiheadAttention


def test_losing_a_fused_projection_is_noticed_in_either_order():
    from perfkernels.integrations.diffusers import use_linear_attention
    from tests.kernels.test_diffusers import small_sana

    first, second = small_sana(), converted(small_sana())
    with warnings.catch_warnings(action="error"):
        use_linear_attention(first)
        convert(first, exclude="attn1")
    for step in (
        lambda: convert(first),
        lambda: use_linear_attention(second),
        lambda: convert(LiteMLA(32, 2)),
    ):
        with pytest.warns(UserWarning, match="apart from"):
            step()
