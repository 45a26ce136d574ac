"""A model's `position_ids`: where they start a sequence, and hooks that pass them on or refuse them."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import PreTrainedModel

from perfkernels._runtime import compat_libraries
from perfkernels.integrations.transformers_blocks import ATTENTION as NAME
from perfkernels.integrations.transformers_blocks import POSITIONS
from perfkernels.integrations.transformers_mask import can_wait

# In a config, as a kind of layer or as the name of a setting.
_MIXES_TOKENS = re.compile(r"linear_attention|mamba|recurrent|(^|_)conv(1d)?($|_)|trigram_input")
_MAKES_ITS_OWN_MASK = ("layoutlm", "doge")


def restarts(positions: Tensor, is_token: Tensor | None) -> Tensor:
    """Where a position falls, or is its row's lowest again. Those of padding are arbitrary."""
    is_token = torch.ones_like(positions, dtype=torch.bool) if is_token is None else is_token
    lowest = positions.where(is_token, positions.amax()).amin(1, keepdim=True)
    falls = (positions < positions.roll(1, 1)) & is_token.roll(1, 1)
    return (falls | (positions == lowest)) & is_token & (is_token.cumsum(1) > 1)


def watch_positions(model: nn.Module) -> None:
    hooks = (_refuse_packing, _mixes_sequences), (_pass_positions_on, _takes_text_positions)
    for part in model.modules():
        for hook, is_needed in hooks if isinstance(part, PreTrainedModel) else ():
            if is_needed(part) and not compat_libraries.has_pre_hook(part, hook):
                part.register_forward_pre_hook(hook, with_kwargs=True)


def _mixes_sequences(model: Any) -> bool:
    """Whether something other than our attention would let the sequences in a row see each other."""
    config = model.config
    names = [name for name, value in vars(config).items() if value is not None and value is not False]
    names += getattr(config, "layer_types", None) or ()
    is_known = config.is_encoder_decoder or config.model_type in _MAKES_ITS_OWN_MASK
    return is_known or any(_MIXES_TOKENS.search(str(name)) for name in names)


def _refuse_packing(model: Any, _: Any, kwargs: dict[str, Any]) -> None:
    if compat_libraries.attention_implementation(model.config) != NAME:
        return
    message = (
        f'{type(model).__name__} does not support packed sequences under attn_implementation="{NAME}": a '
        "convolution, a recurrence, its cross-attention or its own mask would mix them. Pad the batch instead"
    )
    if kwargs.get("cu_seq_lens_q") is not None:
        raise ValueError(message)
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if positions is None or positions.ndim != 2 or positions.shape[1] < 2:
        return
    is_token = None
    if isinstance(mask, Tensor) and mask.ndim == 2:
        is_token = mask[:, -positions.shape[1] :].bool().to(positions.device)
        positions = positions.expand(is_token.shape)
    elif mask is not None:  # as `generate` may make it, and then the padding's positions cannot be told
        return
    is_packed = restarts(positions, is_token).any()
    if not can_wait(is_packed):
        compat_libraries.assert_on_device(~is_packed, message)
    elif is_packed:
        raise ValueError(message)


def _takes_text_positions(model: Any) -> bool:
    """A model of several parts is left out, since it would pass its keywords to an image's encoder too."""
    if model.config.sub_configs or model.config.is_encoder_decoder:
        return False
    signature = inspect.getfullargspec(inspect.unwrap(type(model).forward))
    return signature.varkw is not None and {"input_ids", "position_ids"} <= {*signature.args}


def _pass_positions_on(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Some models keep `position_ids` from their attention, but they pass on keywords they do not know."""
    is_ours = compat_libraries.attention_implementation(model.config) == NAME
    if is_ours and kwargs.get("position_ids") is not None and model.base_model is model:
        kwargs = kwargs | {POSITIONS: kwargs["position_ids"]}
    return args, kwargs
