"""Chooses between the reference, the custom op and the direct launch, for a step with no gradient."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from perfkernels._runtime.backend import is_traced, uses_triton

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def primitive(
    name: str,
    launch: Callable[_Arguments, _Result],
    reference: Callable[_Arguments, _Result] | None,
    allocate: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """Registers `perfkernels::name`. The first argument is a tensor, and `allocate` makes empty results.

    Without a `reference`, the caller has already chosen the kernels.
    """
    op = torch.library.custom_op(f"perfkernels::{name}", launch, mutates_args=())
    op.register_fake(allocate)

    def dispatch(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        if reference is not None and (not uses_triton(tensors[0]) or any(t.numel() == 0 for t in tensors)):
            return reference(*arguments)  # type: ignore[call-arg]
        return op(*arguments) if is_traced(*tensors) else launch(*arguments)  # type: ignore[call-arg]

    return dispatch  # type: ignore[return-value]
