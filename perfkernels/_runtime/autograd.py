"""Helpers for the `autograd.Function`s that eager calls go through."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable`, paid for only under `create_graph=True`."""
    guarded = torch.autograd.function.once_differentiable(backward)

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *gradients)
        # The guard acts only on gradients that need a gradient, but the saved inputs may need one too.
        return guarded(
            ctx, *(g if g is None or g.requires_grad else g.detach().requires_grad_() for g in gradients)
        )

    return wrapper


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which is a third of its cost and serves torch.func."""
    direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    transforming = torch._C._are_functorch_transforms_active
    return lambda *arguments: function.apply(*arguments) if transforming() else direct(*arguments)
