"""Gives a block, an encoder or a norm a subclass of its class, whose `forward` runs the fused form if it can.

A subclass keeps all that a library does around `forward`, such as checkpointing.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from perfkernels._runtime import compat, compat_libraries
from perfkernels._runtime.checks import FLOAT_DTYPES
from perfkernels.models.execution import can_run, run_block
from perfkernels.models.forms import Arguments, Description, Family, RmsNorm, Stack, projections
from perfkernels.models.libraries import FAMILIES
from perfkernels.models.packing import Packing, hides_nothing, is_prefetched, packing_of
from perfkernels.nn.int8_layer import Int8Layer
from perfkernels.norm.residual import rms_norm

_LAYOUT, _FEWEST_VALUES = "fused_layout", "fewest_fused_values"
_Forward = Callable[..., Any]


def key_of(kind: type) -> tuple[str, str]:
    """In the tables of `libraries`."""
    return kind.__module__.partition(".")[0], kind.__name__


def description_of(kind: type) -> Description | None:
    return FAMILIES.get(key_of(kind))


def library_class(module: nn.Module) -> Any:
    """The class that it had before it was fused or converted."""
    if isinstance(module, Int8Layer):
        return module.float_class
    return getattr(type(module), "library_class", type(module))


def is_fused(module: nn.Module) -> bool:
    return _LAYOUT in vars(module)


def runs_fused(module: nn.Module) -> bool:
    """Unlike `is_fused`, false for one that was unpickled with another version of its library."""
    return is_fused(module) and hasattr(type(module), "library_class")


def fuse(module: nn.Module, fewest_values: int = 0) -> None:
    """On an input with fewer values, it runs its own code."""
    kind = library_class(module)
    if not hasattr(type(module), "library_class"):
        compat.change_class(module, _fused_class(kind, kind.forward))
    vars(module)[_LAYOUT] = _layout(module) if isinstance(description_of(kind), Family) else []
    vars(module)[_FEWEST_VALUES] = fewest_values


def unfuse(module: nn.Module) -> None:
    """A class that was derived from ours since, as FSDP2 does, stays, and runs the library's `forward`."""
    for name in (_LAYOUT, _FEWEST_VALUES):
        vars(module).pop(name, None)
    if "library_class" in vars(type(module)):
        compat.change_class(module, library_class(module))


def obstacle(block: nn.Module, family: Family) -> str | None:
    """What keeps a block from its fused form now. Hooks on the block itself run around either form."""
    return _obstacle_among(compat_libraries.inner_modules(block), True) or family.refusal(block)


def _obstacle_among(modules: list[nn.Module], reads_parameters: bool) -> str | None:
    for module in modules:
        if compat_libraries.is_observed(module):
            return "a module within it has hooks"
        if reads_parameters and not compat_libraries.has_plain_parameters(module):
            return "its parameters are sharded, or managed by another library"
    return None


def _layout(block: nn.Module) -> list[type]:
    """It changes when a module is replaced or wrapped, as by an adapter."""
    return _classes(compat_libraries.inner_modules(block))


def _classes(modules: list[nn.Module]) -> list[type]:
    return [module.float_class if isinstance(module, Int8Layer) else type(module) for module in modules]


def _is_intact(block: nn.Module, family: Family, reads_parameters: bool = True) -> bool:
    modules = compat_libraries.inner_modules(block)
    if getattr(block, _LAYOUT, None) != _classes(modules):
        return False
    return not (_obstacle_among(modules, reads_parameters) or family.refusal(block))


def gains_on(module: nn.Module, values: int) -> bool:
    """Whether it is fused, and this many values are enough for that form."""
    return is_fused(module) and values >= getattr(module, _FEWEST_VALUES)


def _is_small(module: nn.Module, x: Any) -> bool:
    return not (isinstance(x, torch.Tensor) and gains_on(module, x.numel()))


def layer_groups(block: nn.Module) -> list[tuple[nn.Module, ...]]:
    """The linear layers that a fused block runs, with those together that share an input. Otherwise none."""
    family = description_of(library_class(block))
    if not isinstance(family, Family) or getattr(block, _LAYOUT, None) != _layout(block):
        return []
    return [group for group in projections(family.describe(block)) if isinstance(group[0], nn.Module)]


