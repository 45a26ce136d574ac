"""Caches of plans. A plan is everything about a call that follows from its tensors' layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch

from perfkernels._runtime import compat
from perfkernels._runtime.backend import PLAIN_TYPES

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Plan = TypeVar("_Plan")
# The caches are bounded, since lengths may differ on every call.
_MOST_PLANS = 1024
_MOST_LAYOUTS_OF_A_SHAPE = 16
_clearers: list[Callable[[], None]] = []


def plan_cache(function: _Function) -> _Function:
    """For a function of shapes, strides and settings."""
    cached = functools.lru_cache(maxsize=_MOST_PLANS)(function)
    _clearers.append(cached.cache_clear)
    return cast(_Function, cached)


def clear_plans() -> None:
    for clear in _clearers:
        clear()


class PlansByTensors(Generic[_Plan]):
    """Finds the plan of an earlier call with equal settings, whose tensors had the same layouts."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], list[tuple[Callable[..., bool], _Plan]]] = {}
        _clearers.append(self._entries.clear)

    def find(self, tensors: Sequence[Any], settings: tuple[Any, ...]) -> _Plan | None:
        """The arguments are unchecked, and may be anything."""
        if torch.compiler.is_compiling() or type(tensors[0]) not in PLAIN_TYPES:
            return None
        try:
            entries = self._entries[settings, tensors[0].shape]
        except (KeyError, TypeError, AttributeError, RuntimeError):  # None and nested tensors have no shape
            return None
        for matches, plan in entries:
            if matches(*tensors):
                return plan
        return None

    def remember(self, tensors: Sequence[Any], settings: tuple[Any, ...], plan: _Plan) -> None:
        if matches := compat.layout_matcher(tensors):
            if len(self._entries) >= _MOST_PLANS:
                self._entries.clear()
            key = settings, tensors[0].shape
            self._entries[key] = [(matches, plan), *self._entries.get(key, ())][:_MOST_LAYOUTS_OF_A_SHAPE]
