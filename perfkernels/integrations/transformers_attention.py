"""`attn_implementation="perfkernels"` in transformers: `ragged_attention` where it can, and otherwise SDPA.

The kernels take the batch as it lies, with its padding as a mask on the keys, so nothing is gathered.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from perfkernels._runtime import compat, compat_libraries
from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.checks import FLOAT_DTYPES
from perfkernels.integrations.transformers_blocks import ATTENTION as NAME
from perfkernels.integrations.transformers_blocks import POSITIONS
from perfkernels.integrations.transformers_mask import Band, LazyMask, can_wait, create_mask
from perfkernels.integrations.transformers_positions import restarts, watch_positions
from perfkernels.ragged_attention.offsets import check_form, on_device
from perfkernels.ragged_attention.ops import WIDEST_HEAD, attend

# SDPA lacks these too, and would ignore most of them.
_REFUSED = ("softcap", "s_aux", "sinks", "indices", "block_indices", "head_mask", "cache", "block_table")
# A graph's sizes cannot depend on values. So it has room for this many more sequences than the batch has
# rows, or for one in this many tokens, and those that it does not need are empty.
_GRAPH_SEQUENCES, _GRAPH_TOKENS = 128, 64
_TOO_MANY = (
    f'in a compiled or captured graph, attn_implementation="{NAME}" finds up to {_GRAPH_SEQUENCES} packed '
    f"sequences, or one for every {_GRAPH_TOKENS} tokens: pass cu_seq_lens_q too"
)


class Sequences(NamedTuple):
    """Within the flattened batch."""

    offsets: Tensor
    key_offsets: Tensor | None
    key_mask: Tensor | None
    """True for padding."""
    splits_rows: bool
    """Whether a row of the batch may hold several."""


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, tokens, head_dim) to (batch, tokens, heads, head_dim)."""
    _refuse_options(options)
    mask, sizes = attention_mask, (query.shape[0], query.shape[-2], key.shape[-2])
    if isinstance(mask, LazyMask) and mask.shape != (sizes[0], 1, *sizes[1:]):
        mask = mask.for_sdpa()
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    band = mask.band if isinstance(mask, LazyMask) else None
    if mask is None and sizes[1] > 1 and (sizes[1] == sizes[2] or not is_causal):
        band = Band(is_causal)
    is_self = sizes[1] == sizes[2] and not _is_cross(module, is_causal)
    if is_causal and sizes[1] != sizes[2] and options.get("cu_seq_lens_q") is not None:
        raise ValueError(f'attn_implementation="{NAME}" takes no cu_seq_lens_q while it decodes with a cache')

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    runs_kernels = not dropout and options.get("position_bias") is None and _fit(query, key, value, scale)
    if band is not None and runs_kernels:
        found = _sequences_of(mask, sizes, query.device, options, is_self)
        dtype = autocast_dtype(query) or query.dtype
        q, k, v = (part.transpose(1, 2).to(dtype).flatten(0, 1) for part in (query, key, value))
        settings = band.causal, float(scale), band.window, bool(options.get("deterministic", True))
        y = attend(
            q, k, v, found.offsets, found.key_offsets, found.key_mask, q.shape[0], k.shape[0], *settings
        )
        return y.unflatten(0, sizes[:2]), None

    sdpa_mask = mask.for_sdpa() if isinstance(mask, LazyMask) else mask
    if is_self or options.get("cu_seq_lens_q") is not None:
        found = _sequences_of(mask, sizes, query.device, options, is_self)
        if found.splits_rows:
            make = functools.partial(_kept_apart, sdpa_mask, is_causal, found, sizes)
            sdpa_mask = mask.once(f"apart {is_causal}", make, found) if isinstance(mask, LazyMask) else make()
    return sdpa_attention_forward(
        module, query, key, value, sdpa_mask, dropout, scaling, is_causal, **options
    )


def padding_alone(mask: Any, options: Mapping[str, Any]) -> Tensor | None:
    """An encoder's mask as SDPA takes it, unless it has no padding or its rows hold several sequences."""
    if not isinstance(mask, LazyMask):
        return mask if options.get("cu_seq_lens_q") is None else None
    if mask.is_token is None or mask.band is None or mask.band.causal or mask.band.window:
        return None
    batch, _, rows, keys = mask.shape
    if rows != keys or _sequences_of(mask, (batch, rows, keys), mask.device, options, True).splits_rows:
        return None
    return mask.is_token.to(mask.device)[:, None, None]


def _refuse_options(options: dict[str, Any]) -> None:
    names = [name for name in _REFUSED if options.get(name) is not None]
    if names or options.get("output_attentions"):
        raise ValueError(
            f'attn_implementation="{NAME}" does not support {" or ".join(names) or "output_attentions"}: '
            'use "eager"'
        )


def _is_cross(module: nn.Module, is_causal: bool) -> bool:
    """Such a layer gets its decoder's `position_ids`, which say nothing of the keys."""
    is_marked = getattr(module, "is_decoder", False) or getattr(module, "is_cross_attention", False)
    return not is_causal and (bool(is_marked) or "Cross" in type(module).__name__)


def _fit(q: Tensor, k: Tensor, v: Tensor, scale: Any) -> bool:
    if not (q.is_cuda or q.is_cpu) or q.ndim != 4 or k.shape != v.shape or compat.is_exporting():
        return False
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or q.shape[3] > WIDEST_HEAD:
        return False
    if q.numel() == 0 or k.numel() == 0 or q.shape[1] % k.shape[1] or isinstance(scale, Tensor) or scale <= 0:
        return False
    are_floats = all(part.dtype in FLOAT_DTYPES for part in (q, k, v))
    return are_floats and (autocast_dtype(q) is not None or q.dtype == k.dtype == v.dtype)


