"""The maths, in plain torch. `q`, `k` and `v` are (tokens, heads, head_dim), and the offsets are valid."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

Bounds = tuple[Tensor, Tensor | None, Tensor | None]
"""The offsets, any key offsets, and any mask for each key: True to ignore it, or a number to add."""


def attention(q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, causal: bool, scale: float) -> Tensor:
    dtype = q.dtype
    q, k, v = _by_head(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        sequences = _weights(q, k, bounds, causal, scale)
        out = torch.cat([weights @ v[:, keys] for _, keys, weights in sequences], 1)
    return out.transpose(0, 1).contiguous().to(dtype)


def gradients(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, causal: bool, scale: float
) -> list[Tensor]:
    """Of q, k and v. Written out, since autograd does not run inside a custom op."""
    dtype = q.dtype
    dy, q, k, v = _by_head(dy, q, k, v)
    parts = []
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, weights in _weights(q, k, bounds, causal, scale):
            dweights = dy[:, rows] @ v[:, keys].mT
            dscores = scale * weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
            parts.append((dscores @ k[:, keys], dscores.mT @ q[:, rows], weights.mT @ dy[:, rows]))
    return [torch.cat(part, 1).transpose(0, 1).contiguous().to(dtype) for part in zip(*parts, strict=True)]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """One of `nn.MultiheadAttention`'s masks, as numbers to add to the scores."""
    return (torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask).to(dtype)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [t.transpose(0, 1).to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def _weights(
    q: Tensor, k: Tensor, bounds: Bounds, causal: bool, scale: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each sequence's queries, keys and softmax weights. A query with no keys to see has weights of 0."""
    offsets, key_offsets, key_mask = bounds
    if q.numel() == 0 or k.numel() == 0:  # any offsets give the same result, so a GPU's need not be read
        sequences, key_mask = [(slice(None), slice(None))], None
    else:
        key_slices = _slices(offsets if key_offsets is None else key_offsets)
        sequences = list(zip(_slices(offsets), key_slices, strict=True))
    for rows, keys in sequences:
        scores = q[:, rows] @ k[:, keys].mT * scale
        if key_mask is not None:
            scores = scores + additive(key_mask[keys], scores.dtype)
        if causal:
            scores = scores + scores.new_full(scores.shape[1:], -math.inf).triu(1)
        sees_no_key = scores.isneginf().all(-1, keepdim=True)
        yield rows, keys, scores.masked_fill(sees_no_key, 0).softmax(-1).masked_fill(sees_no_key, 0)


def _slices(offsets: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
