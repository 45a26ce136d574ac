"""Whether a fused path may read a submodule's weights instead of calling it."""

from torch import nn

from perfkernels._runtime.backend import PLAIN_TYPES


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Of exactly this class, with no hooks and ordinary parameters. Otherwise it must be called."""
    ordinary = all(type(parameter) in PLAIN_TYPES for parameter in module._parameters.values())
    return type(module) is kind and ordinary and not has_hooks(module)
