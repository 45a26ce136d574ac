"""The block of timm's vision transformers, for `accelerate`."""

import inspect
from typing import Any

from torch import Tensor

from perfkernels.models.forms import (
    Arguments,
    Attention,
    Block,
    Branch,
    Call,
    Family,
    Mlp,
    Stack,
    activation_of,
    active,
    example_mask,
)

PACKAGE = "timm"


def _describe(block: Any) -> Block:
    attn, mlp = block.attn, block.mlp
    q_norm, k_norm = active(attn.q_norm, attn.k_norm) or (None, None)
    dropout = attn.attn_drop.p if attn.training else 0.0
    attention = Attention((attn.qkv,), attn.proj, attn.head_dim, None, dropout, (q_norm, k_norm))
    layers = Mlp((mlp.fc1,), activation_of(mlp.act), mlp.fc2, inner=active(mlp.drop1, mlp.norm))
    scales = [block.ls1.gamma, block.ls2.gamma] if active(block.ls1) else [None, None]
    return Block(
        (
            Branch(block.norm1, attention, active(attn.proj_drop, block.drop_path1), scales[0]),
            Branch(block.norm2, layers, active(mlp.drop2, block.drop_path2), scales[1]),
        )
    )


def _bind(block: Any, arguments: Arguments) -> Call:
    return Call(arguments["x"], arguments.get("attn_mask"), bool(arguments.get("is_causal")))


def _examples(block: Any, x: Tensor) -> list[dict[str, Any]]:
    options = {"attn_mask": example_mask(x).float().log(), "is_causal": True}
    taken = inspect.signature(block.forward).parameters
    return [{"x": x}, *({"x": x, name: value} for name, value in options.items() if name in taken)]


CLASSES: dict[str, Family | Stack] = {
    "Block": Family(_describe, _bind, frozenset({"x", "attn_mask", "is_causal"}), _examples, input="x")
}
PATCHES = {"PatchEmbed": "proj"}
