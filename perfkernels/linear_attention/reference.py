"""The maths, in plain torch. It is also what an ONNX file holds."""

import contextlib

import torch
from torch import Tensor

FP16_MAX = 65504.0


def relu_linear_attention(q: Tensor, k: Tensor, v: Tensor, eps: float) -> Tensor:
    """Of (batch, tokens, heads, head_dim) tensors."""
    dtype, working = q.dtype, torch.promote_types(q.dtype, torch.float32)
    with contextlib.nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False):
        q, k, v = (tensor.to(working).transpose(1, 2) for tensor in (q, k, v))
        q, k = q.relu(), k.relu().transpose(2, 3)
        numerator, denominator = q @ (k @ v), q @ k.sum(3, keepdim=True) + eps
        if eps == 0:
            denominator = denominator.masked_fill(denominator == 0, 1)
        return (numerator / denominator).transpose(1, 2).to(dtype)


def clip(y: Tensor) -> Tensor:
    """An fp16 output that overflowed becomes the largest finite value."""
    return y.clamp(-FP16_MAX, FP16_MAX) if y.dtype == torch.float16 else y
