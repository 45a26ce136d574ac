"""The maths, in plain torch."""

import torch
from torch import Tensor


def matmul_dequantize(
    a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """For codes `a` (M, K) and `w` (N, K). `state_w` holds N values, or one for all."""
    product = a.double() @ w.double().t()  # exact: the sums stay far below 2^53
    result = product * state_x.double()[:, None] * state_w.double() / 127**2
    return (result if bias is None else result + bias).to(out_dtype)


def matmul_transposed(a: Tensor, b: Tensor, state: Tensor, transpose: bool, out_dtype: torch.dtype) -> Tensor:
    """`a.T @ b.T · state / 127²` or its transpose, for codes `a` (M, N) and `b` (K, M), whose M is padded."""
    result = a.double().t() @ b[:, : a.shape[0]].double().t() * state.double() / 127**2
    return (result.t() if transpose else result).to(out_dtype).contiguous()
