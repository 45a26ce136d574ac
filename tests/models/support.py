"""Tiny random models of each library."""

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.nn.int8_layer import Int8Layer
from tests.kernels.support import DEVICE

FORMS = {"global": {}, "vector-wise": {"vector_wise_quantization": True}, "rotated": {"rotate": True}}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
TOKENS = torch.arange(12, device=DEVICE).view(2, 6) * 3 + 2


def convert(model, *filters, **options):
    return perfkernels.convert(model, *filters, **{"min_features": 16, "verbose": False} | options)


def converted(model, **options):
    assert convert(model, **options).converted
    return model


def prepared(model, **options):
    perfkernels.prepare_for_eval(converted(model, **options))
    return model


def int8_layers(model):
    return [module for module in model.modules() if isinstance(module, Int8Layer)]


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def mlp():
    """Its hidden width is no multiple of the rotation's block."""
    layers = nn.Linear(32, 40), nn.LayerNorm(40), nn.Linear(40, 32, bias=False)
    return nn.Sequential(*layers).to(DEVICE).eval()


def language_model(name, **changes):
    transformers = pytest.importorskip("transformers")
    llama = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {
        "llama": llama | {"tie_word_embeddings": True},
        "mixtral": llama | {"num_key_value_heads": 2, "intermediate_size": 256},
        "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16},
        "t5": {"d_model": 32, "d_ff": 40, "d_kv": 16, "num_heads": 2, "num_layers": 1},
    }[name]
    tokens = {"vocab_size": 48, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes | tokens | changes)
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config).to(DEVICE).eval()


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **decoder).logits
