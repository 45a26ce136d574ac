"""Refuses second derivatives, which the kernels do not have."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable`, which here costs time only under `create_graph=True`."""
    guarded = torch.autograd.function.once_differentiable(backward)

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *gradients)
        # torch's guard acts only if `gradients` require grad, but the saved inputs may require it too.
        return guarded(
            ctx, *(g if g is None or g.requires_grad else g.detach().requires_grad_() for g in gradients)
        )

    return wrapper
