"""Checks offsets wherever the host can read them, and brings them to the device without waiting for it."""

import functools
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor

from perfkernels._runtime import compat
from perfkernels._runtime.checks import check_rank, check_tensor

QUERY_NAMES = ("offsets", "max_len")
KEY_NAMES = ("key_offsets", "max_key_len")

# Keeps alive what a CUDA graph reads, since the graph holds only its address.
_captured: dict[int, Tensor] = {}


def check_form(names: tuple[str, str], offsets: Tensor, max_len: int | None, rows: Tensor) -> None:
    """All that can be checked without reading the offsets."""
    name, length_name = names
    check_tensor(name, offsets, dtypes=(torch.int32, torch.int64))
    check_rank(name, offsets, 1, 1)
    if not offsets.is_cpu and offsets.device != rows.device:
        raise ValueError(f"{name} is on {offsets.device}, but must be on the CPU or on {rows.device}")
    if offsets.shape[0] < (2 if rows.shape[0] else 1):
        raise ValueError(f"{name} must hold the start of each sequence and then the token count")
    if rows.shape[0] + offsets.shape[0] >= 2**31 - 2**16:
        raise ValueError(f"{name} can address fewer than 2^31 tokens, but there are {rows.shape[0]}")
    if max_len is None:
        return
    if not isinstance(max_len, (int, torch.SymInt, numpy.integer)):
        raise TypeError(f"{length_name} must be an int, not {type(max_len).__name__}")
    if max_len < 0 or max_len * (offsets.shape[0] - 1) < rows.shape[0]:
        raise ValueError(
            f"{length_name} is {max_len}, too small for {rows.shape[0]} tokens "
            f"in {offsets.shape[0] - 1} sequences"
        )


def on_device(
    names: tuple[str, str], offsets: Tensor, max_len: int | None, rows: Tensor, wait: bool
) -> Tensor:
    """The offsets, on the device of `rows`. Those on a GPU are checked only if the caller can `wait`."""
    if not offsets.is_cpu and (not wait or torch.cuda.is_current_stream_capturing()):
        return offsets.contiguous()
    values = (offsets if offsets.is_cpu else offsets.cpu()).numpy()
    host = _read(names[0], values.tobytes(), values.dtype)
    if host.values[-1] != rows.shape[0]:
        raise ValueError(f"{names[0]} must end at the token count, {rows.shape[0]}, not at {host.values[-1]}")
    if max_len is not None and max_len < host.longest:
        raise ValueError(f"{names[1]} is {max_len}, but the longest sequence has {host.longest} tokens")
    return host.upload(rows.get_device()) if offsets.is_cpu and rows.is_cuda else offsets.contiguous()


@dataclass
class _HostOffsets:
    values: numpy.ndarray
    longest: int
    copies: dict[int, tuple[int, Tensor]] = field(default_factory=dict)
    """By device, with the stream that made each."""

    def upload(self, device: int) -> Tensor:
        stream = compat.current_stream(device)
        copy_stream, copy = self.copies.get(device, (None, None))
        if torch.cuda.is_current_stream_capturing():
            if copy is None:
                pinned = torch.tensor(self.values, device="cpu").pin_memory()
                _captured[id(pinned)] = pinned
                return pinned.to(device, non_blocking=True)
            _captured[id(copy)] = copy
        elif copy is None or copy_stream != stream:
            with torch.inference_mode(False):  # a later call may save it for a backward
                copy = torch.from_numpy(self.values).to(device, non_blocking=True)
            self.copies[device] = stream, copy
        return copy


@functools.lru_cache(maxsize=64)
def _read(name: str, content: bytes, dtype: numpy.dtype) -> _HostOffsets:
    """Remembered, since every layer of a model sees the same offsets."""
    values = numpy.frombuffer(content, dtype).copy()
    if values[0] != 0:
        raise ValueError(f"{name} must start at 0, not at {values[0]}")
    if (falls := values[1:] < values[:-1]).any():
        at = falls.argmax()
        raise ValueError(f"{name} must not decrease, but goes from {values[at]} to {values[at + 1]}")
    return _HostOffsets(values, int((values[1:] - values[:-1]).max(initial=0)))
