"""What a transformer block is made of, in terms of no library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from perfkernels.models.packing import Packing

Step = Callable[[Tensor], Tensor]
"""A module or a function that the block calls as it is, such as a dropout."""


class Matrix(NamedTuple):
    """A linear layer that is no module of its own, and so has no int8 form."""

    weight: Tensor
    bias: Tensor | None


Linear = Any
"""An `nn.Linear`, a 1×1 convolution or a `Matrix`."""


class Attention(NamedTuple):
    inputs: tuple[Linear, ...]
    """For q, k and v, or one for all three."""
    output: Linear
    head_dim: int
    scale: float | None = None
    dropout: float = 0.0
    """Of the attention weights, in the mode that the block is in."""
    norms: tuple[Step | None, Step | None] = (None, None)
    """Of q and of k, over each head. With `norms_span_heads`, over all at once."""
    norms_span_heads: bool = False
    linear_eps: float | None = None
    """With this, it is ReLU linear attention."""


class Mlp(NamedTuple):
    inputs: tuple[Linear, ...]
    activation: str | Step
    """The name of one that `activation/gated.py` has, or any other."""
    output: Linear
    gated: bool = False
    """Whether the activation of the first half of the hidden values multiplies the second."""
    inner: Sequence[Step] = ()
    """After the activation."""
    convolution: Any = None
    """Sana's: a depthwise 3×3 one between a SiLU and a gate, in place of the activation."""


class Branch(NamedTuple):
    """`x + gate · after(scale · body(norm(x)))`. In a post-norm block, the norm is of that sum instead."""

    norm: nn.Module | None
    body: Attention | Mlp
    after: Sequence[Step] = ()
    scale: Tensor | None = None
    is_cross: bool = False
    """Whether k and v are made of the call's `context`."""


class Block(NamedTuple):
    branches: tuple[Branch, ...]
    post_norm: bool = False


class Call(NamedTuple):
    """The inputs of one call. Masks are SDPA's."""

    x: Tensor
    mask: Tensor | Packing | None = None
    causal: bool = False
    angles: tuple[Tensor, Tensor] | None = None
    """The cosines and the sines of rotary position embeddings."""
    remember: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Puts k and v in an empty cache."""
    modulation: Callable[[], Tensor] | None = None
    """Gives (batch, 6, dim): a shift, a scale and a gate for the first branch, and then for the last."""
    context: Tensor | None = None
    context_mask: Tensor | None = None
    grid: tuple[int, int] | None = None
    """The image's height and width, in tokens."""
    batch_first: bool = True
    attend: Callable[..., Tensor] | None = None
    """Replaces SDPA and its mask. It gets the `Attention` and SDPA's q, k and v, and gives tokens first."""


Arguments = Mapping[str, Any]
"""Of a library's `forward`, by name, without those that are None."""


class Family(NamedTuple):
    describe: Callable[[Any], Block]
    """It reads the block anew for each call, and so sees its mode and its options of the moment."""
    bind: Callable[[Any, Arguments], Call | None]
    """None for a call that the block must run itself."""
    arguments: frozenset[str]
    """Those that `bind` knows. With any other, the block runs itself."""
    examples: Callable[[Any, Tensor], list[dict[str, Any]]]
    """Calls that between them use every option, for a CPU copy of the block and an input (batch, 6, dim)."""
    refusal: Callable[[Any], str | None] = lambda _: None
    """Names an option of the block that has no fused form."""
    input: str = "hidden_states"
    """The argument that becomes `Call.x`."""
    gains_early: bool = False
    """Whether the library's block makes so many launches that ours gains on a quarter of the usual input."""


class Stack(NamedTuple):
    """An encoder that holds blocks, and can drop the padding for all of them."""

    blocks: str
    """The name of their list."""
    padding: Callable[[Any, Arguments], tuple[Tensor, Tensor] | None]
    """The input as (batch, tokens, dim), and a mask of rank 4 as SDPA takes it, if the call has one."""
    run: Callable[[Any, Callable[..., Any], Arguments, Tensor, Packing], Any]
    """Gets the encoder, its own `forward`, the arguments and the packed rows, and gives the padded result."""
    arguments: frozenset[str]
    example: Callable[[Any, Tensor, Tensor], dict[str, Any]]
    """Arguments for an input and a (batch, tokens) mask that is True where a token counts."""


class TextModel(NamedTuple):
    """A model that embeds tokens for its encoder, and passes a mask of rank 4 on to that as it is."""

    encoder: str
    """The name of that `Stack`."""
    padding: Callable[[Any, Sequence[Any], Arguments], Tensor | None]
    """Of a call's arguments and keywords: its (batch, tokens) mask, if SDPA's would have the same effect."""
    width: Callable[[Any], int]
    mask: str = "attention_mask"
    embeddings: str = "inputs_embeds"
    """These two are keywords of its `forward`."""


class RmsNorm(NamedTuple):
    """One outside any block, such as a decoder's last. Its module has a `weight`."""

    eps: Callable[[Any], float]
    input: str = "hidden_states"

    @property
    def arguments(self) -> frozenset[str]:
        return frozenset({self.input})


Description = Family | Stack | RmsNorm

_ACTIVATIONS = {
    "gelu": ("GELU", "GELUActivation"),
    "gelu_tanh": ("GELUTanh", "NewGELUActivation", "FastGELUActivation"),
    "quick_gelu": ("QuickGELU", "QuickGELUActivation"),
    "silu": ("SiLU", "SiLUActivation"),
    "relu": ("ReLU",),
}
_KINDS = {name: kind for kind, names in _ACTIVATIONS.items() for name in names}


def activation_of(function: Step) -> str | Step:
    """Names only suggest a kind. `accelerate` compares the results before it relies on one."""
    if not isinstance(function, nn.Module):
        return (
            "relu"
            if function is nn.functional.relu
            else "gelu"
            if function is nn.functional.gelu
            else function
        )
    kind = _KINDS.get(type(function).__name__)
    return (
        "gelu_tanh" if kind == "gelu" and getattr(function, "approximate", "") == "tanh" else kind or function
    )


def outputs_of(layer: Linear) -> int:
    return getattr(layer, "out_features", None) or layer.weight.shape[0]


def eps_of(norm: Any) -> float:
    return norm.variance_epsilon if "variance_epsilon" in vars(norm) else norm.eps


def active(*modules: nn.Module | None) -> list[Step]:
    """Without those that do nothing now, such as a dropout in eval mode."""
    steps: list[Step] = []
    for module in modules:
        if module is None or isinstance(module, nn.Identity):
            continue
        probability = module.p if isinstance(module, nn.Dropout) else getattr(module, "drop_prob", None)
        if probability is None or (probability and module.training):
            steps.append(module)
    return steps


def example_mask(x: Tensor) -> Tensor:
    """For `Family.examples`: each query sees its own key, and some others."""
    return (torch.rand(x.shape[0], 1, x.shape[1], x.shape[1]) < 0.6) | torch.eye(x.shape[1], dtype=torch.bool)


def projections(block: Block) -> list[tuple[Linear, ...]]:
    """The block's linear layers, with those together that share an input."""
    groups = []
    for branch in block.branches:
        inputs = branch.body.inputs
        groups += [*((inputs[:1], inputs[1:]) if branch.is_cross else (inputs,)), (branch.body.output,)]
    return groups
