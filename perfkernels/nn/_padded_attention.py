"""Attention by torch's SDPA on padded sequences, for the masks and the dropout that our kernels lack."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from perfkernels.nn._batches import Batch, DenseBatch
from perfkernels.ragged_attention.offsets import QUERY_NAMES, on_device
from perfkernels.ragged_attention.reference import additive


def padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Batch,
    keys: Batch,
    key_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    dropout: float,
) -> Tensor:
    """From and to (tokens, heads, head_dim). `attn_mask` fits the longest sequences."""
    query_padding = _Padding(queries)
    key_padding = query_padding if keys is queries else _Padding(keys)
    sizes = query_padding.length, key_padding.length
    masks = []
    if attn_mask is not None:
        masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.view(keys.sequences, q.shape[1], *sizes))
    for mask in (key_mask, key_padding.mask):
        if mask is not None:
            masks.append(mask.view(keys.sequences, 1, 1, key_padding.length))
    if causal and masks:
        masks.append(q.new_ones(sizes, dtype=torch.bool).triu(1))
    bias = None
    for mask in masks:
        bias = additive(mask, q.dtype) if bias is None else bias + additive(mask, q.dtype)
    padded = query_padding.pad(q), key_padding.pad(k), key_padding.pad(v)
    return query_padding.unpad(scaled_dot_product_attention(*padded, bias, dropout, causal and not masks))


class _Padding:
    """Where a batch's rows lie in (sequences, length). Indices are clamped: offsets may be unchecked."""

    def __init__(self, batch: Batch) -> None:
        self.sequences, self.length, self.tokens = batch.sequences, batch.longest(), batch.rows.shape[0]
        self.mask = None
        if not isinstance(batch, DenseBatch):
            offsets = batch.offsets
            if not torch.compiler.is_compiling():
                offsets = on_device(QUERY_NAMES, offsets, batch.max_len, batch.rows, batch.max_len is None)
            self.offsets = offsets.to(batch.rows.device, torch.int64)
            self.index = self.offsets[:-1, None] + torch.arange(self.length, device=batch.rows.device)
            self.mask = (self.index >= self.offsets[1:, None]) | (self.index >= self.tokens)

    def pad(self, rows: Tensor) -> Tensor:
        if self.mask is None:
            return rows.unflatten(0, (self.sequences, self.length)).transpose(1, 2)
        with_zeros = torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])
        return with_zeros[torch.where(self.mask, self.tokens, self.index.clamp(min=0))].transpose(1, 2)

    def unpad(self, padded: Tensor) -> Tensor:
        padded = padded.transpose(1, 2)
        if self.mask is None:
            return padded.flatten(0, 1)
        token = torch.arange(self.tokens, device=padded.device)
        sequence = torch.searchsorted(self.offsets[1:-1], token, right=True)
        return padded[sequence, (token - self.offsets[sequence]).clamp(0, self.length - 1)]
