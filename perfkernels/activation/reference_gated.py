"""The maths of the activations between a block's two matmuls, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from perfkernels.quantize.reference import quantize_rows

Outputs = tuple[Tensor | None, ...]


def activate(x: Tensor, smoothing: Tensor | None, kind: str, gated: bool) -> Outputs:
    first, up = x.float().chunk(2, 1) if gated else (x.float(), 1.0)
    y = _value(first, kind) * up
    if smoothing is None:
        return y.to(x.dtype).contiguous(), None, None
    return None, *quantize_rows(y, False, smoothing)[:2]


def activate_backward(
    dy: Tensor,
    x: Tensor,
    smoothing: Tensor | None,
    kind: str,
    gated: bool,
    sums: bool,
    keeps_y: bool,
    keeps_dx: bool,
) -> Outputs:
    first, up = x.float().chunk(2, 1) if gated else (x.float(), 1.0)
    value, dx = _value(first, kind), _gradient(dy.float() * up, first, kind)
    dx = torch.cat((dx, dy * value), 1) if gated else dx
    return (
        (value * up).to(x.dtype).contiguous() if keeps_y else None,
        dx.to(x.dtype).contiguous() if keeps_dx else None,
        *((None, None, None) if smoothing is None else quantize_rows(dx, sums, smoothing)),
    )


def activate_backward_over_dy(dy: Tensor, *arguments: Any) -> Outputs:
    y, *others = activate_backward(dy, *arguments)
    if y is not None:
        dy.copy_(y)
    return tuple(others)


def gated_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    image = functional.silu(x).permute(0, 3, 1, 2)
    mixed = functional.conv2d(image, weight.to(x.dtype), bias.to(x.dtype), padding=1, groups=x.shape[3])
    value, gate = mixed.permute(0, 2, 3, 1).chunk(2, 3)
    return (value * functional.silu(gate)).contiguous()


def _value(x: Tensor, kind: str) -> Tensor:
    if kind in ("gelu", "gelu_tanh"):
        return functional.gelu(x, approximate="none" if kind == "gelu" else "tanh")
    return x.relu() if kind == "relu" else x * (x if kind == "silu" else 1.702 * x).sigmoid()


def _gradient(dy: Tensor, x: Tensor, kind: str) -> Tensor:
    if kind in ("gelu", "gelu_tanh"):
        return torch.ops.aten.gelu_backward(dy, x, approximate="none" if kind == "gelu" else "tanh")
    if kind == "relu":
        return dy * (x > 0)
    scaled = x if kind == "silu" else 1.702 * x
    gate = scaled.sigmoid()
    return dy * gate * (1 + scaled * (1 - gate))
