"""The maths, in plain torch. The fused forms quantize values that have not been rounded to `x`'s dtype."""

import torch
from torch import Tensor

from perfkernels.quantize.reference import quantize_rows


def gelu(x: Tensor, approximate: str) -> Tensor:
    return torch.nn.functional.gelu(x, approximate=approximate).contiguous()


def gelu_backward(dy: Tensor, x: Tensor, approximate: str, *_: bool) -> Tensor:
    return torch.ops.aten.gelu_backward(dy, x, approximate=approximate).contiguous()


def gelu_quantize(
    x: Tensor, approximate: str, keep: bool, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes and the state of each row of the result, and with `keep` the result itself."""
    y = gelu(x.float(), approximate)
    return *quantize_rows(y, False, smoothing)[:2], y.to(x.dtype) if keep else None


def gelu_backward_quantize(
    dy: Tensor, x: Tensor, approximate: str, _: bool, smoothing: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """The codes, the state and the column sums of dx, and dx itself."""
    dx = gelu_backward(dy.float(), x.float(), approximate)
    return *quantize_rows(dx, True, smoothing), dx.to(x.dtype)


def codes_within(x: Tensor) -> Tensor:
    """Where the in-place backward leaves its codes: in the first bytes of each row of `x`."""
    return x.view(torch.int8)[:, : x.shape[1]]
