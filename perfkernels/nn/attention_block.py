"""LayerNorm, self-attention and their projections."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from perfkernels._runtime import compat
from perfkernels._runtime.backend import is_exporting_onnx, is_plain, launches_directly
from perfkernels._runtime.checks import FLOAT_DTYPES, check_rank, check_tensor
from perfkernels.nn.layer_norm import LayerNorm
from perfkernels.nn.switchback_linear import SwitchBackLinear
from perfkernels.ragged_attention.ops import WIDEST_HEAD, is_level_with_sdpa, ragged_attention
from perfkernels.switchback.normed_qkv import normed_qkv

_FIRST_LOGIT_SCALE, _LARGEST_LOGIT_SCALE = math.log(10), math.log(100)
# A step on fewer elements of q waits for the host, which SDPA costs less.
FEWEST_ELEMENTS_TO_REPLACE_SDPA = 20_000_000


class AttentionBlock(nn.Module):
    """`ln`, `in_proj_linear`, scaled dot-product attention, `out_proj`. It adds no residual.

    `scaled_cosine` normalizes q and k, and learns each head's logit scale, from 10 up to at most 100.
    `scale_heads` learns each head's output scale. `linear_module` is called as `nn.Linear` is.
    With `use_sdpa`, torch computes the attention, except in large steps where `ragged_attention` is as fast
    and needs less memory. Without, torch computes it only for a mask or dropout.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = True,
        scaled_cosine: bool = False,
        scale_heads: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        linear_module: Callable[..., nn.Module] = SwitchBackLinear,
        *,
        use_sdpa: bool = True,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise ValueError(f"num_heads must divide dim, but they are {num_heads} and {dim}")
        for name, probability in (("attn_drop", attn_drop), ("proj_drop", proj_drop)):
            if not 0 <= probability <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {probability}")
        self.dim, self.num_heads, self.attn_drop, self.proj_drop = dim, num_heads, attn_drop, proj_drop
        self.use_sdpa = use_sdpa
        self.ln = LayerNorm(dim)
        self.in_proj_linear = linear_module(dim, 3 * dim, bias=qkv_bias)
        self.out_proj = linear_module(dim, dim, bias=True)
        per_head = torch.ones(num_heads, 1, 1)
        self.logit_scale = nn.Parameter(per_head * _FIRST_LOGIT_SCALE) if scaled_cosine else None
        self.head_scale = nn.Parameter(per_head) if scale_heads else None

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        """`x` is (batch, tokens, dim). `attn_mask` is True where a key counts, or adds to the logits."""
        check_tensor("x", x)
        check_rank("x", x, 2)
        *leading, tokens, _ = x.shape
        batch = math.prod(leading)
        if attn_mask is not None:
            _check_mask(attn_mask, (batch, self.num_heads, tokens, tokens), x.device)
        by_head = batch, tokens, self.num_heads, self.dim // self.num_heads
        q, k, v = (part.view(by_head).transpose(1, 2) for part in self._project(x))
        scale = None
        if self.logit_scale is not None:
            logit_scale = self.logit_scale.float().clamp(max=_LARGEST_LOGIT_SCALE).exp()
            q, k, scale = (_unit_length(q) * logit_scale).to(v.dtype), _unit_length(k).to(v.dtype), 1.0
        if attn_mask is not None:
            attn_mask = _as_rank_4(
                attn_mask if attn_mask.dtype == torch.bool else attn_mask.to(v.dtype), tokens
            )
        dropout = self.attn_drop if self.training else 0.0
        needs_sdpa = attn_mask is not None or dropout or not tokens or by_head[3] > WIDEST_HEAD
        if needs_sdpa or (self.use_sdpa and not _can_replace_sdpa(q)) or is_exporting_onnx():
            attended = functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout, scale=scale)
        else:
            attended = _own_attention(q, k, v, scale)
        del q, k, v
        if self.head_scale is not None:
            attended = attended * self.head_scale.to(attended.dtype)
        out = self.out_proj(attended.transpose(1, 2).reshape(x.shape))
        return functional.dropout(out, self.proj_drop) if self.training and self.proj_drop else out

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        ln, linear = self.ln, self.in_proj_linear
        if (
            isinstance(linear, SwitchBackLinear)
            and is_plain(linear, SwitchBackLinear)
            and is_plain(ln, LayerNorm)
        ):
            return normed_qkv(x, ln.weight, ln.bias, ln.eps, linear.as_layer())
        return linear(ln(x)).chunk(3, -1)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, attn_drop={self.attn_drop}, proj_drop={self.proj_drop}"


def _can_replace_sdpa(q: Tensor) -> bool:
    """Whether only the step's memory, and its last bits, would show it."""
    if not (q.requires_grad and launches_directly(q)) or q.numel() < FEWEST_ELEMENTS_TO_REPLACE_SDPA:
        return False
    return is_level_with_sdpa(q) and compat.sdpa_is_untouched()


def _own_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, tokens, dim = q.shape
    offsets = torch.arange(0, batch * tokens + 1, tokens, device=q.device)
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))
    attended = ragged_attention(q, k, v, offsets, tokens, scale=scale)
    return attended.view(batch, tokens, heads, dim).transpose(1, 2)


def _unit_length(x: Tensor) -> Tensor:
    return functional.normalize(x.float(), dim=-1)  # in fp16 its eps would vanish


def _as_rank_4(mask: Tensor, keys: int) -> Tensor:
    """torch's fused kernels take no mask of rank 1, nor one that broadcasts over keys."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask if mask.shape[3] == keys else mask.repeat(1, 1, 1, keys)


def _check_mask(mask: Tensor, full: tuple[int, ...], device: torch.device) -> None:
    check_tensor("attn_mask", mask, device, (torch.bool, *FLOAT_DTYPES))
    sizes = zip(mask.shape[::-1], full[::-1], strict=False)
    if mask.ndim > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to "
            f"(batch, heads, tokens, tokens) = {full}"
        )
