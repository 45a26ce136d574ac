"""Decides what runs a call: Triton, Triton's interpreter, or the reference."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

# Triton reads this once too, when a kernel is defined.
_INTERPRETER_IS_ON = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
TRITON_ON_CPU = _INTERPRETER_IS_ON

_Function = TypeVar("_Function", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []
_portable = False
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))
MOST_PLANS = 1024


@dataclass(frozen=True)
class Target:
    """What launch settings depend on."""

    hopper: bool
    multiprocessors: int

    @property
    def has_hopper_features(self) -> bool:
        """Early launches and warp specialization, which the interpreter lacks."""
        return self.hopper and not _INTERPRETER_IS_ON


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or (TRITON_ON_CPU and tensor.is_cpu)


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether the call has to go through its custom op. Eager calls skip the dispatcher, which is slow."""
    return torch.compiler.is_compiling() or any(type(tensor) not in PLAIN_TYPES for tensor in tensors)


def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        # The interpreter follows Hopper's path, with few enough programs that each one loops.
        return Target(hopper=not _portable, multiprocessors=2)
    properties = torch.cuda.get_device_properties(device)
    return Target(properties.major == 9 and not _portable, properties.multi_processor_count)


def import_kernels(module: str) -> ModuleType:
    """Triton is imported on the first launch, so that everything else works without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise ImportError(
            f"perfkernels needs Triton to run on a GPU: pip install 'triton>=3.6' ({error})", name=error.name
        ) from error


def plan_cache(function: _Function) -> _Function:
    """Remember the launches worked out for a layout. Bounded, since lengths may differ on every call."""
    cached = functools.lru_cache(maxsize=MOST_PLANS)(function)
    clear_with_plans(cached.cache_clear)
    return cast(_Function, cached)


def clear_with_plans(clear: Callable[[], None]) -> None:
    _clearers.append(clear)


def clear_plans() -> None:
    for clear in _clearers:
        clear()


@contextlib.contextmanager
def force_portable() -> Iterator[None]:
    """Run the kernels and settings meant for Ampere and Ada, on any card. It affects every thread."""
    global _portable
    previous, _portable = _portable, True
    clear_plans()
    try:
        yield
    finally:
        _portable = previous
        clear_plans()
