import json

import pytest
import torch

import perfkernels
from tests.kernels.support import DEVICE, randn, run_python
from tests.kernels.test_diffusers import small_sana
from tests.models.support import TOKENS, converted, forms, int8_layers, language_model, logits, prepared

transformers = pytest.importorskip("transformers")


def reloaded(model, folder, kind=None, **options):
    model.save_pretrained(folder)
    return (kind or type(model)).from_pretrained(folder, **options).to(DEVICE)


def assert_same(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    described = [
        [(x.options, x.is_prepared, x.weight.dtype) for x in int8_layers(m)] for m in (loaded, model)
    ]
    assert described[0] == described[1]


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


@forms
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_transformers(tmp_path, name, form):
    model = prepared(language_model(name), **form)
    loaded = reloaded(reloaded(model, tmp_path / "first"), tmp_path / "second")
    assert_same(loaded, model)
    assert torch.equal(logits(loaded), logits(model))


def test_16_bits_shards_a_tied_head_and_mixed_options(tmp_path):
    model = converted(language_model("llama").bfloat16(), include=".", rotate=True, weight_gradient="8-bit")
    perfkernels.convert(model, "mlp", "down_proj", verbose=False)
    perfkernels.prepare_for_eval(model)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    assert_same(loaded, model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 8)


def test_modules_that_are_kept_in_fp32(tmp_path):
    model = prepared(reloaded(language_model("t5"), tmp_path / "floats", dtype=torch.float16), rotate=True)
    assert {layer.weight.dtype for layer in int8_layers(model)} == {torch.float16, torch.float32}
    assert_same(reloaded(model, tmp_path / "int8"), model)


def test_a_model_whose_checkpoints_join_its_layers(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("nomic_bert", vocab_size=48, **sizes)
    model = prepared(transformers.AutoModel.from_config(config).to(DEVICE), rotate=True)
    assert_same(reloaded(model, tmp_path, config=model.config), model)


def test_layers_that_were_prepared_one_by_one(tmp_path):
    model = converted(language_model("llama"), include=".")
    for layer in int8_layers(model):
        layer.prepare_for_eval()
    assert_same(reloaded(model, tmp_path), model)


def test_a_base_model_and_one_with_a_head_load_each_other(tmp_path):
    model = language_model("llama")
    prepared(model.model)
    base = reloaded(model, tmp_path / "whole", transformers.AutoModel)
    assert_same(base, model.model)
    assert_same(reloaded(base, tmp_path / "base", type(model)), model)


def test_a_checkpoint_with_no_codes_is_an_ordinary_one(tmp_path):
    model = converted(language_model("llama"))
    twin = type(model)(model.config)
    model.save_pretrained(tmp_path / "converted")
    restored = reloaded(prepared(twin), tmp_path / "int8")
    perfkernels.restore(restored)
    restored.half().save_pretrained(tmp_path / "restored")
    model.save_pretrained(tmp_path / "twin")
    for name in ("converted", "restored", "twin"):
        assert "perfkernels" not in str(saved_config(tmp_path / name))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda c: c.update(format=2), "upgrade"), (lambda c: c["groups"][0]["layers"].pop(), "lists 6")],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, damage, message):
    prepared(language_model("llama")).save_pretrained(tmp_path)
    config = saved_config(tmp_path)
    damage(config["quantization_config"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(("dtype", "rotate"), [(torch.float32, False), (torch.bfloat16, True)])
def test_diffusers(tmp_path, dtype, rotate):
    model = prepared(reloaded(small_sana(), tmp_path / "floats", torch_dtype=dtype), rotate=rotate)
    loaded = reloaded(reloaded(model, tmp_path / "first", torch_dtype=dtype), tmp_path, torch_dtype=dtype)
    assert_same(loaded, model)
    inputs = randn(2, 4, 6, 6, dtype=dtype), randn(2, 5, 8, dtype=dtype), torch.ones(2, device=DEVICE)
    assert torch.equal(loaded(*inputs).sample, model(*inputs).sample)
    perfkernels.restore(loaded)
    assert not int8_layers(reloaded(loaded.float(), tmp_path)) and "perfkernels" not in str(
        saved_config(tmp_path)
    )


LIBRARIES_FIRST = """
import sys, pytest
from diffusers import SanaTransformer2DModel
from transformers import AutoModelForCausalLM, GPT2LMHeadModel
loads = [
    lambda: AutoModelForCausalLM.from_pretrained(sys.argv[1]),
    lambda: GPT2LMHeadModel.from_pretrained(sys.argv[1], ignore_mismatched_sizes=True),
    lambda: SanaTransformer2DModel.from_pretrained(sys.argv[2]),
]
for load in loads:
    with pytest.raises(ValueError, match="perfkernels"):
        load()
import perfkernels
assert all("is_prepared" in repr(load()) for load in loads)
"""


def test_loading_fails_until_perfkernels_is_imported(tmp_path):
    """The other tests import perfkernels first."""
    reloaded(prepared(language_model("gpt2")), tmp_path / "first").save_pretrained(tmp_path / "gpt2")
    prepared(small_sana()).save_pretrained(tmp_path / "sana")
    run_python("-c", LIBRARIES_FIRST, tmp_path / "gpt2", tmp_path / "sana")
