"""Remembers the plans of calls that have passed their checks, so that a call like one of them needs none."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from perfkernels._runtime.backend import MOST_PLANS, PLAIN_TYPES, clear_with_plans

_Plan = TypeVar("_Plan")
_MOST_LAYOUTS_OF_A_SHAPE = 16
# Compares type, device, dtype, shape and strides in C++, in a fifth of Python's time. It is internal to
# torch, and without it every call is checked.
_Guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)


class CheckedCalls(Generic[_Plan]):
    """`settings` is all that a plan depends on, apart from the three tensors."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[object, torch.Size], list[tuple[Any, _Plan]]] = {}
        clear_with_plans(self._by_shape.clear)

    def find(self, settings: object, x: Any, a: Any, b: Any) -> _Plan | None:
        if torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES:
            return None
        try:
            known = self._by_shape[settings, x.shape]
        except (KeyError, AttributeError, RuntimeError):  # None and nested tensors have no shape
            return None
        for guards, plan in known:
            if guards.check(x, a, b):
                return plan
        return None

    def remember(self, plan: _Plan, settings: object, *tensors: Tensor) -> None:
        # The guards never match a call that passes one tensor twice.
        if _Guards is None or len(set(map(id, tensors))) < len(tensors):
            return
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        guards = _Guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        if len(self._by_shape) >= MOST_PLANS:
            self._by_shape.clear()
        key = settings, tensors[0].shape
        self._by_shape[key] = [(guards, plan), *self._by_shape.get(key, ())][:_MOST_LAYOUTS_OF_A_SHAPE]
