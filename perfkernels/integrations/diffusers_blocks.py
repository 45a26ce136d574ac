"""The blocks of DiT, PixArt and Sana in Hugging Face diffusers, for `accelerate`."""

import functools
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime import compat_libraries
from perfkernels.models.forms import (
    Arguments,
    Attention,
    Block,
    Branch,
    Call,
    Family,
    Mlp,
    Stack,
    active,
)

PACKAGE = "diffusers"
_SOFTMAX = ("AttnProcessor2_0", "SanaAttnProcessor2_0")
_LINEAR = ("SanaLinearAttnProcessor2_0", "LinearAttnProcessor")
_ARGUMENTS = frozenset(
    {"hidden_states", "attention_mask", "encoder_hidden_states", "encoder_attention_mask", "timestep"}
)


def _basic(block: Any) -> Block:
    gelu, dropout, output, *after = block.ff.net
    kind = "gelu_tanh" if gelu.approximate == "tanh" else "gelu"
    mlp = Mlp((gelu.proj,), kind, output, inner=active(dropout))
    first, last = (block.norm1.norm, block.norm3) if _is_dit(block) else (block.norm1, block.norm2)
    return Block((_attention(block.attn1, first), *_cross(block), Branch(last, mlp, active(*after))))


def _sana(block: Any) -> Block:
    mlp = Mlp((block.ff.conv_inverted,), "silu", block.ff.conv_point, convolution=block.ff.conv_depth)
    return Block((_attention(block.attn1, block.norm1), *_cross(block), Branch(block.norm2, mlp)))


def _is_dit(block: Any) -> bool:
    return getattr(block, "norm_type", None) == "ada_norm_zero"


def _cross(block: Any) -> list[Branch]:
    return [] if block.attn2 is None else [_attention(block.attn2, None, is_cross=True)]


def _attention(attn: Any, norm: Any, is_cross: bool = False) -> Branch:
    processor = type(attn.processor).__name__
    attention = Attention(
        (attn.to_q, attn.to_k, attn.to_v),
        attn.to_out[0],
        attn.inner_dim // attn.heads,
        norms=(attn.norm_q, attn.norm_k),
        norms_span_heads=processor != "AttnProcessor2_0",
        linear_eps=getattr(attn.processor, "eps", 1e-15) if processor in _LINEAR else None,
    )
    return Branch(norm, attention, active(attn.to_out[1]), is_cross=is_cross)


def _refusal(block: Any) -> str | None:
    for attn in (block.attn1, block.attn2):
        if attn is not None and type(attn.processor).__name__ not in _SOFTMAX + _LINEAR:
            return f"its attention runs {type(attn.processor).__name__}"
    return None


def _basic_refusal(block: Any) -> str | None:
    if block.norm_type not in ("ada_norm_zero", "ada_norm_single"):
        return f"its norm_type is {block.norm_type}"
    return "it runs its MLP in chunks" if compat_libraries.chunks_feed_forward(block) else _refusal(block)


def _bind(block: Any, arguments: Arguments) -> Call | None:
    x, context = arguments["hidden_states"], arguments.get("encoder_hidden_states")
    mask, context_mask = arguments.get("attention_mask"), arguments.get("encoder_attention_mask")
    grid = (arguments["height"], arguments["width"]) if "height" in arguments else None
    if arguments.get("cross_attention_kwargs") or not _fits(mask, x) or not _fits(context_mask, context):
        return None
    return Call(
        x,
        None if mask is None else mask[:, None],
        modulation=functools.partial(_modulation, block, x, arguments),
        context=context,
        context_mask=None if context_mask is None else context_mask[:, None],
        grid=grid,
    )


def _fits(mask: Tensor | None, keys: Tensor | None) -> bool:
    """diffusers pads a shorter mask, and takes one for each head too."""
    return mask is None or (keys is not None and mask.shape == (keys.shape[0], 1, keys.shape[1]))


def _modulation(block: Any, x: Tensor, arguments: Arguments) -> Tensor:
    if not _is_dit(block):
        return block.scale_shift_table + arguments["timestep"].reshape(x.shape[0], 6, -1)
    norm = block.norm1
    embedding = norm.emb(arguments["timestep"], arguments.get("class_labels"), hidden_dtype=x.dtype)
    return norm.linear(norm.silu(embedding)).unflatten(1, (6, -1)).expand(x.shape[0], -1, -1)


def _examples(block: Any, x: Tensor) -> list[dict[str, Any]]:
    batch, tokens, dim = x.shape
    plain: dict[str, Any] = {"hidden_states": x, "timestep": torch.randn(batch, 6 * dim)}
    masks = {"attention_mask": torch.randn(batch, 1, tokens)}
    if _is_dit(block):
        plain |= {"timestep": torch.arange(batch) + 3, "class_labels": torch.zeros(batch, dtype=torch.long)}
    if hasattr(block.ff, "conv_depth"):
        plain |= {"height": 2, "width": tokens // 2}
    if block.attn2 is not None:
        plain["encoder_hidden_states"] = torch.randn(batch, 5, block.attn2.cross_attention_dim)
        masks["encoder_attention_mask"] = torch.randn(batch, 1, 5)
    return [plain, plain | masks]


_BASIC_ARGUMENTS = _ARGUMENTS | {"class_labels", "cross_attention_kwargs", "added_cond_kwargs"}
CLASSES: dict[str, Family | Stack] = {
    "BasicTransformerBlock": Family(_basic, _bind, _BASIC_ARGUMENTS, _examples, _basic_refusal),
    "SanaTransformerBlock": Family(
        _sana, _bind, _ARGUMENTS | {"height", "width"}, _examples, _refusal, gains_early=True
    ),
}
PATCHES = {"PatchEmbed": "proj"}
