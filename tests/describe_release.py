"""Describes what users see of one version of the project, for test_release.py.

    python describe_release.py TREE OUTPUT [RELEASE_OUTPUT]

It runs on the release and on the working tree, so it uses public names and commands only.
"""

import contextlib
import importlib
import inspect
import io
import os
import pkgutil
import re
import sys
import tomllib
import traceback
from functools import partial
from pathlib import Path

import torch
from torch import nn

MODULES = ["perfkernels", "perfkernels.nn", "perfkernels.integrations.diffusers", "perftrack"]
# The release's integration has no `__all__`.
INTEGRATION = ["LinearAttnProcessor", "use_linear_attention"]
# What users call or override. The classes' other methods serve the packages themselves.
METHODS = ["__call__", "forward", "forward_packed", "from_linear", "from_torch", "prepare_for_eval"]
METHODS += ["inputs", "kernel", "reference", "cost", "peers", "limits", "exact", "export", "randn"]
REQUIRED = "required"
DIM = 32


def exports():
    return {name: getattr(importlib.import_module(name), "__all__", INTEGRATION) for name in MODULES}


def signatures():
    def default(value):
        if value is inspect.Parameter.empty:
            return REQUIRED
        return value.__name__ if inspect.isclass(value) else repr(value)

    callables = {}
    for module, names in exports().items():
        for name in names:
            value = callables[f"{module}.{name}"] = getattr(importlib.import_module(module), name)
            if inspect.isclass(value):
                methods = set(METHODS) & set(dir(value))
                callables |= {f"{module}.{name}.{method}": getattr(value, method) for method in methods}
    return {
        name: [(p.name, p.kind.name, default(p.default)) for p in inspect.signature(call).parameters.values()]
        for name, call in callables.items()
        if callable(call)
    }


def operators():
    def argument(given):
        kind = "KEYWORD_ONLY" if given.kwarg_only else "POSITIONAL_OR_KEYWORD"
        default = repr(given.default_value) if given.has_default_value() else REQUIRED
        return f"{given.real_type} {given.name}", kind, default

    return {
        f"{schema.name}.{schema.overload_name or 'default'}": {
            "arguments": [argument(given) for given in schema.arguments],
            "mutates": [given.name for given in schema.arguments if given.is_write],
            "results": [str(result.real_type) for result in schema.returns],
        }
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("perfkernels::")
    }


def commands():
    """For each command, its flags, whether each takes a value, and whether each argument is optional."""
    entry = tomllib.loads(Path("pyproject.toml").read_text())["project"]["scripts"]["perftrack"]

    def help_of(*command):
        sys.argv = ["perftrack", *command, "--help"]
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            pkgutil.resolve_name(entry)()
        return text.getvalue()

    found = {}
    for command in re.findall(r"^  (\S+)", help_of().partition("Commands:")[2], re.MULTILINE):
        text, flags = help_of(command), {}
        for option in re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE):
            words = re.split(r"[,/ ]+", option)
            flags |= {word: not words[-1].startswith("-") for word in words if word.startswith("-")}
        usage = text.partition("\n\n")[0].partition("[OPTIONS]")[2]
        found[command] = {"flags": flags, "optional": [word.startswith("[") for word in usage.split()]}
    return found


def benchmarks():
    from asv_runner.discovery import disc_benchmarks

    def family(name):
        return getattr(pkgutil.resolve_name(f"benchmarks.{name.rpartition('.')[0]}"), "family", None)

    return {
        found.name: {
            "version": found.version,
            "unit": found.unit,
            "family": family(found.name),
            "shapes": found.params[0],
        }
        for found in disc_benchmarks(os.path.abspath("benchmarks"))
    }


