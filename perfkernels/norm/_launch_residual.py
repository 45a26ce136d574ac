"""Allocates outputs and launches the pass between two matmuls, and RMSNorm. No tensor is empty."""

import math
from typing import Any

import torch
from torch import Tensor

from perfkernels._device.chunking import fewest_warps, looping, values_of_a_thread
from perfkernels._device.host import Chunks, add_partial_sums, empty_rows, row_by_row
from perfkernels._runtime.launch import Launch, ceil_div, dense, unit_stride
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.norm._configs import FEWEST_CHUNK_TOKENS, WIDEST_ROW
from perfkernels.norm.reference_residual import GAIN

Strides = tuple[int, ...]

_KERNELS = "norm._kernels_residual"
_WIDE_BLOCK, _WIDE_WARPS = 4096, 8
# The values of a row that a thread holds. The backward has up to ten arrays of them in registers.
_FORWARD_VALUES, _BACKWARD_VALUES = 40, 12
# With a gate so few warps fit an SM that each may as well take all the registers that it can address.
_GATED_BACKWARD_VALUES = 20


def empty_forward(x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    *_, smoothing, norm, _, _, total_dtype, y_dtype, copy_dtype = arguments
    stats = None if norm == "none" else x.new_empty((x.shape[0], 2), dtype=torch.float32)
    return *_empty_results(x, smoothing, total_dtype, y_dtype, copy_dtype), stats


def add_norm(x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    branch, gate, gain, shift, smoothing, *settings = arguments[:8]
    outputs = empty_forward(x, *arguments)
    vectors = [None if v is None else unit_stride(v) for v in (gate, gain, shift)]
    samples = max(1 if v is None or v.ndim == 1 else v.shape[0] for v in vectors)
    has_fp32 = _has_fp32(x, branch, *outputs[:3])
    launch = _forward_launch(x.device, *x.shape, samples, has_fp32, _sample_strides(*vectors), *settings)
    launch(x.contiguous(), dense(branch), *vectors, dense(smoothing), *outputs)
    return outputs


@plan_cache
def _forward_launch(
    device: torch.device, rows: int, dim: int, samples: int, has_fp32: bool, strides: Strides, *settings: Any
) -> Launch:
    arguments = dict(zip(("NORM", "eps", "MODULATE"), settings, strict=True))
    arguments |= dict(zip(("GATE_STRIDE", "GAIN_STRIDE", "SHIFT_STRIDE"), strides, strict=True))
    kernel, chunks = f"{_KERNELS}:add_norm_forward", _chunks(dim, _FORWARD_VALUES, has_fp32)
    return row_by_row(kernel, target_of(device), rows, dim, chunks, tokens=rows // samples, **arguments)


def empty_backward(dy: Tensor, *arguments: Any) -> tuple[Any, ...]:
    *_, smoothing, _, _, _, samples, sums, dx_dtype, dbranch_dtype = arguments
    added = dy.new_empty((samples, int(sums).bit_count(), dy.shape[1]), dtype=torch.float32) if sums else None
    return *_empty_results(dy, smoothing, dx_dtype, dbranch_dtype), added


def add_norm_backward(dy: Tensor, *arguments: Any) -> tuple[Any, ...]:
    dskip, total, stats, branch, gate, gain, smoothing, *settings, samples, sums = arguments[:12]
    dim, count = dy.shape[1], sums.bit_count()
    outputs = _empty_results(dy, smoothing, *arguments[12:])
    gate, gain = (None if vector is None else unit_stride(vector) for vector in (gate, gain))
    loaded = [matrix for matrix in (dy, dskip, total, branch) if matrix is not None]
    operands = (
        _has_fp32(*loaded, *outputs[:2]),
        sum(matrix.element_size() for matrix in loaded),
        gate is not None,
    )
    launch = _backward_launch(
        dy.device, *dy.shape, samples, *operands, _sample_strides(gate, gain), sums, *settings
    )
    parts = launch.programs // samples
    partials = dy.new_empty((parts, samples * count * dim), dtype=torch.float32) if sums else None
    launch(*map(dense, (dy, dskip, total, stats, branch)), gate, gain, dense(smoothing), *outputs, partials)
    if partials is None:
        return *outputs, None
    # Our kernel compiles for each width of the sums, which would change with the batch size.
    has_samples = any(vector is not None and vector.ndim == 2 for vector in (gate, gain))
    return *outputs, (partials.sum(0) if has_samples else add_partial_sums(partials)).view(
        samples, count, dim
    )


@plan_cache
def _backward_launch(
    device: torch.device,
    rows: int,
    dim: int,
    samples: int,
    has_fp32: bool,
    loaded_bytes: int,
    has_gate: bool,
    strides: Strides,
    sums: int,
    *settings: Any,
) -> Launch:
    target, count = target_of(device), sums.bit_count()
    values = _GATED_BACKWARD_VALUES if has_gate and not has_fp32 else _BACKWARD_VALUES
    chunks = _chunks(dim, values if count > 1 else 16, has_fp32)
    # With 16 warps, a thread has only 128 registers.
    if chunks.warps > 8 and values_of_a_thread(dim, chunks) > 8:
        chunks = Chunks(8, per_thread=4)
    warps_per_sm = 8 if has_gate else 12  # as many as have registers
    chunks = looping(target, chunks, dim, loaded_bytes, warps_per_sm)
    # Rounded down, so that all programs run at once and none is left for a second wave.
    parts = max(target.multiprocessors * chunks.programs_per_sm // samples, 1)
    parts = min(parts, ceil_div(rows // samples, FEWEST_CHUNK_TOKENS))
    arguments = dict(zip(("NORM", "MODULATE", "POST"), settings, strict=True))
    arguments |= dict(zip(("GATE_STRIDE", "GAIN_STRIDE"), strides, strict=True))
    arguments |= {"tokens": rows // samples, "samples": samples, "SUMS": sums, "SUM_COUNT": count}
    one_for_each_part = chunks._replace(programs_per_sm=0)
    return row_by_row(
        f"{_KERNELS}:add_norm_backward", target, parts * samples, dim, one_for_each_part, **arguments
    )


def empty_rms_norm(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((math.prod(x.shape[:-1]), 2), dtype=torch.float32)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype, *_: bool
) -> tuple[Tensor, ...]:
    rows, dim = _matrix(x), x.shape[-1]
    if dim <= WIDEST_ROW:
        results = add_norm(rows, None, None, weight, None, None, "rms", eps, False, None, dtype, None)
        return results[1].view(x.shape).detach(), results[-1]  # autograd forbids changing a view in place
    y, stats = empty_rms_norm(x, weight, eps, dtype)
    launch = Launch(
        f"{_KERNELS}:wide_rms_forward", len(rows), _WIDE_WARPS, eps=eps, DIM=dim, BLOCK=_WIDE_BLOCK
    )
    launch(rows, dense(weight), y, stats)
    return y, stats


def rms_norm_backward(dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None) -> tuple[Any, ...]:
    dy, rows, dim = _matrix(dy), _matrix(x), x.shape[-1]
    if dim <= WIDEST_ROW:
        settings = "rms", False, False, 1, 0 if weight is None else GAIN, x.dtype, None
        dx, *_, sums = add_norm_backward(dy, None, rows, stats, None, None, weight, None, *settings)
    else:
        dx, programs = torch.empty_like(rows), min(len(rows), 2 * target_of(x.device).multiprocessors)
        partials = None if weight is None else stats.new_zeros((programs, dim))
        sizes = {"rows": len(rows), "DIM": dim, "BLOCK": _WIDE_BLOCK}
        launch = Launch(f"{_KERNELS}:wide_rms_backward", programs, _WIDE_WARPS, None, None, **sizes)
        launch(dy, rows, dense(weight), stats.contiguous(), dx, partials)
        sums = None if partials is None else add_partial_sums(partials)
    return dx.view(x.shape), None if weight is None else sums.view(dim).to(weight.dtype)


def _matrix(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def _empty_results(like: Tensor, smoothing: Tensor | None, *dtypes: torch.dtype | None) -> tuple[Any, ...]:
    floats = [None if dtype is None else like.new_empty(like.shape, dtype=dtype) for dtype in dtypes]
    return *floats, *((None, None) if smoothing is None else empty_rows(like, smoothing))


def _chunks(dim: int, values: int, has_fp32: bool) -> Chunks:
    """A thread moves 16 bytes at a time, or 8 where a quarter of the threads would otherwise be idle."""
    wide = fewest_warps(dim, values, 8)
    is_idle = 4 * dim <= 3 * wide.warps * 32 * values_of_a_thread(dim, wide)
    return fewest_warps(dim, values, 4) if has_fp32 or is_idle else wide


def _has_fp32(*matrices: Tensor | None) -> bool:
    return any(matrix is not None and matrix.dtype == torch.float32 for matrix in matrices)


def _sample_strides(*vectors: Tensor | None) -> Strides:
    return tuple(0 if vector is None or vector.ndim == 1 else vector.stride(0) for vector in vectors)