def _sequences_of(
    mask: Any, sizes: tuple[int, int, int], device: torch.device, options: Mapping[str, Any], is_self: bool
) -> Sequences:
    """`sizes` are those of the batch, the queries and the keys."""
    positions: Any = options.get("position_ids")
    if positions is None:
        positions = options.get(POSITIONS)
    # A mask that came as a tensor has the last word, as for the positions of a tree of drafts.
    may_split = is_self and positions is not None and not isinstance(mask, Tensor)
    if not may_split or tuple(positions.shape) not in ((1, sizes[1]), sizes[:2]):
        positions = None
    given = positions, options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if not isinstance(mask, LazyMask):
        return _sequences(sizes, device, None, None, *given)
    starts, is_token = (
        None if tensor is None else tensor.to(device)
        for tensor in (None if mask.band is None else mask.band.starts, mask.is_token)
    )
    return mask.once(str(device), lambda: _sequences(sizes, device, starts, is_token, *given), *given)


def _sequences(
    sizes: tuple[int, int, int],
    device: torch.device,
    starts: Tensor | None,
    is_token: Tensor | None,
    positions: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
) -> Sequences:
    """A sequence starts wherever any of these says so. Where several do, the extra ones are empty."""
    batch, rows, keys = sizes
    row_numbers = torch.arange(batch + 1, dtype=torch.int32, device=device)
    given = [] if query_ends is None else [_checked("q", query_ends, batch * rows, row_numbers)]
    if positions is not None:
        falls = restarts(positions.to(device).expand(batch, rows), is_token)
        starts = falls if starts is None else starts | falls
    more = [] if starts is None else _indices(starts.flatten(), given)
    offsets, key_offsets = _merged(row_numbers * rows, given + more), None
    if key_ends is not None and query_ends is not None and (key_ends is not query_ends or rows != keys):
        if key_ends.shape != query_ends.shape:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must have as many sequences as each other")
        key_offsets = _merged(row_numbers * keys, [_checked("k", key_ends, batch * keys, row_numbers), *more])
    elif rows != keys:
        if given:
            raise ValueError("cross-attention needs cu_seq_lens_k beside cu_seq_lens_q")
        key_offsets = row_numbers * keys
    key_mask = None if is_token is None else ~is_token.flatten()
    return Sequences(offsets, key_offsets, key_mask, len(given + more) > 0)


def _checked(side: str, ends: Tensor, tokens: int, like: Tensor) -> Tensor:
    names, rows = (f"cu_seq_lens_{side}", f"max_length_{side}"), like[:1].expand(tokens)
    ends = ends.to(like.device)
    check_form(names, ends, None, rows)
    return (on_device(names, ends, None, rows, True) if can_wait(ends) else ends).int()


def _indices(starts: Tensor, known: list[Tensor]) -> list[Tensor]:
    """Of the true values that are not known already, or no tensor if there surely is none."""
    tokens = starts.shape[0]
    for offsets in known:
        starts = starts.index_fill(0, offsets.long().clamp(0, tokens - 1) * (offsets < tokens), False)
    if can_wait(starts):
        indices = starts.nonzero().flatten()
        return [indices.int()] if indices.shape[0] else []
    counts, room = starts.cumsum(0), max(_GRAPH_SEQUENCES, tokens // _GRAPH_TOKENS)
    compat_libraries.assert_on_device(counts[-1] <= room, _TOO_MANY)
    return [torch.searchsorted(counts, torch.arange(1, room + 1, device=starts.device), out_int32=True)]


def _merged(offsets: Tensor, more: list[Tensor]) -> Tensor:
    return torch.cat((offsets, *more)).sort().values if more else offsets


def _kept_apart(mask: Tensor | None, causal: bool, found: Sequences, sizes: tuple[int, int, int]) -> Tensor:
    """SDPA's mask, in which no sequence sees another."""
    (batch, rows, keys), device = sizes, found.offsets.device
    key_offsets = found.offsets if found.key_offsets is None else found.key_offsets
    query_owner, key_owner = (
        torch.searchsorted(offsets, torch.arange(batch * count, dtype=torch.int32, device=device), right=True)
        for offsets, count in ((found.offsets, rows), (key_offsets, keys))
    )
    same = query_owner.view(batch, 1, rows, 1) == key_owner.view(batch, 1, 1, keys)
    if mask is None:
        return same.tril() if causal else same
    return mask & same if mask.dtype == torch.bool else mask.where(same, -torch.inf)


def _check_model(model: Any) -> None:
    """transformers offers our name to any model, but one with its own attention would misread the mask."""
    if "q_length" not in inspect.signature(sdpa_mask).parameters:
        raise ValueError(
            f'attn_implementation="{NAME}" needs transformers 5.4 or later: upgrade, or use "sdpa"'
        )
    if not compat_libraries.selects_sdpa(model):
        raise ValueError(
            f'{type(model).__name__} does not support attn_implementation="{NAME}". It has attention '
            'code of its own, or needs what SDPA lacks too, such as softcap or sinks: use "eager"'
        )


def _preparing_models(choose: Any) -> Any:
    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == NAME:
            _check_model(model)
            watch_positions(model)
        return chosen

    return checked


PreTrainedModel.get_correct_attn_implementation = _preparing_models(
    PreTrainedModel.get_correct_attn_implementation
)
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, create_mask)
