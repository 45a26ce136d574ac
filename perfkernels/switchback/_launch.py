"""Allocates the output and launches an int8 matmul of `a` (M, K) and `w` (N, K). Neither is empty."""

from typing import NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.backend import import_kernels, plan_cache, target_of
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment
from perfkernels.switchback import _configs

# The longest sum of products of -128 that fits int32, in whole 16-byte units.
_DEEPEST = 2**17 - 16


class _Epilogue(NamedTuple):
    state_per_column: bool
    has_bias: bool
    out_bytes: int


def empty_product(
    a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], w.shape[0]), dtype=out_dtype)


def matmul_dequantize(
    a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    out = empty_product(a, w, state_x, state_w, bias, out_dtype)
    matmul_into(out, a, w, state_x, state_w, bias)
    return out


def matmul_into(
    out: Tensor, a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None
) -> None:
    """`out` is contiguous, and starts on 16 bytes."""
    if a.shape[1] > _DEEPEST:
        head, tail = slice(_DEEPEST), slice(_DEEPEST, None)
        total = matmul_dequantize(a[:, head], w[:, head], state_x, state_w, bias, torch.float32)
        total += matmul_dequantize(a[:, tail], w[:, tail], state_x, state_w, None, torch.float32)
        out.copy_(total)
        return
    a, w = _in_16_byte_units(a), _in_16_byte_units(w)
    epilogue = _Epilogue(state_w.numel() > 1, bias is not None, out.dtype.itemsize)
    launch = _plan(a.device, a.shape, a.stride(0), w.shape[0], w.stride(0), epilogue)
    launch(a, w, out, state_x.contiguous(), state_w.contiguous(), None if bias is None else bias.contiguous())


def _in_16_byte_units(matrix: Tensor) -> Tensor:
    """Tensor cores take int8 with K innermost only. Anything else is copied, and padded with zeros."""
    (rows, depth), (stride, step) = matrix.shape, matrix.stride()
    if step == 1 and stride >= depth and (depth | stride | matrix.data_ptr()) % 16 == 0:
        return matrix
    padded = matrix.new_zeros((rows, ceil_div(depth, 16) * 16))
    padded[:, :depth] = matrix
    return padded


@plan_cache
def _plan(
    device: torch.device,
    a_shape: torch.Size,
    a_stride: int,
    columns: int,
    w_stride: int,
    epilogue: _Epilogue,
) -> Launch:
    rows, depth = a_shape
    target = target_of(device)
    # TMA needs the output's rows to start on 16 bytes too.
    if target.has_hopper_features and columns * epilogue.out_bytes % 16 == 0:
        return _hopper_launch(target.multiprocessors, rows, columns, depth, epilogue)
    tile, align = _configs.PortableTile(), common_alignment(columns)
    return Launch(
        import_kernels("perfkernels.switchback._kernels").int8_matmul,
        ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),
        (rows, columns // align, depth // 16, a_stride // 16, w_stride // 16),
        tile.warps,
        ALIGN=align,
        STATE_PER_COLUMN=epilogue.state_per_column,
        GROUP=tile.group,
        STAGES=tile.stages,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
    )


def _hopper_launch(multiprocessors: int, rows: int, columns: int, depth: int, epilogue: _Epilogue) -> Launch:
    kernels = import_kernels("perfkernels.switchback._kernels_hopper")
    state_per_column, has_bias, out_bytes = epilogue
    tile = _configs.hopper_tile(columns, out_bytes, state_per_column + has_bias)
    band, slice_width = kernels.BAND.value, tile.slice_bytes // out_bytes
    launch = Launch(
        kernels.int8_matmul_hopper,
        min(multiprocessors, ceil_div(rows, tile.bands * band) * ceil_div(columns, tile.columns)),
        (rows, columns, ceil_div(depth, tile.depth)),
        warps=4,
        STATE_PER_COLUMN=state_per_column,
        GROUP=tile.group,
        STAGES=tile.stages,
        BANDS=tile.bands,
        BUFFERS=tile.buffers,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        SLICE=slice_width,
    )
    launch.descriptors = {
        0: kernels.describer([band, tile.depth], 8),
        1: kernels.describer([tile.columns, tile.depth], 8),
        2: kernels.describer([band, slice_width], 8 * out_bytes),
    }
    return launch
