"""A padded batch as the rows of its real tokens."""

import numpy
import torch
from torch import Tensor

from perfkernels._runtime.launch import ceil_div

# The number of rows is rounded up to this many leading bits, which adds under 2%. Batches then repeat a
# few sizes, whose launches can be replayed.
_SIZE_BITS = 7


class Packing:
    """Stands in for the attention mask while an encoder's blocks run on packed rows.

    The rows that round the size up repeat the first tokens, as one more sequence whose results are dropped.
    """

    def __init__(self, is_token: Tensor) -> None:
        # The device idles from this copy on, and the host counts faster than it could launch that work.
        flags = is_token.cpu().numpy()
        places = numpy.flatnonzero(flags)
        count = len(places)
        unit = 1 << max(count.bit_length() - _SIZE_BITS, 0)
        rows = ceil_div(count, unit) * unit
        starts = numpy.searchsorted(places, numpy.arange(len(flags) + 1) * flags.shape[1])
        offsets = numpy.append(starts, rows).astype(numpy.int32)
        self.is_token = is_token
        self.offsets = torch.from_numpy(offsets).to(is_token.device, non_blocking=True)
        self.sources = torch.from_numpy(numpy.resize(places, rows)).to(is_token.device, non_blocking=True)
        self.places = self.sources[:count]

    def pack(self, x: Tensor) -> Tensor:
        """From (batch, tokens, ...) to (rows, ...)."""
        return x.flatten(0, 1).index_select(0, self.sources)

    def unpack(self, rows: Tensor) -> Tensor:
        """Padded positions hold zeros."""
        padded = rows.new_zeros((self.is_token.numel(), *rows.shape[1:]))
        return padded.index_copy_(0, self.places, rows[: len(self.places)]).unflatten(0, self.is_token.shape)

    def mask(self) -> Tensor:
        """As SDPA takes it."""
        return self.is_token[:, None, None, :]


def packing_of(mask: Tensor, batch: int, tokens: int) -> Packing | None:
    """None unless the mask only hides some keys from all queries alike. It waits for the device."""
    if mask.shape not in ((batch, 1, 1, tokens), (batch, 1, tokens, tokens)) or mask.requires_grad:
        return None
    if mask.dtype == torch.bool:
        is_token = mask[:, 0, 0]
        is_padding_only = (mask == mask[:, :, :1]).all()
    else:
        is_token, lowest = mask[:, 0, 0] == 0, torch.finfo(mask.dtype).min
        is_padding_only = torch.where(is_token[:, None, None], mask == 0, mask <= lowest).all()
    if not is_padding_only:
        return None
    packing = Packing(is_token)
    return packing if 0 < len(packing.places) < is_token.numel() else None