def builders():
    """For each model, a function that makes it. All take (batch, tokens, DIM)."""
    import perfkernels
    from perfkernels import nn as ours

    def prepared(build):
        model = build()
        for module in model.modules():
            if isinstance(module, ours.SwitchBackLinear):
                module.prepare_for_eval()
        return model

    def converted(**options):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 64, 0.0, batch_first=True), 2)
        assert perfkernels.convert(model, min_features=1, verbose=False, **options).converted
        return model

    def sana(**options):
        from diffusers.models.attention_processor import Attention, SanaLinearAttnProcessor2_0

        from perfkernels.integrations.diffusers import use_linear_attention

        layer = Attention(DIM, heads=2, dim_head=16, processor=SanaLinearAttnProcessor2_0(), **options)
        assert use_linear_attention(layer) == 1
        return layer

    found = {
        "GELU": partial(ours.GELU, "tanh"),
        "LayerNorm": partial(ours.LayerNorm, DIM),
        "AttentionBlock": partial(ours.AttentionBlock, DIM, 2),
        "AttentionBlock with scales": partial(
            ours.AttentionBlock, DIM, 2, scaled_cosine=True, scale_heads=True, use_sdpa=False
        ),
        "AttentionBlock in floats": partial(ours.AttentionBlock, DIM, 2, linear_module=nn.Linear),
        "CompositeMHA": partial(ours.CompositeMHA, DIM, 2, batch_first=True),
        "LiteMLA": partial(ours.LiteMLA, DIM, 2),
        "LiteMLA with norms": partial(ours.LiteMLA, DIM, 2, use_bias=True, qk_norm=True),
        "SwitchBackMLP": partial(ours.SwitchBackMLP, DIM, 64),
        "SwitchBackMLP mem_efficient": partial(ours.SwitchBackMLP, DIM, 64, "none", mem_efficient=True),
        "converted": converted,
        "converted with attention": partial(converted, attention=True, vector_wise_quantization=True),
        "diffusers": sana,
        "diffusers with norms": partial(sana, qk_norm="rms_norm_across_heads", kv_heads=2, bias=True),
    }
    for form in ("", "Global", "GlobalMemEfficient", "Vectorwise"):
        found[f"SwitchBackLinear{form}"] = partial(getattr(ours, f"SwitchBackLinear{form}"), DIM, 48)
    frozen = "SwitchBackLinear", "SwitchBackLinearVectorwise", "SwitchBackMLP", "AttentionBlock", "converted"
    return found | {f"{name}, prepared": partial(prepared, found[name]) for name in frozen}


def behaviour(model):
    """The output in inference and in training, and every gradient."""
    torch.manual_seed(1)
    x = torch.randn(2, 5, DIM, requires_grad=True)

    def call():
        return model(x, x, x)[0] if isinstance(model, nn.MultiheadAttention) else model(x)

    repr(model)  # It reads attributes that a call may not.
    model.eval()
    with torch.no_grad():
        inferred = call()
    model.train()
    y = call()
    leaves = {"x": x, **dict(model.named_parameters())}
    gradients = torch.autograd.grad(y, list(leaves.values()), torch.randn(y.shape))
    return {"inference": inferred, "training": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def saved_models():
    found = {}
    for name, build in builders().items():
        torch.manual_seed(0)
        model = build()
        # Weights that start as ones or zeros would hide a model that ignores them.
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        torch.save(model, pickled := io.BytesIO())
        found[name] = {
            "pickle": pickled.getvalue(),
            "state": model.state_dict(),
            "behaviour": behaviour(model),
        }
    return found


def loaded_models(saved):
    """What the release's models do here, once unpickled and once rebuilt from their `state_dict`."""

    def unpickled(name):
        model = torch.load(io.BytesIO(saved[name]["pickle"]), weights_only=False)
        classes = [[type(module) for module in each.modules()] for each in (model, builders()[name]())]
        assert classes[0] == classes[1], classes
        return behaviour(model)

    def rebuilt(name):
        model = builders()[name]()
        model.load_state_dict(saved[name]["state"])
        return behaviour(model)

    def keys(name):
        return list(builders()[name]().state_dict())

    return {name: {how.__name__: attempt(how, name) for how in (unpickled, rebuilt, keys)} for name in saved}


def attempt(function, *arguments):
    """The result, or the traceback as a string, so that one broken promise does not hide the others."""
    try:
        return function(*arguments)
    except Exception:
        return traceback.format_exc()


def main(tree, output, release_output=None):
    sys.path[0] = tree
    for name in MODULES:
        assert Path(importlib.import_module(name).__file__).is_relative_to(tree), name
    found = {part.__name__: attempt(part) for part in (exports, signatures, operators, commands, benchmarks)}
    if release_output:
        found["models"] = attempt(loaded_models, torch.load(release_output, weights_only=False)["models"])
    else:
        found["models"] = saved_models()
    torch.save(found, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
