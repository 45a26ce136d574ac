"""Swaps a model's layers for ours."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from perfkernels._runtime.checks import FLOAT_DTYPES
from perfkernels.nn.switchback_linear import SwitchBackLinear

# Below this width, quantizing the activations costs more than int8 saves.
MIN_FEATURES = 1024

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Conversion:
    """What `convert` did, by module name."""

    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""

    def __str__(self) -> str:
        reasons = "".join(f"; left {count}: {why}" for why, count in Counter(self.left.values()).items())
        total = len(self.converted) + len(self.left)
        return f"perfkernels converted {len(self.converted)} of {total} layers{reasons}"


def convert(
    model: nn.Module,
    include: str | Callable[[str], bool] | None = None,
    exclude: str | Callable[[str], bool] | None = None,
    *,
    min_features: int = MIN_FEATURES,
    vector_wise_quantization: bool = False,
    mem_efficient: bool = False,
    verbose: bool = True,
) -> Conversion:
    """Replace the `nn.Linear` layers of `model` by `SwitchBackLinear`, in place.

    The new layers hold the same parameter objects, so dtypes, devices, tied weights, `requires_grad` and
    existing optimizers are unaffected. `include` and `exclude` are regular expressions searched for in a
    module's name, or predicates of it. Layers with fewer than `min_features` inputs or outputs are left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError("model is itself a linear layer: use SwitchBackLinear.from_linear(model)")
    included, excluded = _matcher("include", include, True), _matcher("exclude", exclude, False)
    names: dict[nn.Linear, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and not isinstance(module, SwitchBackLinear):
            names.setdefault(module, []).append(name)

    report = Conversion()
    for linear, aliases in names.items():
        wanted = any(map(included, aliases)) and not any(map(excluded, aliases))
        if reason := _reason_to_leave(linear, min_features) if wanted else "filtered out by name":
            report.left |= dict.fromkeys(aliases, reason)
            continue
        layer = SwitchBackLinear.from_linear(
            linear, vector_wise_quantization=vector_wise_quantization, mem_efficient=mem_efficient
        )
        for name in aliases:
            parent_name, _, attribute = name.rpartition(".")
            parent = model.get_submodule(parent_name)
            setattr(parent, attribute, layer)
            if isinstance(parent, nn.TransformerEncoderLayer):
                # Its fused inference path reads the weights and never calls the layers. This turns it off.
                parent.activation_relu_or_gelu = 0
        report.converted += aliases
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(m, SwitchBackLinear) for m in module.modules()
        ):
            module.use_nested_tensor = False  # nested tensors serve that same path
    if verbose:
        print(report)
    return report


def _matcher(name: str, given: str | Callable[[str], bool] | None, default: bool) -> Callable[[str], object]:
    if given is None:
        return lambda _: default
    if callable(given):
        return given
    try:
        return re.compile(given).search
    except (re.error, TypeError) as error:
        raise ValueError(f"{name} must be a regular expression or a function of a name: {error}") from error


def _reason_to_leave(linear: nn.Linear, min_features: int) -> str | None:
    if type(linear) is not nn.Linear:
        return "a subclass of nn.Linear, which may do more or never be called"
    if any(getattr(linear, table) for table in _HOOK_TABLES) or "forward" in vars(linear):
        return "it has hooks, which would be lost"
    if linear.weight.dtype not in FLOAT_DTYPES:
        return f"its dtype is {linear.weight.dtype}"
    if min(linear.in_features, linear.out_features) < min_features:
        return f"under {min_features} features, too small to gain"
    return None
