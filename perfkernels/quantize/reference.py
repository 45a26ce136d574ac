"""The maths, in plain torch, on matrices.

A code is round-half-to-even(127 · x / absmax), and the state is absmax itself, in fp32. Where absmax is
zero or not finite the codes are 0, so a NaN or an infinity shows only in the state.
"""

import torch
from torch import Tensor

# Which elements share one absmax.
GLOBAL, ROWWISE, COLUMNWISE = 0, 1, 2


def absmax(x: Tensor, scope: int) -> Tensor:
    lines = {GLOBAL: x.reshape(1, x.numel()), ROWWISE: x, COLUMNWISE: x.t()}[scope]
    if lines.shape[1] == 0:
        return x.new_zeros(lines.shape[0], dtype=torch.float32)
    return lines.abs().amax(1).float()


def codes(x: Tensor, state: Tensor, scope: int, transpose: bool) -> Tensor:
    quotient = 127 * x.double() / (state[:, None] if scope == ROWWISE else state).double()
    result = quotient.nan_to_num(0.0).round().to(torch.int8)
    return (result.t() if transpose else result).contiguous()


def quantize_rows(x: Tensor, sum_columns: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the state, and if asked for, each column's sum in fp32."""
    state = absmax(x, ROWWISE)
    sums = x.sum(0, dtype=torch.float32) if sum_columns else None
    return codes(x, state, ROWWISE, False), state, sums


def quantize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """The transposed codes, and the state."""
    state = absmax(x, COLUMNWISE)
    return codes(x, state, COLUMNWISE, True), state


def cast_and_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and the state of `x` in this dtype, and `x` in it."""
    cast = x.to(dtype, memory_format=torch.contiguous_format)
    return *quantize_rows(cast, False)[:2], cast


def quantize_joined(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """`quantize_rows`, with its sums, of three matrices of one shape, side by side."""
    return quantize_rows(torch.cat((a, b, c), 1), True)


def dequantize_rows(x: Tensor, state: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (x * (state.float()[:, None] / 127)).to(out_dtype).contiguous()
