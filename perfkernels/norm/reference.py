"""The maths, in plain torch, on matrices. `stats` holds each row's mean and reciprocal deviation."""

import torch
from torch import Tensor

from perfkernels.quantize.reference import quantize_rows


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The result and the stats."""
    x = x.float()
    mean = x.mean(1, keepdim=True)
    rstd = ((x - mean).square().mean(1, keepdim=True) + eps).rsqrt()
    return _affine((x - mean) * rstd, weight, bias, out_dtype), torch.cat((mean, rstd), 1)


def normalize_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and the state of each row of the result, and the stats."""
    y, stats = normalize(x, weight, bias, eps, torch.float32)
    return *quantize_rows(y, False)[:2], stats


def gradients(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of x, the weight and the bias; and with `recompute` the result again, in dy's dtype.

    What is absent or not asked for is empty.
    """
    mean, rstd = stats[:, :1], stats[:, 1:]
    unit = (x - mean) * rstd
    scaled = dy.float() if weight is None else dy.float() * weight
    dx = (scaled - scaled.mean(1, keepdim=True) - unit * (scaled * unit).mean(1, keepdim=True)) * rstd
    return (
        dx.to(x.dtype).contiguous(),
        x.new_empty(0) if weight is None else (dy * unit).sum(0).to(weight.dtype),
        x.new_empty(0) if bias is None else dy.sum(0, dtype=torch.float32).to(bias.dtype),
        _affine(unit, weight, bias, dy.dtype) if recompute else dy.new_empty(0),
    )


def _affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    scaled = unit if weight is None else unit * weight
    return (scaled if bias is None else scaled + bias).to(dtype).contiguous()
