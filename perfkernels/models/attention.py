"""Runs a block's attention, on the kernel that is fastest for the call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from perfkernels._runtime import compat
from perfkernels._runtime.backend import launches_directly
from perfkernels._runtime.launch import ceil_div
from perfkernels._runtime.recorder import as_one_step
from perfkernels._runtime.target import HOPPER, target_of
from perfkernels.linear_attention.ops import relu_linear_attention
from perfkernels.linear_attention.reference import clip
from perfkernels.models.flow import Flow
from perfkernels.models.forms import Attention, Branch, Call, outputs_of
from perfkernels.models.packing import Packing
from perfkernels.ragged_attention.ops import (
    WIDEST_HEAD,
    attend,
    attend_packed,
    packed_backward,
    packed_forward,
)
from perfkernels.rotary.ops import rotary
from perfkernels.switchback.passes import Mixing


def run_attention(flow: Flow, branch: Branch, attention: Attention, call: Call) -> None:
    offsets = _ragged_offsets(flow, branch, attention, call)
    if offsets is not None and _takes_projection(attention, call):
        flow.project(attention.inputs)
        _attend_to_projection(flow, attention, offsets, call.causal)
    else:
        flow.value = _attend(_heads(flow, branch, attention, call), offsets, branch, attention, call)
    flow.project([attention.output])
    if attention.linear_eps is not None and flow.stream_dtype == torch.float16:
        flow.call([clip], call.x.shape[:2])


def _ragged_offsets(flow: Flow, branch: Branch, attention: Attention, call: Call) -> Tensor | None:
    """None unless `ragged_attention` runs the call."""
    if attention.dropout or attention.linear_eps is not None or branch.is_cross:
        return None
    if attention.head_dim > WIDEST_HEAD or (attention.scale is not None and attention.scale <= 0):
        return None
    if isinstance(call.mask, Packing):
        return call.mask.offsets
    if call.mask is not None or call.attend is not None or not call.batch_first:
        return None
    if flow.dtype == torch.float32 or not _is_hopper(call.x.device):
        return None
    batch, tokens = call.x.shape[:2]
    if not _beats_cudnn(tokens, attention.head_dim, call.causal, torch.is_grad_enabled()):
        return None
    return torch.arange(0, (batch + 1) * tokens, tokens, dtype=torch.int32, device=call.x.device)


@compat.constant_when_compiled
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and target_of(device).arch == HOPPER


def _beats_cudnn(tokens: int, head_dim: int, causal: bool, trains: bool) -> bool:
    """On Hopper. cuDNN rounds a length up to 128, pads a head of 65 to 96, and has a costly backward."""
    if head_dim > 128 or head_dim % 8:
        return False
    if trains and (tokens <= 1024 or causal):
        return True
    if (64 < head_dim <= 96 and tokens >= 256) or (head_dim > 96 and causal and tokens >= 2048):
        return True
    our_scores, cudnn_scores = _rounded(tokens, 64) * _rounded(tokens, 16), _rounded(tokens, 128) ** 2
    return 100 * our_scores <= (93 if head_dim <= 64 else 72) * cudnn_scores


def _rounded(size: int, block: int) -> int:
    return ceil_div(size, block) * block


def _takes_projection(attention: Attention, call: Call) -> bool:
    """Whether q, k and v are used as their matmul leaves them. Only decoders have fewer key heads."""
    is_plain = attention.norms == (None, None) and attention.scale in (None, attention.head_dim**-0.5)
    return is_plain and call.angles is None and call.remember is None


def _attend_to_projection(flow: Flow, attention: Attention, offsets: Tensor, causal: bool) -> None:
    """Within the chain where it can, so that a whole block is one step of autograd, and one replay."""
    heads = sum(map(outputs_of, attention.inputs)) // (3 * attention.head_dim)
    if launches_directly(flow.stream):
        flow.mix(Mixing(packed_forward, packed_backward, (heads, causal)), offsets)
    else:
        qkv = flow.take()
        flow.value = attend_packed(qkv, heads, offsets, None, qkv.shape[0], causal, deterministic=False)


def _heads(flow: Flow, branch: Branch, attention: Attention, call: Call) -> list[Tensor]:
    """q, k and v as (batch, tokens, heads, head_dim)."""
    leading = [call.x.shape[:2]] * 3
    if branch.is_cross:
        assert call.context is not None
        q = flow.project_apart(attention.inputs[:1], 1)
        parts = [*q, *Flow(call.context.flatten(0, 1)).project_apart(attention.inputs[1:], 2)]
        leading[1:] = [call.context.shape[:2]] * 2
    else:
        parts = list(flow.project_apart(attention.inputs, 3))
    for index, norm in enumerate((*attention.norms, None)):
        part = parts[index]
        if norm is not None and attention.norms_span_heads:
            part = norm(part.unflatten(0, leading[index])).to(flow.dtype)
        part = part.view(*leading[index], -1, attention.head_dim)
        if norm is not None and not attention.norms_span_heads:
            part = norm(part).to(flow.dtype)
        if call.angles is not None and index < 2:
            part = rotary(part, *call.angles)
        parts[index] = part if call.batch_first else part.transpose(0, 1)
    return parts


def _attend(
    parts: Sequence[Tensor], offsets: Tensor | None, branch: Branch, attention: Attention, call: Call
) -> Tensor:
    if attention.linear_eps is not None:
        return _rows(relu_linear_attention(parts[0], parts[1], parts[2], attention.linear_eps))
    mask = call.context_mask if branch.is_cross else call.mask
    packing = mask if isinstance(mask, Packing) and offsets is None else None
    if packing is not None:  # `ragged_attention` has no dropout, so only the attention is padded
        parts, mask = [packing.unpack(part.flatten(0, 1)) for part in parts], packing.mask()
    q, k, v = (part.transpose(1, 2) for part in parts)
    if call.remember is not None:
        k, v = call.remember(k, v)
    if offsets is not None:  # any cache was empty, so it holds no other keys
        q, k, v = (part.flatten(0, 1) for part in parts)
        settings = call.causal, float(attention.scale or attention.head_dim**-0.5), None, False
        return attend(q, k, v, offsets, None, None, q.shape[0], None, *settings).flatten(1)
    if call.attend is not None:
        return _rows(call.attend(attention, q, k, v))
    y = as_one_step(_sdpa, q, k, v, mask, attention.dropout, call.causal, attention.scale, call.batch_first)
    return y if packing is None else packing.pack(y.unflatten(0, parts[0].shape[:2]))


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    batch_first: bool,
) -> Tensor:
    """A contiguous matrix, whichever backend torch chooses."""
    groups = q.shape[1] // k.shape[1]
    if mask is not None:
        mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
    if groups > 1 and (mask is not None or q.dtype == torch.float32):  # no fused kernel shares heads then
        k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
    y = nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=groups > 1
    ).transpose(1, 2)
    return _rows(y if batch_first else y.transpose(0, 1)).contiguous()


def _rows(heads: Tensor) -> Tensor:
    return heads.reshape(-1, heads.shape[2] * heads.shape[3])
