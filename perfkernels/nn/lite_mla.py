"""The attention layer of Sana's diffusion transformer."""

import math

import torch
from torch import Tensor, nn

from perfkernels._runtime.backend import is_plain
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels.linear_attention.layer import lite_mla
from perfkernels.linear_attention.ops import (
    WIDEST_HEAD,
    packed_attention,
    relu_linear_attention,
    runs_kernels,
)
from perfkernels.linear_attention.reference import clip


class LiteMLA(nn.Module):
    """`qkv`, ReLU linear attention, then `proj`, for `x` of (..., tokens, dim). It loads Sana's weights.

    `use_bias` gives `qkv` a bias; `proj` always has one. `qk_norm` puts q and k through an RMSNorm over all
    their channels. An fp16 output is clipped to ±65504.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        eps: float = 1e-8,
        use_bias: bool = False,
        qk_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_eps(eps)
        if dim < 1 or num_heads < 1 or dim % num_heads:
            raise ValueError(
                f"dim must be a positive multiple of num_heads, but they are {dim} and {num_heads}"
            )
        if dim // num_heads > WIDEST_HEAD:
            raise ValueError(f"dim / num_heads is {dim // num_heads}, but the most is {WIDEST_HEAD}")
        self.dim, self.num_heads, self.eps = dim, num_heads, float(eps)
        self.qkv = nn.Linear(dim, 3 * dim, use_bias, device, dtype)
        self.proj = nn.Linear(dim, dim, True, device, dtype)
        self.q_norm, self.k_norm = (
            _RMSNorm(dim, 1e-5, device=device, dtype=dtype) if qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        check_rank("x", x, 2)
        if not torch.jit.is_tracing() and x.shape[-1] != self.dim:
            raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes {self.dim} features")
        if x.ndim == 3:
            return self._attend(x)
        return self._attend(x.reshape(math.prod(x.shape[:-2]), x.shape[-2], self.dim)).reshape(x.shape)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, eps={self.eps}"

    def _attend(self, x: Tensor) -> Tensor:
        normalizes = not (is_plain(self.q_norm, nn.Identity) and is_plain(self.k_norm, nn.Identity))
        if (
            not normalizes
            and runs_kernels(x)
            and is_plain(self.qkv, nn.Linear)
            and is_plain(self.proj, nn.Linear)
        ):
            parameters = self.qkv.weight, self.qkv.bias, self.proj.weight, self.proj.bias
            return lite_mla(x, *parameters, self.num_heads, self.eps)
        batch, tokens, dim = x.shape[0], x.shape[1], self.dim
        heads = self.num_heads, dim // self.num_heads
        qkv = self.qkv(x)
        if normalizes:
            q, k, v = qkv.split([dim, dim, dim], -1)
            q, k, v = (part.reshape(batch, tokens, *heads) for part in (self.q_norm(q), self.k_norm(k), v))
            mixed = relu_linear_attention(q, k, v, self.eps)
            del q, k, v
        else:
            mixed = packed_attention(qkv.reshape(batch, tokens, 3, *heads), self.eps)
        del qkv
        return clip(self.proj(mixed.reshape(batch, tokens, dim)))


class _RMSNorm(nn.RMSNorm):
    """Keeps its input's dtype under autocast, and exports to ONNX opsets that have no such operator."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            wide = x.float()
            mean_square = (wide * wide).sum(-1, keepdim=True) / self.normalized_shape[0]
            return (wide * (mean_square + self.eps).rsqrt() * self.weight).to(x.dtype)
        return nn.functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)
