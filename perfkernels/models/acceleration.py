"""Fuses the blocks of a model that we know, and makes its wide linear layers int8."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from perfkernels._runtime import compat_libraries
from perfkernels._runtime.launch import ceil_div
from perfkernels.models import fusing, selection, verification
from perfkernels.models.changes import changing, check_model
from perfkernels.models.conversion import MIN_FEATURES, Conversion, convert_layers, experts_in
from perfkernels.models.forms import Description, Family, RmsNorm, Stack
from perfkernels.models.libraries import INT8_CLASSES, PATCH_EMBEDDINGS
from perfkernels.models.patches import fuse_patches
from perfkernels.models.prefetching import set_prefetching
from perfkernels.models.selection import Filter
from perfkernels.models.swapping import check_swap_back, is_converted, swap_back
from perfkernels.nn.int8_layer import Int8Layer, Options

# Within a fused block, a narrower layer gains too, since its input needs no pass of its own.
MIN_FUSED_FEATURES = 768
# A weight is quantized for each call, which takes as long as int8 saves on a few thousand rows.
FEWEST_ROWS = 4096
# Of rows · inputs · outputs. Less would not repay the launches that int8 adds.
FEWEST_PRODUCTS = 2**33
# Of a block's input. With fewer, the card waits for the host, and fusing would only add to the host's work.
FEWEST_VALUES = 2**22


@dataclass
class Acceleration(Conversion):
    """What `accelerate` did, by module name. It has the fields of `convert`'s report too."""

    fused: list[str] = field(default_factory=list)
    """The blocks that run the fused kernels."""
    unpadded: list[str] = field(default_factory=list)
    """The encoders that drop their padding."""
    unfused: dict[str, str] = field(default_factory=dict)
    """The blocks, encoders and norms of a known family that keep their own code, with the reason for each."""
    norms: list[str] = field(default_factory=list)
    """The RMSNorms outside those blocks that run as one kernel."""
    patches: list[str] = field(default_factory=list)
    """The convolutions that embed an image's patches, and run as a matmul."""

    def __str__(self) -> str:
        first = f"perfkernels fused {len(self.fused)} of the model's blocks"
        if self.unpadded:
            first += f", and drops the padding in {', '.join(name or 'the model' for name in self.unpadded)}"
        elif not self.fused and not self.unfused:
            first += ", since it knows none of them"
        ours = len(self.converted) + len(self.updated) + len(self.unchanged)
        second = (
            f"{ours} of {ours + len(self.left)} linear layers, with {self.int8_share:.0%} of the weights, "
            "run in int8 on enough rows"
        )
        return "\n".join((first, *_counted(self.unfused), second, *_counted(self.left)))


def _counted(reasons: dict[str, str]) -> list[str]:
    return [f"  left {count}: {why}" for why, count in Counter(reasons.values()).items()]


def accelerate(
    model: nn.Module,
    *,
    int8: bool = True,
    weight_gradient: str = "16-bit",
    include: Filter = None,
    exclude: Filter = None,
    verbose: bool = True,
) -> Acceleration:
    """Run the transformer blocks of `model` on fused kernels, and its wide linear layers in int8, in place.

    It keeps the parameter objects, the `state_dict` keys and the model's class. A block that it does not
    know, or that differs from what it knows, keeps its own code, and still gets int8 layers. `int8=False`
    keeps only the fusions and the unpadding. Int8 layers use `rotate=True`. On too few rows to gain, a layer
    runs in 16 bits, and a block runs its own code.

    `include` and `exclude` are as for `convert`. Excluding a block leaves all of it, and excluding a layer
    only keeps that in floats. `restore` undoes it.
    """
    check_model(model)
    if isinstance(model, tuple(INT8_CLASSES)):
        raise ValueError(
            "model is itself a linear layer: use SwitchBackLinear.from_linear(model, rotate=True)"
        )
    options = Options(rotate=True, weight_gradient=weight_gradient)
    modules = dict(model.named_modules(remove_duplicate=False))
    included = selection.matcher("include", include, modules) if include is not None else None
    excluded = selection.matcher("exclude", exclude, modules)
    report = Acceleration()

    def is_wanted(name: str, module: nn.Module) -> bool:
        inner = (inner for inner, _ in module.named_modules(prefix=name))
        return not excluded(name) and (included is None or any(map(included, inner)))

    with changing(model):
        _fuse(model, report, is_wanted)
        _fuse_patches(model, report, is_wanted)
        set_prefetching(model)
        groups = {
            layer: group
            for name in report.fused
            for group in fusing.layer_groups(modules[name])
            for layer in group
        }
        within_blocks = {inner for name in report.fused for inner in modules[name].modules()}
        names = {module: name for name, module in modules.items()}

        def reason_to_leave(layer: nn.Module) -> str | None:
            if not int8:
                return "int8=False"
            if layer not in groups:
                if layer in within_blocks:
                    return "it has one row for each sample, or is part of nn.MultiheadAttention"
                return selection.too_small(selection.sizes(layer), MIN_FEATURES)
            if any(
                excluded(names[part]) or (included and not included(names[part])) for part in groups[layer]
            ):
                return "it shares its input with a layer that is filtered out"
            return selection.too_small(_sizes(groups[layer]), MIN_FUSED_FEATURES)

        layers = {
            module for module in names if isinstance(module, (*INT8_CLASSES, Int8Layer)) or module in groups
        }
        for layer in filter(is_converted, layers):
            # Codes cannot give back the floats that they were made of.
            if isinstance(layer, Int8Layer) and not layer.is_prepared and reason_to_leave(layer):
                check_swap_back(names[layer], layer)
                swap_back(layer)
        report.left |= experts_in(model, MIN_FEATURES)
        convert_layers(model, report, layers, options, (included, excluded), reason_to_leave)
        for name in (*report.converted, *report.updated, *report.unchanged):
            if isinstance(layer := model.get_submodule(name), Int8Layer):
                inputs, outputs = _sizes(groups.get(modules[name], (layer,)))
                layer.fewest_rows = max(FEWEST_ROWS, ceil_div(FEWEST_PRODUCTS, inputs * outputs))
    if verbose:
        print(report)
    return report


