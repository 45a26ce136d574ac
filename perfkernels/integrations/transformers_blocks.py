"""The blocks and the encoders of Hugging Face transformers that `accelerate` knows."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perfkernels._runtime import compat_libraries
from perfkernels.models.forms import (
    Arguments,
    Attention,
    Block,
    Branch,
    Call,
    Description,
    Family,
    Mlp,
    RmsNorm,
    Stack,
    TextModel,
    activation_of,
    active,
    example_mask,
)
from perfkernels.models.packing import Packing

PACKAGE = "transformers"
ATTENTION = "perfkernels"
"""Our name in transformers' attention interface."""
POSITIONS = "perfkernels_position_ids"
"""The keyword under which a model's `position_ids` reach our attention, where its own code drops them."""
# Models pass these down to their blocks, whose results do not depend on them.
_UNUSED = {"use_cache", "output_hidden_states", "return_dict", "num_items_in_batch"}
_UNUSED |= {"max_length_q", "max_length_k", "seq_idx"}
# Our attention reads these, and SDPA's only the first.
_FOR_ATTENTION = ("is_causal", "position_ids", POSITIONS, "cu_seq_lens_q", "cu_seq_lens_k")
_ARGUMENTS = frozenset({"hidden_states", "attention_mask", *_FOR_ATTENTION, *_UNUSED})
_TEXT_ARGUMENTS = _ARGUMENTS | {"input_ids", "inputs_embeds", "token_type_ids"}
_CACHES = ("cache", "past_key_values")


def _bert(block: Any) -> Block:
    inner, first, second = block.attention.self, block.attention.output, block.output
    attention = _attention(inner, (inner.query, inner.key, inner.value), first.dense)
    mlp = Mlp(
        (block.intermediate.dense,), activation_of(block.intermediate.intermediate_act_fn), second.dense
    )
    return Block(
        (
            Branch(first.LayerNorm, attention, active(first.dropout)),
            Branch(second.LayerNorm, mlp, active(second.dropout)),
        ),
        post_norm=True,
    )


def _distilbert(block: Any) -> Block:
    inner, ffn = block.attention, block.ffn
    attention = _attention(inner, (inner.q_lin, inner.k_lin, inner.v_lin), inner.out_lin)
    mlp = Mlp((ffn.lin1,), activation_of(ffn.activation), ffn.lin2)
    branches = (
        Branch(block.sa_layer_norm, attention),
        Branch(block.output_layer_norm, mlp, active(ffn.dropout)),
    )
    return Block(branches, post_norm=True)


def _vit(block: Any) -> Block:
    after = active(block.dropout)
    attention = Branch(block.layernorm_before, _projected(block.attention), after)
    return Block((attention, Branch(block.layernorm_after, _mlp(block.mlp), after)))


def _clip(block: Any) -> Block:
    attention = Branch(block.layer_norm1, _projected(block.self_attn))
    return Block((attention, Branch(block.layer_norm2, _mlp(block.mlp))))


def _dinov2(block: Any) -> Block:
    after = first_after = active(block.drop_path)
    if hasattr(block.attention, "output"):  # as in version 5.17
        inner, output = block.attention.attention, block.attention.output
        attention = _attention(inner, (inner.query, inner.key, inner.value), output.dense)
        first_after = active(output.dropout) + after
    else:
        attention = _projected(block.attention)
    return Block(
        (
            Branch(block.norm1, attention, first_after, block.layer_scale1.lambda1),
            Branch(block.norm2, _mlp(block.mlp), after, block.layer_scale2.lambda1),
        )
    )


def _llama(block: Any) -> Block:
    attention = Branch(block.input_layernorm, _projected(block.self_attn))
    return Block((attention, Branch(block.post_attention_layernorm, _mlp(block.mlp))))


def _first(module: Any, *names: str) -> Any:
    """Families and versions have several names for one thing."""
    for name in names[:-1]:
        if hasattr(module, name):
            return getattr(module, name)
    return getattr(module, names[-1])


