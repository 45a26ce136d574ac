"""ReLU linear attention for the Sana models of Hugging Face diffusers."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from perfkernels._runtime.backend import is_plain
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels.linear_attention.layer import lite_mla
from perfkernels.linear_attention.ops import WIDEST_HEAD, relu_linear_attention, runs_kernels
from perfkernels.linear_attention.reference import clip
from perfkernels.models.libraries import FUSED_LAYERS
from perfkernels.nn.int8_layer import Int8Layer


def use_linear_attention(model: nn.Module) -> int:
    """Replaces every `SanaLinearAttnProcessor2_0` in `model`, and returns how many there were."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, such as pipeline.transformer, not {type(model).__name__}")
    try:
        from diffusers.models.attention_processor import SanaLinearAttnProcessor2_0
    except ModuleNotFoundError as error:
        if error.name != "diffusers":
            raise
        raise ImportError(
            "this needs diffusers: pip install 'perfkernels[diffusers]'", name="diffusers"
        ) from error
    layers: list[Any] = [
        module
        for module in model.modules()
        if type(getattr(module, "processor", None)) is SanaLinearAttnProcessor2_0
    ]
    for layer in layers:
        layer.set_processor(LinearAttnProcessor())
    if any(isinstance(linear, Int8Layer) for layer in layers for linear in _fusable_layers(layer)):
        warnings.warn(
            "the attention's projections are int8, so they run apart from linear attention. To fuse them "
            'with it, convert with exclude="attn1"',
            stacklevel=2,
        )
    return len(layers)


class LinearAttnProcessor:
    """Computes what `SanaLinearAttnProcessor2_0` does. Like it, it ignores `attention_mask`."""

    def __init__(self, eps: float = 1e-15) -> None:
        check_eps(eps)
        self.eps = float(eps)

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        check_tensor("hidden_states", hidden_states)
        check_rank("hidden_states", hidden_states, 3, 3)
        inputs, (proj, dropout) = (attn.to_q, attn.to_k, attn.to_v), attn.to_out
        if (
            encoder_hidden_states is None
            and runs_kernels(hidden_states)
            and _fuses(attn, hidden_states.shape[2])
        ):
            weight = torch.cat([layer.weight for layer in inputs])
            bias = None if attn.to_q.bias is None else torch.cat([layer.bias for layer in inputs])
            return lite_mla(hidden_states, weight, bias, proj.weight, proj.bias, attn.heads, self.eps)

        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        q, k, v = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
        q = q if attn.norm_q is None else attn.norm_q(q)
        k = k if attn.norm_k is None else attn.norm_k(k)
        # A norm that was kept in fp32 widens its output.
        q, k, v = (part.to(v.dtype).unflatten(2, (attn.heads, -1)) for part in (q, k, v))
        mixed = relu_linear_attention(q, k, v, self.eps).flatten(2)
        del q, k, v
        return clip(dropout(proj(mixed)))


def _fuses(attn: Any, width: int) -> bool:
    """Whether the layer is four plain square projections, with nothing between them."""
    proj, dropout = attn.to_out
    layers = attn.to_q, attn.to_k, attn.to_v, proj
    return (
        attn.norm_q is None
        and attn.norm_k is None
        and width <= WIDEST_HEAD * attn.heads
        and all(is_plain(layer, nn.Linear) and layer.weight.shape == (width, width) for layer in layers)
        and (attn.to_q.bias is None) == (attn.to_k.bias is None) == (attn.to_v.bias is None)
        and is_plain(dropout, nn.Dropout)
        and not (dropout.training and dropout.p > 0)
    )


def _fusable_layers(attn: Any) -> list[nn.Module]:
    ours = isinstance(getattr(attn, "processor", None), LinearAttnProcessor)
    if not ours or attn.norm_q is not None or attn.norm_k is not None:
        return []
    return [attn.to_q, attn.to_k, attn.to_v, attn.to_out[0]]


FUSED_LAYERS.append(_fusable_layers)
