"""Multi-head attention as two projections around `ragged_attention`."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from perfkernels._runtime import compat
from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.backend import is_exporting_onnx
from perfkernels._runtime.checks import FLOAT_DTYPES, check_rank, check_tensor
from perfkernels.nn._batches import Batch, DenseBatch, as_batch
from perfkernels.nn._padded_attention import padded_attention
from perfkernels.ragged_attention.offsets import QUERY_NAMES, check_form
from perfkernels.ragged_attention.ops import WIDEST_HEAD, attend, attend_packed

_MASK_DTYPES = (torch.bool, *FLOAT_DTYPES)


class CompositeMHA(nn.MultiheadAttention):
    """Takes the place of `nn.MultiheadAttention`, and has its arguments and parameters.

    Inputs may be dense, or nested in either layout, and the output has the layout of the query. A general
    `attn_mask`, or dropout while training, goes to torch's `scaled_dot_product_attention`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if reason := self.refusal(self):
            raise ValueError(reason)

    @classmethod
    def from_torch(cls, mha: nn.MultiheadAttention) -> Self:
        """A module that shares the parameters, buffers and attributes of `mha`."""
        if not isinstance(mha, nn.MultiheadAttention):
            raise TypeError(f"mha must be a torch.nn.MultiheadAttention, not {type(mha).__name__}")
        if reason := cls.refusal(mha):
            raise ValueError(reason)
        for name in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_bias"):
            if not isinstance(getattr(mha, name), nn.Parameter | None):
                raise ValueError(
                    f"mha.{name} is computed, by pruning or a parametrization: remove that first"
                )
        return compat.twin(mha, cls)

    @staticmethod
    def refusal(mha: nn.MultiheadAttention) -> str | None:
        """Why this class cannot replace `mha`, if it cannot."""
        if mha.bias_k is not None:
            return "add_bias_kv is not supported"
        if mha.add_zero_attn:
            return "add_zero_attn is not supported"
        if mha.head_dim > WIDEST_HEAD:
            return f"a head size of {mha.head_dim} is not supported, and the largest is {WIDEST_HEAD}"
        return None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """As in torch, but `is_causal` needs no `attn_mask`; one given with it is taken to be causal."""
        if need_weights:
            raise ValueError("need_weights=True is not supported: the attention weights are never formed")
        queries = self._batch("query", query, self.embed_dim)
        if key is query and value is query and self.kdim == self.vdim == self.embed_dim:
            keys = values = queries
        else:
            keys = self._batch("key", key, self.kdim)
            values = (
                keys if value is key and self.vdim == self.kdim else self._batch("value", value, self.vdim)
            )
            _check_pairing(queries, keys, values)
        key_mask = None if key_padding_mask is None else _key_mask(key_padding_mask, keys)
        if attn_mask is not None:
            self._check_attn_mask(attn_mask, queries, keys)
        return self._attend(
            queries, keys, values, key_mask, None if is_causal else attn_mask, is_causal
        ), None

    def forward_packed(
        self, x: Tensor, offsets: Tensor, max_len: int | None = None, *, is_causal: bool = False
    ) -> tuple[Tensor, None]:
        """Self-attention for `x` of shape (tokens, embed_dim), with the offsets of `ragged_attention`."""
        if self.in_proj_weight is None:
            raise ValueError("forward_packed is self-attention, so kdim and vdim must equal embed_dim")
        self._check_rows("x", x, self.embed_dim)
        check_form(QUERY_NAMES, offsets, max_len, x)
        batch = Batch(x, offsets, max_len)
        return self._attend(batch, batch, batch, None, None, is_causal), None

    def _attend(
        self,
        queries: Batch,
        keys: Batch,
        values: Batch,
        key_mask: Tensor | None,
        attn_mask: Tensor | None,
        causal: bool,
    ) -> Tensor:
        dropout, causal = self.dropout if self.training else 0.0, bool(causal)
        learns_mask = key_mask is not None and key_mask.requires_grad
        if dropout or attn_mask is not None or learns_mask or is_exporting_onnx():
            qkv = self._project(queries, keys, values)
            y = padded_attention(*qkv, queries, keys, key_mask, attn_mask, causal, dropout).flatten(1)
        elif keys is queries:
            packed = linear(queries.rows, self.in_proj_weight, self.in_proj_bias)
            y = attend_packed(packed, self.num_heads, queries.offsets, key_mask, queries.max_len, causal)
        else:
            bounds = queries.offsets, keys.offsets, key_mask, queries.max_len, keys.max_len
            q, k, v = self._project(queries, keys, values)
            y = attend(q, k, v, *bounds, causal, self.head_dim**-0.5).flatten(1)
        out_proj = self.out_proj
        return queries.project(y, out_proj.weight, out_proj.bias)

    def _project(self, queries: Batch, keys: Batch, values: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v by head. Inputs that are one tensor share a matmul."""
        batches, counts = [queries, keys, values], [1, 1, 1]
        if self.in_proj_weight is not None and values is keys:
            batches, counts = ([queries], [3]) if keys is queries else ([queries, keys], [1, 2])
        widths = [count * self.embed_dim for count in counts]
        weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        if self.in_proj_weight is not None:
            weights = self.in_proj_weight.split(widths)
        biases = [None] * len(widths) if self.in_proj_bias is None else self.in_proj_bias.split(widths)
        parts: list[Tensor] = []
        for batch, count, weight, bias in zip(batches, counts, weights, biases, strict=True):
            projected = linear(batch.rows, weight, bias).unflatten(1, (count, self.num_heads, self.head_dim))
            parts += projected.unbind(1) if count > 1 else [projected.squeeze(1)]
        return parts[0], parts[1], parts[2]

    def _batch(self, name: str, x: Tensor, width: int) -> Batch:
        batch = as_batch(name, x, self.batch_first)
        self._check_rows(name, batch.rows, width)
        return batch

    def _check_rows(self, name: str, rows: Tensor, width: int) -> None:
        weight = self.out_proj.weight
        check_tensor(name, rows, weight.device)
        check_rank(name, rows, 2, 2)
        if rows.shape[1] != width:
            raise ValueError(f"{name} has {rows.shape[1]} features, but the module takes {width}")
        if rows.dtype != weight.dtype and autocast_dtype(rows) is None:
            raise TypeError(
                f"{name} is {rows.dtype}, but the weights are {weight.dtype}, and autocast is off"
            )

    def _check_attn_mask(self, mask: Tensor, queries: Batch, keys: Batch) -> None:
        check_tensor("attn_mask", mask, keys.rows.device, _MASK_DTYPES)
        shared = (queries.longest(), keys.longest())
        own = (keys.sequences * self.num_heads, *shared)
        if mask.shape != (shared if mask.ndim == 2 else own):
            raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, but must have {shared} or {own}")


def _check_pairing(queries: Batch, keys: Batch, values: Batch) -> None:
    if keys.sequences != queries.sequences:
        raise ValueError(f"key has {keys.sequences} sequences, but query has {queries.sequences}")
    if values is keys:
        return
    fits = type(values) is type(keys) and values.sequences == keys.sequences
    fits = fits and values.rows.shape[0] == keys.rows.shape[0]
    if fits and keys.offsets.is_cpu and not torch.compiler.is_compiling():
        fits = torch.equal(values.offsets, keys.offsets)
    if not fits:
        raise ValueError("value must have the layout and the sequence lengths of key")


def _key_mask(mask: Tensor, keys: Batch) -> Tensor:
    """One value for each packed key."""
    if not isinstance(keys, DenseBatch):
        raise ValueError("key_padding_mask is for dense batches: a nested key has no padding")
    check_tensor("key_padding_mask", mask, keys.rows.device, _MASK_DTYPES)
    if mask.shape != keys.shape[:-1]:
        raise ValueError(
            f"key_padding_mask has shape {tuple(mask.shape)}, but must have {tuple(keys.shape[:-1])}"
        )
    return mask.contiguous().view(-1)
