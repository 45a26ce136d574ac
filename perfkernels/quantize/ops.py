"""Checks and dispatch for the quantizers. None of them has a gradient."""

import math

import torch
from torch import Tensor

from perfkernels._runtime.checks import check_out_dtype, check_rank, check_tensor, check_vector
from perfkernels._runtime.dispatch import primitive
from perfkernels.quantize import _launch, reference
from perfkernels.quantize.reference import GLOBAL

# On matrices, unchecked: the steps that layers are made of.
absmax = primitive("absmax", _launch.absmax, reference.absmax, _launch.empty_state)
codes = primitive("int8_codes", _launch.codes, reference.codes, _launch.empty_codes)
quantize_rows = primitive("quantize_rows", _launch.quantize_rows, reference.quantize_rows, _launch.empty_rows)
quantize_columns = primitive(
    "quantize_columns", _launch.quantize_columns, reference.quantize_columns, _launch.empty_columns
)
cast_and_quantize = primitive(
    "cast_and_quantize", _launch.cast_and_quantize, reference.cast_and_quantize, _launch.empty_cast
)
quantize_joined = primitive(
    "quantize_joined", _launch.quantize_joined, reference.quantize_joined, _launch.empty_joined
)
dequantize_rows = primitive(
    "dequantize_rows", _launch.dequantize_rows, reference.dequantize_rows, _launch.empty_dequantized
)


def quantize_rowwise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 codes of `x` (..., K), and each row's absmax (...) in fp32."""
    check_tensor("x", x)
    check_rank("x", x, 1)
    result, state, _ = quantize_rows(as_matrix(x.detach()), False)
    return result.view(x.shape), state.view(x.shape[:-1])


def quantize_columnwise_and_transpose(x: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 codes (N, M) of `x` (M, N), and each column's absmax (N,) in fp32."""
    return quantize_columns(_checked_matrix(x))


def quantize_global(x: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 codes of `x`, and its absmax (1,) in fp32."""
    check_tensor("x", x)
    matrix = as_matrix(torch.atleast_1d(x.detach()))
    state = absmax(matrix, GLOBAL)
    return codes(matrix, state, GLOBAL, False).view(x.shape), state


def quantize_global_transpose(x: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 codes (N, M) of `x` (M, N), and its absmax (1,) in fp32."""
    x = _checked_matrix(x)
    state = absmax(x, GLOBAL)
    return codes(x, state, GLOBAL, True), state


def dequantize_rowwise(x: Tensor, state_x: Tensor, out_dtype: torch.dtype = torch.float16) -> Tensor:
    """`x · state_x / 127` for int8 `x` (..., K) and one state for each row."""
    check_tensor("x", x, dtypes=(torch.int8,))
    check_rank("x", x, 1)
    matrix = as_matrix(x)
    check_vector("state_x", state_x, matrix.shape[0], x.device)
    check_out_dtype(out_dtype)
    return dequantize_rows(matrix, state_x.detach().reshape(-1), out_dtype).view(x.shape)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _checked_matrix(x: Tensor) -> Tensor:
    check_tensor("x", x)
    check_rank("x", x, 2, 2)
    return x.detach()
