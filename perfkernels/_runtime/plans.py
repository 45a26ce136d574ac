"""Caches of plans. A plan is everything about a call that follows from its tensors' layouts."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from perfkernels._runtime import compat
from perfkernels._runtime.backend import launches_directly
from perfkernels._runtime.compat import FORWARD_AD, LEVEL, dispatch_modes, fills_new_tensors
from perfkernels._runtime.extensions import extension

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Plan = TypeVar("_Plan")
# The caches are bounded, since lengths may differ on every call.
_MOST_PLANS = 1024
_MOST_LAYOUTS_OF_A_SIZE = 32
_TENSOR_TYPES = Tensor, torch.nn.Parameter
# A plan is found only while these give what they gave when it was made.
_STATES = dispatch_modes, functools.partial(FORWARD_AD.get, LEVEL), fills_new_tensors
_clearers: list[Callable[[], None]] = []


def plan_cache(function: _Function) -> _Function:
    """For a function of shapes, strides and settings."""
    cached = functools.lru_cache(maxsize=_MOST_PLANS)(function)
    _clearers.append(cached.cache_clear)
    return cast(_Function, cached)


def clear_plans() -> None:
    for clear in _clearers:
        clear()


class PlansByArguments(Generic[_Plan]):
    """Finds the plan of an earlier eager call with equal settings, whose tensors had the same layouts."""

    def __init__(self, *more_states: Callable[[], object]) -> None:
        self._states = *_STATES, *more_states
        self.find: Callable[[tuple[Any, ...]], _Plan | None] = lambda _: None
        """Takes arguments that are unchecked, and may be anything."""
        # An entry is a key, a test of the tensors, and a plan.
        self._table: dict[tuple[Any, ...], tuple[tuple[Any, Any, _Plan], ...]] = {}
        self._latest: list[tuple[Any, Any, _Plan]] = []
        _clearers.extend((self._table.clear, self._latest.clear))

    def remember(self, arguments: tuple[Any, ...], plan: _Plan) -> None:
        """Does nothing unless the call launches kernels directly, on one device, with nothing watching."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if dispatch_modes() or FORWARD_AD[LEVEL] >= 0 or not tensors or tensors[0] is not arguments[0]:
            return
        if not launches_directly(*tensors) or len({tensor.device for tensor in tensors}) > 1:
            return
        if not all(isinstance(argument, Tensor) or _is_setting(argument) for argument in arguments):
            return
        if (matches := compat.layout_matcher(tensors)) and (native := extension("replay")):
            if len(self._table) >= _MOST_PLANS:
                self._table.clear()
            key = native.key(_TENSOR_TYPES, self._states, arguments)
            self._table[key] = ((key, matches, plan), *self._table.get(key, ()))[:_MOST_LAYOUTS_OF_A_SIZE]
            self.find = functools.partial(native.find, _TENSOR_TYPES, self._states, self._table, self._latest)


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(type(item) is int for item in value)
    return value is None or isinstance(value, numbers.Number | str | torch.dtype)
