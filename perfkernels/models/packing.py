"""A padded batch as the rows of its real tokens."""

import numpy
import torch
from torch import Tensor

from perfkernels._runtime.launch import ceil_div

# The number of rows is rounded up to this many leading bits, which adds under 2%. Batches then repeat a
# few sizes, whose launches can be replayed.
_SIZE_BITS = 7
_HOST_COPY = "perfkernels_host_copy"


class Packing:
    """Stands in for the attention mask while an encoder's blocks run on packed rows.

    The rows that round the size up repeat the first tokens, as one more sequence whose results are dropped.
    """

    def __init__(self, is_token: Tensor, places: numpy.ndarray) -> None:
        """`places` are those of the tokens in the flattened batch."""
        batch, tokens = is_token.shape
        unit = 1 << max(len(places).bit_length() - _SIZE_BITS, 0)
        rows = ceil_div(len(places), unit) * unit
        starts = places.searchsorted(numpy.arange(batch + 1) * tokens)
        self.is_token = is_token
        self.offsets = _upload(numpy.append(starts, rows).astype(numpy.int32), is_token.device)
        self.sources = _upload(numpy.append(places, places[: rows - len(places)]), is_token.device)
        self.places = self.sources[: len(places)]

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


def _upload(values: numpy.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, since another copy may wait for all that is queued."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def prefetched(is_token: Tensor) -> Tensor:
    """SDPA's mask of a (batch, tokens) one. Reading it then waits for nothing that is queued after this."""
    mask, copy = is_token[:, None, None], is_token.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(is_token.device).record_event() if is_token.is_cuda else None
    setattr(mask, _HOST_COPY, (copy, arrival))
    return mask


def is_prefetched(mask: Tensor) -> bool:
    return hasattr(mask, _HOST_COPY)


def hides_nothing(mask: Tensor) -> bool:
    """Of a prefetched one."""
    return bool(_host_copy(mask).all())


def _host_copy(mask: Tensor) -> numpy.ndarray:
    copy, arrival = getattr(mask, _HOST_COPY)
    if arrival is not None:
        arrival.synchronize()
    return copy.numpy()


def packing_of(mask: Tensor, batch: int, tokens: int) -> Packing | None:
    """None unless the mask only hides some keys from all queries alike. It waits for the device.

    The host counts the tokens, since the device would idle for longer while that work was launched.
    """
    if mask.shape not in ((batch, 1, 1, tokens), (batch, 1, tokens, tokens)) or mask.requires_grad:
        return None
    is_token = mask[:, 0, 0] if mask.dtype == torch.bool else mask[:, 0, 0] == 0
    if is_prefetched(mask):
        places = numpy.flatnonzero(_host_copy(mask))
    elif _is_padding_only(mask, is_token):
        places = numpy.flatnonzero(is_token.cpu().numpy())
    else:
        return None
    return Packing(is_token, places) if 0 < len(places) < batch * tokens else None


def _is_padding_only(mask: Tensor, is_token: Tensor) -> bool:
    keys = is_token[:, None, None]
    if mask.dtype == torch.bool:
        return mask.shape == keys.shape or bool((mask == keys).all())
    return bool(torch.where(keys, mask == 0, mask <= torch.finfo(mask.dtype).min).all())