def run_fused_block(block: nn.Module, family: Family, arguments: Arguments, _: _Forward) -> Any:
    """None if the block must run itself."""
    is_packed = any(isinstance(value, Packing) for value in arguments.values())
    # An encoder has checked all its blocks before it packs their input.
    if not is_packed and (_is_small(block, arguments.get(family.input)) or not _is_intact(block, family)):
        return None
    call = family.bind(block, arguments)
    if call is None or not can_run(description := family.describe(block), call):
        return None
    return run_block(description, call)


def run_packed(encoder: nn.Module, stack: Stack, arguments: Arguments, forward: _Forward) -> Any:
    """None if the encoder must keep its padding, as in a graph, whose sizes cannot depend on the mask."""
    if torch.compiler.is_compiling():
        return None
    x, mask = stack.padding(encoder, arguments) or (None, None)
    if x is None or mask is None or x.ndim != 3 or x.dtype not in FLOAT_DTYPES or x.is_meta:
        return None
    if not (is_prefetched(mask) or can_pack(encoder, x, x.numel())):  # a mask is prefetched only if so
        return None
    if packing := packing_of(mask, *x.shape[:2]):
        return stack.run(encoder, forward, arguments, packing.pack(x)[None], packing)
    if is_prefetched(mask) and hides_nothing(mask):  # the library would have dropped it, for a faster kernel
        return forward(encoder, **{name: value for name, value in arguments.items() if value is not mask})
    return None


def can_pack(encoder: nn.Module, like: torch.Tensor, values: int) -> bool:
    """For an input of so many values, on the device of `like`."""
    if not gains_on(encoder, values) or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    stack: Any = description_of(library_class(encoder))
    for block in map(compat_libraries.uncompiled, getattr(encoder, stack.blocks)):
        family = description_of(library_class(block))
        if not isinstance(family, Family) or compat_libraries.is_observed(block, allows_sharding=True):
            return False
        # FSDP2 derives a class, and gathers the parameters only once the block is called.
        if not _is_intact(block, family, reads_parameters="library_class" in vars(type(block))):
            return False
    return True


def run_norm(norm: Any, description: RmsNorm, arguments: Arguments, _: _Forward) -> Any:
    """None if the norm must run itself, as where its weight would widen the result."""
    x = arguments.get(description.input)
    if type(x) is not torch.Tensor or x.is_nested or _is_small(norm, x):
        return None
    if not compat_libraries.has_plain_parameters(norm) or not (x.is_cuda or x.is_cpu):
        return None
    weight = norm.weight
    fits = weight.dtype == x.dtype and weight.device == x.device and weight.shape == x.shape[-1:]
    return rms_norm(x, weight, description.eps(norm)) if fits and x.dtype in FLOAT_DTYPES else None


@functools.cache
def _fused_class(kind: Any, own_forward: _Forward) -> type[nn.Module]:
    """One for each `forward` too, since a user may patch the library's, or undo a patch."""
    description: Any = description_of(kind)
    run: Any = {Family: run_fused_block, Stack: run_packed, RmsNorm: run_norm}[type(description)]
    known = description.arguments
    parameters = list(inspect.signature(own_forward).parameters.values())[1:]
    positions = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    defaults = {each.name: each.default for each in parameters}

    @functools.wraps(own_forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments, is_known = {}, len(args) <= len(positions) and not compat.is_exporting()
        for name, value in (*zip(positions, args, strict=False), *kwargs.items()):
            if value is not None and name in known:
                arguments[name] = value
            elif value is not None and value is not defaults.get(name, False):
                is_known = False
        result = run(self, description, arguments, own_forward) if is_known else None
        return own_forward(self, *args, **kwargs) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not fused:
            return kind.__reduce_ex__(self, protocol)
        return _unpickle, (kind, _version(kind)), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "library_class": kind, "__module__": __name__}
    fused = type(kind.__name__, (kind,), members)
    return fused


def _version(kind: type) -> str:
    return str(sys.modules[kind.__module__.partition(".")[0]].__version__)


def _unpickle(kind: Any, version: str) -> nn.Module:
    if version == _version(kind):
        return object.__new__(_fused_class(kind, kind.forward))
    warnings.warn(
        f"{kind.__name__} was accelerated with version {version} of its library, and runs unfused with "
        "this one: call perfkernels.accelerate(model) again",
        stacklevel=1,
    )
    return object.__new__(kind)
