"""Distance of a result from its reference."""

import math

import torch

_PIECE = 2**26


def relative_rms_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """RMS of the difference over RMS of `expected`. A NaN, an infinity or a wrong shape gives infinity."""
    if actual.shape != expected.shape:
        return math.inf
    squares = torch.zeros(2, dtype=torch.float64, device=expected.device)
    # In pieces: float64 copies of a whole large output would not fit the card.
    for ours, theirs in zip(*(t.detach().reshape(-1).split(_PIECE) for t in (actual, expected)), strict=True):
        theirs = theirs.double()
        difference = ours - theirs
        squares += torch.stack([difference @ difference, theirs @ theirs])
    distance, size = squares.sqrt().tolist()
    if not math.isfinite(distance):
        return math.inf
    return distance / size if size else distance
