"""The layouts that a batch of sequences comes in, each seen as packed rows with offsets."""

import functools
from collections.abc import Callable

import numpy
import torch
from torch import Tensor
from torch.nn.functional import linear

from perfkernels._runtime import compat


class Batch:
    """Rows that are packed already. Subclasses unpack a layout, and give results that layout again."""

    def __init__(self, rows: Tensor, offsets: Tensor, max_len: int | None) -> None:
        self.rows, self.offsets, self.max_len = rows, offsets, max_len

    @property
    def sequences(self) -> int:
        return self.offsets.shape[0] - 1

    def longest(self) -> int:
        """Unlike `max_len`, which is a bound or None, this may wait for the device."""
        if self.max_len is not None:
            return self.max_len
        return int(self.offsets.diff().max()) if self.sequences else 0

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A linear layer on a result, which has the shape of `self.rows`."""
        return linear(rows, weight, bias)


class DenseBatch(Batch):
    def __init__(self, x: Tensor, batch_first: bool) -> None:
        self.transposed = x.ndim == 3 and not batch_first
        x = x.transpose(0, 1) if self.transposed else x
        self.shape = x.shape
        sequences, length = x.shape[0] if x.ndim == 3 else 1, x.shape[-2]
        if length:
            offsets = torch.arange(0, sequences * length + 1, length, device=x.device)
        else:
            offsets = x.new_zeros(sequences + 1, dtype=torch.int64)
        super().__init__(x.flatten(0, -2), offsets, length)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.transposed:  # contiguous, as torch's is
            return linear(rows.view(self.shape).transpose(0, 1).contiguous(), weight, bias)
        return linear(rows, weight, bias).view(self.shape)


class StridedBatch(Batch):
    """A nested tensor of the strided layout, whose sizes are on the host."""

    def __init__(self, name: str, x: Tensor) -> None:
        if x.dim() != 3:
            raise ValueError(f"{name} must be nested as (batch, tokens, width), but has {x.dim()} dimensions")
        self.nested = x = x.contiguous()
        offsets, longest, tokens, width = _read_sizes(name, compat.nested_sizes(x).numpy().tobytes())
        super().__init__(_rows_of(x, tokens, width), offsets, longest)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = self.nested
        tracked = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (rows, weight, bias)
        )
        if not tracked and x.dtype == rows.dtype == weight.dtype:
            # torch takes 1 µs for each sequence to view a buffer as nested, and 4 µs in all to allocate one.
            result = torch.empty_like(x)
            compat.linear_into(_rows_of(result, *rows.shape), rows, weight, bias)
            return result
        return compat.nested_like(x, linear(rows, weight, bias).view(-1))


class JaggedBatch(Batch):
    """A nested tensor of the jagged layout. Inference avoids its public methods, which are slow."""

    def __init__(self, name: str, x: compat.JaggedTensor) -> None:
        rows, offsets, ragged_dim, has_holes, longest = compat.jagged_parts(x)
        if rows.ndim != 2 or ragged_dim != 1:
            raise ValueError(f"{name} must be nested as (batch, tokens, width), but has shape {x.shape}")
        if has_holes:
            raise ValueError(f"{name} has holes between its sequences: call .contiguous() on it first")
        self.nested, self.differentiable = x, torch.is_grad_enabled() or torch.compiler.is_compiling()
        rows = x.values() if self.differentiable else rows
        super().__init__(rows, offsets, rows.shape[0] if longest is None else longest)

    def longest(self) -> int:
        return compat.jagged_longest(self.nested)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return compat.jagged_like(self.nested, linear(rows, weight, bias), self.differentiable)


def as_batch(name: str, x: Tensor, batch_first: bool) -> Batch:
    """A nested tensor has its batch first whatever `batch_first` says."""
    if isinstance(x, compat.JaggedTensor):
        return JaggedBatch(name, x)
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested:
        return StridedBatch(name, x)
    if x.ndim not in (2, 3):
        raise ValueError(f"{name} must have 2 or 3 dimensions, but has shape {tuple(x.shape)}")
    return DenseBatch(x, batch_first)


def map_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function of a matrix's rows, for a nested tensor of either layout."""
    if isinstance(x, compat.JaggedTensor):
        batch = JaggedBatch("x", x)
        return compat.jagged_like(x, function(batch.rows), batch.differentiable)
    strided = StridedBatch("x", x)
    return torch.nested.as_nested_tensor(list(function(strided.rows).split(strided.offsets.diff().tolist())))


def _rows_of(nested: Tensor, tokens: int, width: int) -> Tensor:
    buffer = nested.values()
    # The buffer of a view can go on past its last sequence.
    return (buffer if buffer.shape[0] == tokens * width else buffer[: tokens * width]).view(tokens, width)


@functools.lru_cache(maxsize=64)
def _read_sizes(name: str, content: bytes) -> tuple[Tensor, int, int, int]:
    """The offsets, the longest length, the token count and the width."""
    lengths, widths = numpy.frombuffer(content, numpy.int64).reshape(-1, 2).T
    if (widths != widths[0]).any():
        raise ValueError(f"{name} must have one width, but has {sorted(set(widths.tolist()))}")
    offsets = numpy.zeros(len(lengths) + 1, numpy.int64)
    lengths.cumsum(out=offsets[1:])
    with torch.inference_mode(False):  # a later call may save them for a backward
        return torch.from_numpy(offsets), int(lengths.max()), int(offsets[-1]), int(widths[0])
