"""From a converted model to one for inference, and back to floats."""

from collections import Counter

from torch import nn

from perfkernels._runtime import compat
from perfkernels.models.changes import changing, check_model, int8_layers
from perfkernels.models.fusing import is_fused, unfuse
from perfkernels.models.prefetching import set_prefetching
from perfkernels.models.selection import sharded_modules
from perfkernels.models.sharing import prepare_together, rotated_groups
from perfkernels.models.swapping import check_swap_back, is_converted, swap_back


def prepare_for_eval(model: nn.Module) -> None:
    """Make every int8 layer of `model` keep only its weight's codes, in place. The outputs stay the same.

    Those weights stop training. A weight that is tied to another module's stays a parameter, since its floats
    are needed anyway. It does not call `model.eval()`.
    """
    check_model(model)
    layers = int8_layers(model)
    if not layers:
        raise ValueError(
            "model has no int8 layers: call perfkernels.convert(model) first, and see its report"
        )
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    sharded = sharded_modules(model)
    layers = {name: layer for name, layer in layers.items() if not layer.is_prepared}
    for name, layer in layers.items():
        if layer in sharded:
            raise ValueError(
                f"{name} is sharded: load the full state_dict into a new model, and prepare that"
            )
        if _is_offloaded(layer):
            raise ValueError(f"{name} is offloaded: prepare the model first, and dispatch it afterwards")
        if not compat.is_plain_parameter(layer.weight):
            raise ValueError(
                f"{name}.weight is a {type(layer.weight).__name__}, and must be a plain parameter"
            )
    with changing(model):
        waiting = [layer for layer in layers.values() if users[id(layer.weight)] == 1]
        for group in rotated_groups(model):
            if all(layer in waiting for layer in group):
                prepare_together(group)
        for layer in waiting:
            layer.prepare_for_eval()


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, `convert` and `prepare_for_eval`, in place.

    A prepared layer gets a new parameter with its dequantized codes, and the others keep theirs. A layer that
    was built as int8, and not converted, stays so and can train again.
    """
    check_model(model)
    converted = {name: module for name, module in model.named_modules() if is_converted(module)}
    for name, module in converted.items():
        check_swap_back(name, module)
    for name, layer in int8_layers(model).items():
        if layer.is_prepared and _is_offloaded(layer):
            raise ValueError(f"{name} is offloaded: load the model without offloading, and restore that")
    with changing(model):
        for layer in int8_layers(model).values():
            layer.unprepare()
        for module in converted.values():
            swap_back(module)
        for layer in int8_layers(model).values():
            vars(layer).pop("fewest_rows", None)
        for module in filter(is_fused, model.modules()):
            unfuse(module)
        set_prefetching(model)


def _is_offloaded(layer: nn.Module) -> bool:
    """Its hook loads tensors by name, so it cannot follow a change of form."""
    hook = compat.accelerate_hook(layer)
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
