"""Starts a padding mask on its way to the host before a text model runs its embeddings.

The library would wait for the device after them, and build a mask of tokens × tokens. The device would then
idle until the encoder had checked its blocks, read that mask and launched the first block.
"""

from typing import Any

import torch
from torch import nn

from perfkernels._runtime import compat, compat_libraries
from perfkernels.models import fusing, verification
from perfkernels.models.forms import TextModel
from perfkernels.models.libraries import TEXT_MODELS
from perfkernels.models.packing import prefetched


def set_prefetching(model: nn.Module) -> None:
    """On in each text model within it whose encoder drops its padding, and otherwise off."""
    for module in model.modules():
        compat_libraries.remove_pre_hook(module, prefetch_mask)
        if (text := _description(module)) and not verification.text_model_mismatch(module, text):
            module.register_forward_pre_hook(prefetch_mask, with_kwargs=True)


def _description(model: nn.Module) -> TextModel | None:
    """None for a subclass, whose own code may read the mask."""
    text = TEXT_MODELS.get(fusing.key_of(type(model)))
    return text if text and fusing.runs_fused(getattr(model, text.encoder, model)) else None


def prefetch_mask(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The new mask is right for the library's encoder too, should that run after all. Pickles name this."""
    if torch.compiler.is_compiling() or compat.is_exporting() or not (text := _description(model)):
        return None
    encoder, mask = getattr(model, text.encoder), text.padding(model, args, kwargs)
    if mask is None or not (mask.is_cuda or mask.is_cpu):
        return None
    if compat_libraries.is_observed(encoder) or compat_libraries.is_compiled_in_place(encoder):
        return None
    if compat_libraries.is_observed(model, allows=prefetch_mask):
        return None
    if not fusing.can_pack(encoder, mask, mask.numel() * text.width(model)):
        return None
    return args, {**kwargs, text.mask: prefetched(mask.bool())}
