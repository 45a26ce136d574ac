"""The maths, in plain torch. The fused forms quantize values that have not been rounded to `x`'s dtype."""

import torch
from torch import Tensor

from perfkernels.quantize.reference import quantize_rows


def gelu(x: Tensor, approximate: str) -> Tensor:
    return torch.nn.functional.gelu(x, approximate=approximate).contiguous()


def gelu_backward(dy: Tensor, x: Tensor, approximate: str, overwrite: bool) -> Tensor:
    """With `overwrite`, the result may take the place of dy. Not in a traced call, which must not alias."""
    return torch.ops.aten.gelu_backward(dy, x, approximate=approximate).contiguous()


def gelu_quantize(x: Tensor, approximate: str, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and the state of each row of the result, and the result itself, empty unless kept."""
    y = gelu(x.float(), approximate)
    return *quantize_rows(y, False)[:2], y.to(x.dtype) if keep else x.new_empty(0)


def gelu_backward_quantize(
    dy: Tensor, x: Tensor, approximate: str, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, the state and the column sums of dx, and dx itself. `overwrite` gives up x as well as dy."""
    dx = gelu_backward(dy.float(), x.float(), approximate, overwrite)
    return *quantize_rows(dx, True), dx.to(x.dtype)
