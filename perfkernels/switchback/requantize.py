"""Adds a change, such as a merged LoRA adapter, to a weight that exists only as codes."""

import torch
from torch import Tensor

from perfkernels.quantize.reference import rotate
from perfkernels.switchback.steps import Layer, input_smoothing

# In codes. Rounding to nearest loses under 2% of a normally distributed change of this RMS.
_LARGEST_SMALL_CHANGE = 0.5


def add_small_change(layer: Layer, change: Tensor) -> tuple[Tensor, Tensor] | None:
    """The new codes and state of a frozen layer, or None if the change is large enough to quantize anew.

    Rounding to nearest would undo a change of under half a code, and most fine-tuning is that small. So a
    code moves with a probability in proportion to its change. The seed is fixed, and so is the result.
    """
    assert layer.state is not None
    smoothing = input_smoothing(layer)
    change = change.float() if smoothing is None else rotate(change, smoothing, inverse=True)
    moves = torch.where(change == 0, 0.0, 127 * change / layer.state[:, None])
    if not moves.square().mean().sqrt() < _LARGEST_SMALL_CHANGE:
        return None
    exact = layer.weight + moves
    largest = exact.abs().amax(1) if layer.state.numel() > 1 else exact.abs().amax().reshape(1)
    # Up to half a code is clipped, since a wider scale would make every code round again.
    growth = torch.where(largest > 127.5, largest / 127, 1.0)
    exact /= growth[:, None]
    generator = torch.Generator(exact.device).manual_seed(0)
    rounds_up = torch.rand(exact.shape, generator=generator, device=exact.device) < exact - exact.floor()
    return (exact.floor() + rounds_up).clamp(-127, 127).to(torch.int8), layer.state * growth
