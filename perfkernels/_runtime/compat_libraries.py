"""Every private part of torch's modules and of the model libraries that the adapters use."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from perfkernels._runtime.backend import PLAIN_TYPES

# transformers leaves these on a model once it has been asked for hidden states or attention weights.
_RECORDER = "output_capturing_hook"


def is_observed(module: nn.Module, allows_sharding: bool = False, allows: object = None) -> bool:
    """Whether a hook, or a forward of its own, could see or change what goes through the module."""
    if module._backward_hooks or module._backward_pre_hooks or "forward" in module.__dict__:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        is_sharding = allows_sharding and getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        if not is_sharding and hook is not allows and getattr(hook, "__name__", "") != _RECORDER:
            return True
    return False


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Without its handle, which a copy of the module lacks."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def inner_modules(module: nn.Module) -> list[nn.Module]:
    """`modules()` without the module itself, in a third of the time."""
    found = []
    for child in module._modules.values():
        if child is not None:
            found.append(child)
            if child._modules:
                found += inner_modules(child)
    return found


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """In a tenth of the time that a module takes to look them up."""
    parameters = layer._parameters if isinstance(layer, nn.Module) else {}
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def own_tensors(module: nn.Module) -> tuple[Tensor | None, ...]:
    return *module._parameters.values(), *module._buffers.values()


def has_plain_parameters(module: nn.Module) -> bool:
    for parameter in module._parameters.values():  # noqa: SIM110, which would take twice the time
        if type(parameter) not in PLAIN_TYPES:
            return False
    return True


def rebuilt(
    module: nn.Module, kind: Callable[[nn.Module], type[nn.Module]], make: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A copy with other classes and parameters, and without hooks. Its buffers are on the CPU."""
    result: Any = object.__new__(kind(module))
    bound = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "gradient_checkpointing")
    vars(result).update({name: value for name, value in vars(module).items() if name not in bound})
    vars(result).update(vars(nn.Module()))
    for name, parameter in module._parameters.items():
        result._parameters[name] = None if parameter is None else nn.Parameter(make(parameter), False)
    for name, buffer in module._buffers.items():
        result._buffers[name] = None if buffer is None else make(buffer) if buffer.is_meta else buffer.cpu()
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else rebuilt(child, kind, make)
    return result


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes, apart from those that all modules have."""
    usual = vars(nn.Module())
    return {name: value for name, value in vars(module).items() if name not in usual}


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, if it has."""
    return module._modules.get("_orig_mod") or module


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def selects_sdpa(model: Any) -> bool:
    """Whether a model of transformers takes its attention from the interface, and can do with SDPA's."""
    # transformers tells by a class's source. One from a notebook has none, so its nearest base is asked.
    kind: Any = next(k for k in type(model).__mro__ if hasattr(k, "_supports_sdpa") and _has_source(k))
    return bool(model._supports_sdpa and kind._supports_sdpa and kind._can_set_attn_implementation())


def _has_source(kind: type) -> bool:
    return str(getattr(sys.modules.get(kind.__module__), "__file__", "")).endswith(".py")


def assert_on_device(condition: Tensor, message: str) -> None:
    """It fails when the device gets there, so the host does not wait."""
    torch._assert_async(condition, message)


def recorded_hidden_states() -> list[Tensor | None]:
    """The list to which transformers adds each block's result, in a call that asks for them."""
    collected = sys.modules["transformers.utils.output_capturing"]._active_collector.get()
    return (collected or {}).get("hidden_states", [])


def chunks_feed_forward(block: Any) -> bool:
    """Whether diffusers runs the block's MLP in slices, to save memory."""
    return block._chunk_size is not None
