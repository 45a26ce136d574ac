"""The maths, in plain torch. `scale` and `shift` broadcast against `x`."""

import torch
from torch import Tensor


def modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype) -> Tensor:
    """With an `eps`, each row of `x` is first brought to zero mean and unit variance."""
    working = torch.promote_types(out_dtype, torch.float32)
    x, scale, shift = x.to(working), scale.to(working), shift.to(working)
    if eps is not None:
        x = torch.nn.functional.layer_norm(x, x.shape[-1:], eps=eps)
    return (x * (1 + scale) + shift).to(out_dtype)
