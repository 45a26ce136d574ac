"""Swaps a model's layers for ours."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from perfkernels._runtime.checks import FLOAT_DTYPES
from perfkernels._runtime.compat import has_hooks
from perfkernels.nn.composite_mha import CompositeMHA
from perfkernels.nn.switchback_linear import SwitchBackLinear

# Below this width, a step gains little from int8, and loses unless it has many thousands of rows.
MIN_FEATURES = 1024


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
    linear: bool = True,
    attention: bool = False,
    min_features: int = MIN_FEATURES,
    vector_wise_quantization: bool = False,
    mem_efficient: bool = False,
    verbose: bool = True,
) -> Conversion:
    """Replace the `nn.Linear` layers of `model` by `SwitchBackLinear`, in place.

    `attention=True` replaces `nn.MultiheadAttention` by `CompositeMHA` too, and `linear=False` only that.

    The new layers hold the same parameter objects, so dtypes, devices, tied weights, `requires_grad` and
    existing optimizers are unaffected. `include` and `exclude` are regular expressions searched for in a
    module's name, or predicates of it. Linear layers under `min_features` inputs or outputs are left.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError("model is itself a linear layer: use SwitchBackLinear.from_linear(model)")
    if attention and isinstance(model, nn.MultiheadAttention):
        raise ValueError("model is itself an attention layer: use CompositeMHA.from_torch(model)")
    included, excluded = _matcher("include", include, True), _matcher("exclude", exclude, False)
    kinds = (nn.Linear,) * bool(linear) + (nn.MultiheadAttention,) * bool(attention)
    names: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, kinds) and not isinstance(module, (SwitchBackLinear, CompositeMHA)):
            names.setdefault(module, []).append(name)

    report = Conversion()
    for old, aliases in names.items():
        wanted = any(map(included, aliases)) and not any(map(excluded, aliases))
        if reason := _reason_to_leave(old, min_features) if wanted else "filtered out by name":
            report.left |= dict.fromkeys(aliases, reason)
            continue
        layer: nn.Module
        if isinstance(old, nn.Linear):
            layer = SwitchBackLinear.from_linear(
                old, vector_wise_quantization=vector_wise_quantization, mem_efficient=mem_efficient
            )
        else:
            layer = CompositeMHA.from_torch(old)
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
            module.use_nested_tensor = False  # SwitchBackLinear takes no nested tensors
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


def _reason_to_leave(layer: nn.Linear | nn.MultiheadAttention, min_features: int) -> str | None:
    kind = nn.Linear if isinstance(layer, nn.Linear) else nn.MultiheadAttention
    if type(layer) is not kind:
        return f"a subclass of nn.{kind.__name__}, which may do more or never be called"
    if has_hooks(layer):
        return "it has hooks, which would be lost"
    dtype = (layer if isinstance(layer, nn.Linear) else layer.out_proj).weight.dtype
    if dtype not in FLOAT_DTYPES:
        return f"its dtype is {dtype}"
    if isinstance(layer, nn.MultiheadAttention):
        return CompositeMHA.refusal(layer)
    if min(layer.in_features, layer.out_features) < min_features:
        return f"under {min_features} features, too small to gain"
    return None
