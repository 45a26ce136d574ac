"""The host side of the shared pieces: the launches of row quantizers and of column sums."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.launch import Launch, ceil_div, next_power_of_2
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import Feature, Target, target_of

# A wider row does not fit one program's registers, and is read twice.
WIDEST_QUANTIZED_ROW = 16384
ROTATION_BLOCK = 32
# More than all running programs hold, and so little of the L2 cache that it stays there until it is read.
_PREFETCHED_VALUES = 3 * 2**20


class Chunks(NamedTuple):
    """Settings of a kernel that holds a row as chunks."""

    warps: int
    stages: int = 1
    programs_per_sm: int = 0
    """0 gives each row a program of its own."""
    per_thread: int = 8
    """Elements of one chunk."""


def portable_chunks(width: int, sum_columns: bool) -> Chunks:
    warps = next_power_of_2(width // 1024)
    return Chunks(warps, programs_per_sm=max(16 // warps, 1) if sum_columns else 0)


def rows_ahead(target: Target, dim: int) -> int:
    """How far `prefetch_rows` reaches, or 0 on a card that cannot run it."""
    return ceil_div(_PREFETCHED_VALUES, dim) if Feature.TMA in target.features else 0


def codes_width(dim: int, smoothing: Tensor | None) -> int:
    """Rotated rows are padded to whole blocks."""
    return dim if smoothing is None else ceil_div(dim, ROTATION_BLOCK) * ROTATION_BLOCK


def empty_rows(x: Tensor, smoothing: Tensor | None = None, copies: int = 1) -> tuple[Tensor, Tensor]:
    """The codes and the state for the rows of a matrix, or of several such matrices side by side."""
    rows, width = x.shape[0], codes_width(copies * x.shape[1], smoothing)
    return x.new_empty((rows, width), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)


def row_by_row(kernel: str, target: Target, rows: int, dim: int, chunks: Chunks, **arguments: Any) -> Launch:
    return Launch(
        kernel,
        min(rows, target.multiprocessors * chunks.programs_per_sm or rows),
        chunks.warps,
        rows=rows,
        DIM=dim,
        CHUNK=chunks.warps * 32 * chunks.per_thread,
        PER_THREAD=chunks.per_thread,
        STAGES=chunks.stages,
        PDL=target.has_pdl,
        **arguments,
    )


def add_partial_sums(partials: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`partials.sum(0)`, in a third of torch's time."""
    sums = partials.new_empty(partials.shape[1], dtype=dtype)
    _sums_launch(partials.device, *partials.shape)(partials, sums)
    return sums


@plan_cache
def _sums_launch(device: torch.device, parts: int, dim: int) -> Launch:
    """About one program for each SM, with 32 values to a thread in flight."""
    target = target_of(device)
    columns = min(max(next_power_of_2(dim // target.multiprocessors), 8), 1024)
    return Launch(
        "_device.sums:column_sums",
        ceil_div(dim, columns),
        warps=8,
        parts=parts,
        DIM=dim,
        BLOCK_P=8192 // columns,
        BLOCK_D=columns,
        PDL=target.has_pdl,
    )
