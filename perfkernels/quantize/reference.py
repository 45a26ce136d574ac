"""The maths, in plain torch, on matrices.

A code is round-half-to-even(127 · x / absmax), and the state is absmax itself, in fp32. Where absmax is
zero or not finite the codes are 0, so a NaN or an infinity shows only in the state.

Given `smoothing`, a row quantizer first applies `rotate`, which spreads outliers over their neighbours.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from perfkernels._device.host import ROTATION_BLOCK

# Which elements share one absmax.
GLOBAL, ROWWISE, COLUMNWISE = 0, 1, 2
# A smaller factor would magnify the rounding errors in the 8-bit gradient of a weight's near-zero columns.
LEAST_SMOOTHING = 1 / 16
# Bit i negates the factor at place i of each block. The rotation then spreads a row's mean over half of the
# block, where it would otherwise gather in the first value.
SIGN_BITS = 0x78887888
# Transposed codes are padded so that their rows start on 16 bytes.
WEIGHTED_ROW_ALIGN = 16


def smoothing(weight: Tensor) -> Tensor:
    """The RMS of each column of the weight and then of each row, relative to the whole's, with signs."""
    squares = weight.float().square()
    factors = (torch.cat((squares.mean(0), squares.mean(1))) / squares.mean()).sqrt()
    signs = weight.new_tensor([1 - 2 * (SIGN_BITS >> place & 1) for place in range(ROTATION_BLOCK)])
    places = torch.cat([torch.arange(size, device=weight.device) for size in weight.shape[::-1]])
    factors = torch.where(factors.isfinite().all(), factors.clamp(min=LEAST_SMOOTHING), 1.0)
    return factors * signs[places % ROTATION_BLOCK]


def rotate(x: Tensor, smoothing: Tensor, inverse: bool = False) -> Tensor:
    """Multiplies the columns by `smoothing`, and then each 32 of them by a Hadamard matrix, in fp32.

    With `inverse` it divides by `32 · smoothing`, so that `rotate(a, s) @ rotate(b, s, True).T` is `a @ b.T`.
    """
    scaled = x.float() * _factors(smoothing, inverse)
    return _hadamard(pad(scaled, (0, -x.shape[1] % ROTATION_BLOCK)))


def unrotate(
    x: Tensor, state: Tensor | None, smoothing: Tensor, inverse: bool, transpose: bool, out_dtype: torch.dtype
) -> Tensor:
    """Undoes `rotate`. With a `state`, `x` is codes."""
    x = x.float() if state is None else dequantize_rows(x, state, torch.float32)
    result = _hadamard(x)[:, : smoothing.shape[0]] * _factors(smoothing, not inverse)
    return (result.t() if transpose else result).to(out_dtype).contiguous()


def _factors(smoothing: Tensor, inverse: bool) -> Tensor:
    return (1 / ROTATION_BLOCK) / smoothing if inverse else smoothing


def _hadamard(x: Tensor) -> Tensor:
    """By butterflies, since autocast or TF32 would round a matmul's operands."""
    rows, width = x.shape
    for step in range(ROTATION_BLOCK.bit_length() - 1):
        a, b = x.reshape(rows, width // (2 << step), 2, 1 << step).unbind(2)
        x = torch.stack((a + b, a - b), 2)
    return x.reshape(rows, width)


def absmax(x: Tensor, scope: int) -> Tensor:
    lines = {GLOBAL: x.reshape(1, x.numel()), ROWWISE: x, COLUMNWISE: x.t()}[scope]
    if lines.shape[1] == 0:
        return x.new_zeros(lines.shape[0], dtype=torch.float32)
    return lines.abs().amax(1).float()


def codes(x: Tensor, state: Tensor, scope: int, transpose: bool) -> Tensor:
    quotient = 127 * x.double() / (state[:, None] if scope == ROWWISE else state).double()
    result = quotient.nan_to_num(0.0).round().to(torch.int8)
    return (result.t() if transpose else result).contiguous()


def quantize_whole(x: Tensor) -> tuple[Tensor, Tensor]:
    state = absmax(x, GLOBAL)
    return codes(x, state, GLOBAL, False), state


def quantize_rows(
    x: Tensor,
    sum_columns: bool,
    smoothing: Tensor | None = None,
    inverse: bool = False,
    sums_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the state, and if asked for, the sum of each column of `x`, added in fp32."""
    sums = x.sum(0, dtype=torch.float32).to(sums_dtype or torch.float32) if sum_columns else None
    x = x if smoothing is None else rotate(x, smoothing, inverse)
    state = absmax(x, ROWWISE)
    return codes(x, state, ROWWISE, False), state, sums


def quantize_weighted_columns(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize_columns` of `x` with each row multiplied by its weight, and padded with rows of zeros."""
    return quantize_columns(pad(x.float() * weights[:, None], (0, 0, 0, -x.shape[0] % WEIGHTED_ROW_ALIGN)))


def quantize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """The transposed codes, and the state."""
    state = absmax(x, COLUMNWISE)
    return codes(x, state, COLUMNWISE, True), state


def cast_and_quantize(
    x: Tensor, dtype: torch.dtype, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and the state of `x` in this dtype, and `x` in it."""
    cast = x.to(dtype, memory_format=torch.contiguous_format)
    return *quantize_rows(cast, False, smoothing)[:2], cast


def quantize_joined(
    a: Tensor, b: Tensor, c: Tensor, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`quantize_rows`, with its sums, of three matrices of one shape, side by side."""
    return quantize_rows(torch.cat((a, b, c), 1), True, smoothing)


def dequantize_rows(x: Tensor, state: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (x * (state.float()[:, None] / 127)).to(out_dtype).contiguous()


def stacked(*matrices: Tensor | None) -> Tensor:
    return torch.cat([matrix for matrix in matrices if matrix is not None])


def quantize_transposed(
    first: Tensor, second: Tensor | None, third: Tensor | None, smoothing: Tensor
) -> tuple[Tensor, Tensor]:
    """The codes and the state of a stack of weights' columns, after the inverse rotation."""
    return quantize_rows(stacked(first, second, third).t(), False, smoothing, True)[:2]