def _projected(inner: Any) -> Attention:
    return _attention(inner, (inner.q_proj, inner.k_proj, inner.v_proj), _first(inner, "o_proj", "out_proj"))


def _attention(inner: Any, inputs: tuple[Any, ...], output: Any) -> Attention:
    dropout = _first(inner, "dropout", "attention_dropout", "dropout_prob") if inner.training else 0.0
    sizes = _first(inner, "attention_head_size", "head_dim"), _first(inner, "scaling", "scale")
    return Attention(inputs, output, *sizes, dropout.p if isinstance(dropout, nn.Dropout) else dropout)


def _mlp(mlp: Any) -> Mlp:
    if hasattr(mlp, "fc1"):
        return Mlp((mlp.fc1,), activation_of(_first(mlp, "activation_fn", "activation")), mlp.fc2)
    if hasattr(mlp, "gate_proj"):
        return Mlp((mlp.gate_proj, mlp.up_proj), activation_of(mlp.act_fn), mlp.down_proj, gated=True)
    return Mlp((mlp.weights_in,), "silu", mlp.weights_out, gated=True)


def _inner_attention(block: Any) -> Any:
    inner = _first(block, "attention", "self_attn")
    return inner if hasattr(inner, "config") else _first(inner, "self", "attention")


def _implementation(block: Any) -> str:
    return compat_libraries.attention_implementation(_inner_attention(block).config)


def _refusal(block: Any) -> str | None:
    if _implementation(block) not in ("sdpa", ATTENTION):
        return f'its attn_implementation is neither "sdpa" nor "{ATTENTION}"'
    if getattr(getattr(block, "ffn", block), "chunk_size_feed_forward", 0):
        return "it runs its MLP in chunks"
    return None


def _bind(block: Any, arguments: Arguments) -> Call | None:
    inner, mask = _inner_attention(block), arguments.get("attention_mask")
    causal = mask is None and bool(arguments.get("is_causal", inner.is_causal))
    cache, remember = arguments.get(_CACHES[0], arguments.get(_CACHES[1])), None
    if cache is not None:
        if type(cache).__name__ != "DynamicCache" or cache.get_seq_length(inner.layer_idx):
            return None
        remember = functools.partial(_remember, cache, inner.layer_idx)
    x, angles = arguments["hidden_states"], arguments.get("position_embeddings")
    if compat_libraries.attention_implementation(inner.config) != ATTENTION or isinstance(mask, Packing):
        return Call(x, mask, causal, angles, remember)
    options = {name: arguments.get(name) for name in _FOR_ATTENTION}
    return Call(x, None, False, angles, remember, attend=functools.partial(_attend, inner, mask, options))


def _attend(inner: Any, mask: Any, options: Arguments, attention: Attention, *qkv: Tensor) -> Tensor:
    from perfkernels.integrations import transformers_attention  # which imports transformers

    arguments: Any = inner, *qkv, mask, attention.dropout, attention.scale
    return transformers_attention.attention(*arguments, **options, deterministic=False)[0]


