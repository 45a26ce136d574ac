"""The maths, in plain torch. `stats` holds each row's mean and reciprocal standard deviation."""

import torch
from torch import Tensor

from perfkernels.quantize.reference import quantize_rows


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype
) -> Tensor:
    return _affine(_normalize(x, eps)[0], weight, bias, out_dtype)


def layer_norm_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For a matrix: the codes and the state of each row of the result, and the stats."""
    normalized, stats = _normalize(x, eps)
    return *quantize_rows(_affine(normalized, weight, bias, torch.float32), False, smoothing)[:2], stats


def layer_norm_backward(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    mean, rstd = stats.view(*x.shape[:-1], 2).split(1, -1)
    normalized = (x - mean) * rstd
    scaled = dy.float() if weight is None else dy.float() * weight
    slope = (scaled * normalized).mean(-1, keepdim=True)
    dx = (scaled - scaled.mean(-1, keepdim=True) - normalized * slope) * rstd
    return (
        dx.to(x.dtype).contiguous(),
        None if weight is None else (dy * normalized).sum_to_size(weight.shape).to(weight.dtype),
        None if bias is None else dy.float().sum_to_size(bias.shape).to(bias.dtype),
        _affine(normalized, weight, bias, dy.dtype) if recompute else None,
    )


def modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype) -> Tensor:
    """With an `eps`, each row of `x` is first brought to zero mean and unit variance."""
    x, scale, shift = (tensor.reshape(broadcast_shape(tensor, x)).float() for tensor in (x, scale, shift))
    if eps is not None:
        x = torch.nn.functional.layer_norm(x, [int(x.shape[-1])], eps=eps)
    return _affine(x, 1 + scale, shift, out_dtype)


def broadcast_shape(modifier: Tensor, x: Tensor) -> tuple[int, ...]:
    """A scale or shift of (B, D) or (D,) lacks the token dimensions of `x`."""
    shape = tuple(modifier.shape)
    return (*shape[:-1], *[1] * (x.ndim - len(shape)), shape[-1]) if len(shape) in (1, 2) else shape


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.float()
    mean = x.mean(-1, keepdim=True)
    rstd = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x - mean) * rstd, torch.cat((mean, rstd), -1)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    scaled = x if weight is None else x * weight
    return (scaled if bias is None else scaled + bias).to(dtype).contiguous()