def _sizes(group: tuple[nn.Module, ...]) -> tuple[int, int]:
    return selection.sizes(group[0])[0], sum(selection.sizes(layer)[1] for layer in group)


def _fuse(model: nn.Module, report: Acceleration, is_wanted: Callable[[str, nn.Module], bool]) -> None:
    """From the last module, so that blocks come before their encoder, and the one tested has no index 0."""
    mismatches: dict[str, str | None] = {}

    def reason_to_leave(module: nn.Module, description: Description) -> str | None:
        if isinstance(description, RmsNorm):
            return verification.norm_mismatch(module, description)
        if isinstance(description, Stack):
            blocks = map(compat_libraries.uncompiled, getattr(module, description.blocks, [module]))
            if not all(map(fusing.is_fused, blocks)):
                return "an encoder keeps its padding unless all its blocks are fused"
            return verification.stack_mismatch(module, description)
        if reason := verification.foreign_part(module) or fusing.obstacle(module, description):
            return reason
        if (kind := verification.kind_of(module)) not in mismatches:
            mismatches[kind] = verification.block_mismatch(module, description)
        return mismatches[kind]

    known = [
        (name, module, *found) for name, module in model.named_modules() if (found := _known_class(module))
    ]
    blocks = [module for _, module, _, description in known if isinstance(description, Family)]
    within_blocks = {inner for block in blocks for inner in compat_libraries.inner_modules(block)}
    lists = {Family: report.fused, Stack: report.unpadded, RmsNorm: report.norms}
    for name, module, kind, description in reversed(known):
        if isinstance(description, RmsNorm) and module in within_blocks:
            continue
        fusing.unfuse(module)
        if fusing.library_class(module) is not kind:
            reason: str | None = f"a subclass of {kind.__name__}: if that is FSDP2's, accelerate first"
        else:
            reason = (
                reason_to_leave(module, description) if is_wanted(name, module) else "filtered out by name"
            )
        if reason:
            report.unfused = {name: reason} | report.unfused
        else:
            gains_early = isinstance(description, Family) and description.gains_early
            fusing.fuse(module, FEWEST_VALUES // 4 if gains_early else FEWEST_VALUES)
            lists[type(description)].insert(0, name)


def _fuse_patches(
    model: nn.Module, report: Acceleration, is_wanted: Callable[[str, nn.Module], bool]
) -> None:
    """Only beside fused blocks, since another model's code may rely on the layout of the result."""
    for name, module in model.named_modules():
        child = PATCH_EMBEDDINGS.get(fusing.key_of(type(module)))
        if child and isinstance(conv := getattr(module, child, None), nn.Conv2d):
            fusing.unfuse(conv)
            path = f"{name}.{child}"
            if report.fused and is_wanted(path, conv) and fuse_patches(conv, FEWEST_VALUES):
                report.patches.append(path)


def _known_class(module: nn.Module) -> tuple[type, Description] | None:
    for kind in type(module).__mro__:
        if description := fusing.description_of(kind):
            return kind, description
    return None