def _remember(cache: Any, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return cache.update(k, v, layer)


def _examples(block: Any, x: Tensor) -> list[dict[str, Any]]:
    plain = {"hidden_states": x, "attention_mask": None}
    if "attention_mask" not in inspect.signature(block.forward).parameters:
        return [{"hidden_states": x}]
    causal = [plain | {"is_causal": True}] if type(block).__name__ == "CLIPEncoderLayer" else []
    return [plain, plain | {"attention_mask": example_mask(x)}, *causal]


def _decoder_examples(block: Any, x: Tensor) -> list[dict[str, Any]]:
    """The last call reads what the one before it has cached."""
    angles = torch.randn(2, *x.shape[:2], block.self_attn.head_dim)
    name = next(name for name in _CACHES if name in inspect.signature(block.forward).parameters)
    cache = {name: sys.modules["transformers.cache_utils"].DynamicCache()}
    plain = {"hidden_states": x, "attention_mask": None, "position_embeddings": tuple(angles)}
    next_token = {"hidden_states": x[:, :1], "position_embeddings": tuple(angles[:, :, :1])}
    return [plain, plain | {"attention_mask": example_mask(x)} | cache, plain | next_token | cache]


def _padding(encoder: Any, arguments: Arguments) -> tuple[Tensor, Tensor] | None:
    mask = arguments.get("attention_mask")
    if len(encoder.layer) and _implementation(encoder.layer[0]) == ATTENTION:
        from perfkernels.integrations.transformers_attention import padding_alone

        mask = padding_alone(mask, arguments)
    return (arguments["hidden_states"], mask) if isinstance(mask, Tensor) else None


def _run(
    encoder: Any, forward: Callable[..., Any], arguments: Arguments, rows: Tensor, packing: Packing
) -> Any:
    recorded = compat_libraries.recorded_hidden_states()
    start = len(recorded)
    output = forward(encoder, **{**arguments, "hidden_states": rows, "attention_mask": packing})
    output.last_hidden_state = packing.unpack(output.last_hidden_state[0])
    recorded[start:] = [None if state is None else packing.unpack(state[0]) for state in recorded[start:]]
    return output


def _text_padding(model: Any, args: Sequence[Any], kwargs: Arguments) -> Tensor | None:
    given = {name: value for name, value in kwargs.items() if value is not None and value is not False}
    tokens = args[0] if args else given.get("input_ids", given.get("inputs_embeds"))
    mask = given.get("attention_mask")
    if type(mask) is not Tensor or type(tokens) is not Tensor or len(args) > 1:
        return None
    if compat_libraries.attention_implementation(model.config) != "sdpa" or given.keys() - _TEXT_ARGUMENTS:
        return None
    fits = mask.ndim == 2 and mask.shape == tokens.shape[:2] and mask.device == tokens.device
    return mask if fits and not getattr(model.config, "is_decoder", False) else None


def _text_model(encoder: str) -> TextModel:
    return TextModel(encoder, _text_padding, lambda model: model.config.hidden_size)


def _family(describe: Callable[[Any], Block]) -> Family:
    return Family(describe, _bind, _ARGUMENTS, _examples, _refusal)


_DECODER = Family(_llama, _bind, _ARGUMENTS | {"position_embeddings", *_CACHES}, _decoder_examples, _refusal)
_ENCODER = Stack(
    "layer",
    _padding,
    _run,
    _ARGUMENTS,
    lambda _, x, is_token: {"hidden_states": x, "attention_mask": is_token[:, None, None]},
)
CLASSES: dict[str, Description] = {
    **dict.fromkeys(("BertLayer", "RobertaLayer", "XLMRobertaLayer"), _family(_bert)),
    "TransformerBlock": _family(_distilbert),
    **dict.fromkeys(("BertEncoder", "RobertaEncoder", "XLMRobertaEncoder", "Transformer"), _ENCODER),
    "ViTLayer": _family(_vit),
    **dict.fromkeys(("CLIPEncoderLayer", "SiglipEncoderLayer"), _family(_clip)),
    "Dinov2Layer": _family(_dinov2),
    **dict.fromkeys(("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer"), _DECODER),
    **dict.fromkeys(
        ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm"), RmsNorm(lambda norm: norm.variance_epsilon)
    ),
}
TEXT_MODELS = {
    **dict.fromkeys(("BertModel", "RobertaModel", "XLMRobertaModel"), _text_model("encoder")),
    "DistilBertModel": _text_model("transformer"),
}
PATCHES = {
    **dict.fromkeys(("ViTPatchEmbeddings", "Dinov2PatchEmbeddings"), "projection"),
    **dict.fromkeys(("CLIPVisionEmbeddings", "SiglipVisionEmbeddings"), "patch_embedding"),
}
