"""The public functions and the ops of the quantizers. None of them has a gradient."""

import math

import torch
from torch import Tensor

from perfkernels._device.host import empty_rows
from perfkernels._runtime.checks import check_out_dtype, check_rank, check_tensor, check_vector
from perfkernels._runtime.op import define_op
from perfkernels._runtime.replay import replayed
from perfkernels.quantize import _launch, reference
from perfkernels.quantize.reference import COLUMNWISE, GLOBAL

# Layers are made of these ops, which take matrices and check nothing.
absmax = define_op(
    "absmax(Tensor x, SymInt scope) -> Tensor",
    launch=_launch.absmax,
    reference=reference.absmax,
    fake=_launch.empty_state,
)
codes = define_op(
    "int8_codes(Tensor x, Tensor state, SymInt scope, bool transpose) -> Tensor",
    launch=_launch.codes,
    reference=reference.codes,
    fake=lambda x, state, scope, transpose: _launch.empty_codes(x, transpose),
)
quantize_whole = define_op(
    "quantize_whole(Tensor x) -> (Tensor, Tensor)",
    launch=_launch.quantize_whole,
    reference=reference.quantize_whole,
    fake=lambda x: (_launch.empty_codes(x, False), _launch.empty_state(x, GLOBAL)),
)
quantize_rows = define_op(
    "quantize_rows(Tensor x, bool sum_columns, Tensor? smoothing=None, bool inverse=False,"
    " ScalarType? sums_dtype=None) -> (Tensor, Tensor, Tensor)",
    launch=_launch.quantize_rows,
    reference=reference.quantize_rows,
    fake=lambda x, sum_columns, smoothing=None, inverse=False, sums_dtype=None: (
        *empty_rows(x, smoothing),
        x.new_empty(x.shape[1], dtype=sums_dtype or torch.float32) if sum_columns else None,
    ),
)
quantize_columns = define_op(
    "quantize_columns(Tensor x) -> (Tensor, Tensor)",
    launch=_launch.quantize_columns,
    reference=reference.quantize_columns,
    fake=lambda x: (_launch.empty_codes(x, True), _launch.empty_state(x, COLUMNWISE)),
)
cast_and_quantize = define_op(
    "cast_and_quantize(Tensor x, ScalarType dtype, Tensor? smoothing=None) -> (Tensor, Tensor, Tensor)",
    launch=_launch.cast_and_quantize,
    reference=reference.cast_and_quantize,
    fake=lambda x, dtype, smoothing=None: (*empty_rows(x, smoothing), x.new_empty(x.shape, dtype=dtype)),
)
quantize_joined = define_op(
    "quantize_joined(Tensor a, Tensor b, Tensor c, Tensor? smoothing=None) -> (Tensor, Tensor, Tensor)",
    launch=_launch.quantize_joined,
    reference=reference.quantize_joined,
    fake=lambda a, b, c, smoothing=None: (
        *empty_rows(a, smoothing, 3),
        a.new_empty(3 * a.shape[1], dtype=torch.float32),
    ),
)
quantize_weighted_columns = define_op(
    "quantize_weighted_columns(Tensor x, Tensor weights) -> (Tensor, Tensor)",
    launch=_launch.quantize_weighted_columns,
    reference=reference.quantize_weighted_columns,
    fake=lambda x, weights: (_launch.empty_weighted_columns(x), _launch.empty_state(x, COLUMNWISE)),
)
smoothing_of = define_op(
    "smoothing(Tensor weight) -> Tensor",
    launch=_launch.smoothing,
    reference=reference.smoothing,
    fake=lambda weight: weight.new_empty(weight.shape[0] + weight.shape[1], dtype=torch.float32),
)
quantize_transposed = define_op(
    "quantize_transposed(Tensor first, Tensor? second, Tensor? third, Tensor smoothing) -> (Tensor, Tensor)",
    launch=_launch.quantize_transposed,
    reference=reference.quantize_transposed,
    fake=_launch.empty_transposed,
)
unrotate = define_op(
    "unrotate(Tensor x, Tensor? state, Tensor smoothing, bool inverse, bool transpose, ScalarType out_dtype)"
    " -> Tensor",
    launch=_launch.unrotate,
    reference=reference.unrotate,
    fake=_launch.empty_unrotated,
)
dequantize_rows = define_op(
    "dequantize_rows(Tensor x, Tensor state, ScalarType out_dtype) -> Tensor",
    launch=_launch.dequantize_rows,
    reference=reference.dequantize_rows,
    fake=lambda x, state, out_dtype: x.new_empty(x.shape, dtype=out_dtype),
)


def _quantize_copy(*weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    weight = reference.stacked(*weights)
    factors = smoothing_of(weight)
    return *quantize_rows(weight, False, factors[: weight.shape[1]], True)[:2], factors


# The rotated codes, the state and the smoothing of up to three weights, one below the other.
quantize_stacked = define_op(
    "quantize_joined_weights(Tensor first, Tensor? second, Tensor? third) -> (Tensor, Tensor, Tensor)",
    launch=_launch.quantize_stacked,
    reference=_quantize_copy,
    fake=_quantize_copy,
)


def quantize_rowwise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 codes of `x` (..., K), and each row's absmax (...) in fp32."""
    return _quantize_rowwise(x)


@replayed
def _quantize_rowwise(x: Tensor) -> tuple[Tensor, Tensor]:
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
