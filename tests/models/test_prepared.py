"""A prepared layer's weight, its checkpoints, and the way back."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.nn import SwitchBackLinear, SwitchBackMLP
from tests.kernels.support import COMPILE_BACKEND, DEVICE, randn
from tests.models.support import FORMS, converted, distance, forms, language_model, logits, mlp, prepared


@forms
def test_preparing_keeps_the_outputs_and_no_floats(form):
    model, x = converted(mlp(), **form), randn(5, 32)
    y, values, old = model(x), model[2].weight.detach().clone(), weakref.ref(model[2].weight)
    expected = y.detach()
    del y
    with torch.inference_mode():
        perfkernels.prepare_for_eval(model)
    assert torch.equal(model(x), expected) and old() is None and not list(model[2].parameters())
    weight = model[2].weight
    assert (weight.shape, weight.dtype, weight.device) == (values.shape, values.dtype, values.device)
    assert type(weight.dequantize()) is torch.Tensor and 0 < distance(weight.dequantize(), values) < 0.01
    model(x.requires_grad_()).sum().backward()
    assert model.half()[2].weight.dtype == torch.float16 and model[2].state_W.dtype == torch.float32


def test_a_prepared_model_is_freed_without_the_garbage_collector():
    model = prepared(mlp())
    codes = weakref.ref(model[0].W_int8)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_as_its_dequantized_values(mode):
    weight, x = prepared(mlp(), rotate=True)[0].weight, randn(5, 32)
    values = weight.dequantize()
    with mode():
        for read in (
            lambda w: nn.functional.linear(x, w),
            lambda w: w.data.t()[3:, 1] * 2,
            lambda w: torch.cat(w.chunk(2)[::-1]),
            lambda w: w.half().cpu(),
            lambda w: torch.tensor(w.tolist()),
            copy.deepcopy,
        ):
            assert torch.equal(read(weight), read(values))


@forms
def test_writing_to_the_weight_changes_the_layer(form):
    original = converted(mlp(), **form)
    model, new, x = copy.deepcopy(original), randn(40, 32), randn(5, 32)
    perfkernels.prepare_for_eval(model)
    for each in (model, original):
        each[0].weight.data = new.clone()
    assert torch.equal(model(x), original(x))
    model[0].weight[:20].zero_()
    model[0].weight *= 2
    new[:20] = 0
    assert model[0].is_prepared and distance(model[0].weight.dequantize(), 2 * new) < 0.02
    for refused in (lambda w: w.requires_grad_(), nn.Parameter, lambda w: w.t_()):
        with pytest.raises(RuntimeError, match="prepared"):
            refused(model[0].weight)


@forms
def test_a_change_far_under_one_code_is_kept_on_average(form):
    layer = SwitchBackLinear(256, 256, device=DEVICE, **form)
    layer.prepare_for_eval()
    before, change = layer.dequantize(), 5e-5 * randn(256, 256)
    layer.weight.data += change
    assert 0.9 < ((layer.dequantize() - before) * change).sum() / change.square().sum() < 1.1
    assert distance(layer.dequantize(), before + change) < 0.005


@forms
def test_a_new_weight_is_used_or_refused(form):
    model, other, x = prepared(mlp(), **form), converted(mlp(), **form), randn(5, 32)
    for refused in (randn(32, 40), None, model[0].weight):
        with pytest.raises(TypeError, match=r"nn\.Parameter"):
            model[2].weight = refused
    model[2].weight = other[2].weight
    assert list(model[2].state_dict()) == ["weight"] and model[2].weight is other[2].weight
    assert torch.equal(model[2](model[:2](x)), other[2](model[:2](x)))


def test_a_tied_weight_stays_tied():
    model = prepared(language_model("llama"), include=".")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@forms
def test_restore(form):
    original, x = mlp(), randn(5, 32)
    original[2].requires_grad_(False)
    model = converted(copy.deepcopy(original), **form)
    parameters = list(map(id, model.parameters()))
    perfkernels.restore(model)
    assert torch.equal(model(x), original(x)) and list(map(id, model.parameters())) == parameters
    perfkernels.restore(prepared(model, **form))
    assert repr(model) == repr(original) and distance(model(x), original(x)) < 0.02
    flags = [[(name, p.requires_grad) for name, p in m.named_parameters()] for m in (model, original)]
    assert flags[0] == flags[1] and list(model.state_dict()) == list(original.state_dict())


def test_a_layer_that_was_built_as_int8_stays_so():
    block = SwitchBackMLP(32, 64)
    perfkernels.prepare_for_eval(block)
    perfkernels.restore(block)
    assert type(block.linear1) is SwitchBackLinear and block.linear1.weight.requires_grad


def test_bad_arguments():
    with pytest.raises(ValueError, match="convert"):
        perfkernels.prepare_for_eval(mlp())
    for function in (perfkernels.prepare_for_eval, perfkernels.restore):
        with pytest.raises(TypeError, match=r"^model "):
            function({})


def test_training_warns_unless_the_weights_were_frozen_on_purpose():
    x = randn(5, 32).requires_grad_()
    with pytest.warns(UserWarning, match="restore"):
        prepared(mlp()).train()
    with pytest.warns(UserWarning, match="restore"):
        prepared(mlp().train())(x)
    with pytest.warns(UserWarning, match="stop training"):
        converted(mlp()).load_state_dict(prepared(mlp()).state_dict())
    with warnings.catch_warnings(action="error"):
        prepared(mlp())(x)
        prepared(mlp()).requires_grad_(False).train()(x)
        converted(mlp()).requires_grad_(False).load_state_dict(prepared(mlp()).state_dict())


@forms
@pytest.mark.filterwarnings("ignore:the checkpoint was prepared")
def test_either_form_loads_into_either_form(form):
    source, x = converted(mlp(), **form), randn(5, 32)
    y, plain = source(x), source.state_dict()
    perfkernels.prepare_for_eval(source)
    for state in (plain, source.state_dict()):
        for change in (converted, prepared):
            model = change(mlp(), **form)
            model.load_state_dict(state)
            assert torch.equal(model(x), y)
    for other in FORMS.values():
        if other != form:
            with pytest.raises(RuntimeError, match="rotate and vector_wise"):
                prepared(mlp(), **other).load_state_dict(source.state_dict(), strict=False)
    torch.save(source, stream := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(x), y)


@forms
@pytest.mark.parametrize("assign", [False, True])
def test_scales_stay_in_fp32_when_a_model_is_prepared_on_meta_and_cast(form, assign):
    source, x = prepared(mlp().bfloat16(), **form), randn(5, 32, dtype=torch.bfloat16)
    model = prepared(mlp().to("meta"), **form).bfloat16()
    (model if assign else model.to_empty(device=DEVICE)).load_state_dict(source.state_dict(), assign=assign)
    assert model[2].state_W.dtype == torch.float32 and model[2].weight.dtype == torch.bfloat16
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("change", [converted, prepared])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_accelerate_loads_a_prepared_checkpoint(tmp_path, change, file):
    accelerate, safetensors = pytest.importorskip("accelerate"), pytest.importorskip("safetensors.torch")
    source, x = prepared(mlp(), rotate=True), randn(5, 32)
    (torch.save if file.endswith("bin") else safetensors.save_file)(source.state_dict(), tmp_path / file)
    model = change(mlp().to("meta"), rotate=True)
    model = accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), device_map={"": DEVICE})
    assert torch.equal(model(x), source(x))


def test_t5_reads_its_prepared_weights():
    model = converted(language_model("t5").bfloat16(), rotate=True)
    expected = logits(model)
    perfkernels.prepare_for_eval(model)
    assert torch.equal(logits(model), expected)


def test_code_that_reads_a_prepared_weight_compiles_whole():
    layer, x = prepared(mlp(), rotate=True)[2], randn(5, 40, dtype=torch.float16)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend=COMPILE_BACKEND
    )
    torch.testing.assert_close(compiled(x), layer(x.float()))
