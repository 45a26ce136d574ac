"""Notices a block that no longer is what its description says, by running both forms on a copy of it.

The copy is on the CPU, in fp32, with random parameters. So the test does not depend on the model's device,
dtype or values: a gate that starts at zero would hide its whole branch.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from perfkernels._runtime import compat_libraries
from perfkernels.models import fusing
from perfkernels.models.execution import can_run, width_of, width_refusal
from perfkernels.models.forms import Family, RmsNorm, Stack, TextModel
from perfkernels.nn.int8_layer import Int8Layer

# Rounding leaves about 1e-6. Mistaking one form of GELU for the other gives 1e-4.
_TOLERANCE = 2e-5
_TOKENS = 6
_UNKNOWN = "it has an option, or is of a version, that perfkernels does not know"


def foreign_part(block: nn.Module) -> str | None:
    """An adapter that is off now would pass the test, and could be turned on later."""
    packages = {"torch", type(block).__module__.partition(".")[0]}
    for name, module in block.named_modules():
        kind = fusing.library_class(module)
        if kind.__module__.partition(".")[0] not in packages or parametrize.is_parametrized(module):
            return f"its {name} is a {kind.__module__}.{kind.__name__}, an adapter or another stand-in"
    return None


def kind_of(module: nn.Module) -> str:
    """Equal for modules that differ only in their parameters' values and their place, and need one test."""
    parts: list[Any] = []
    for name, inner in module.named_modules():
        settings = compat_libraries.settings_of(inner)
        plain = {
            k: v for k, v in settings.items() if isinstance(v, int | float | str | tuple) and k != "layer_idx"
        }
        objects = {k: getattr(v, "__name__", type(v)) for k, v in settings.items() if k not in plain}
        shapes = [parameter.shape for parameter in inner.parameters(recurse=False)]
        parts.append((name, fusing.library_class(inner), id(settings.get("config")), plain, objects, shapes))
    return repr(parts)


def block_mismatch(block: nn.Module, family: Family) -> str | None:
    def compare() -> str | None:
        copy = _random_copy(block)
        width = width_of(family.describe(copy))
        if reason := width_refusal(width):
            return reason
        forward = type(copy).forward
        fusing.fuse(copy)
        # Dropout draws its numbers in the order of memory, which is the same in both forms for one sample.
        for training, batch in ((False, 2), (True, 1)):
            copy.train(training)
            sides = []
            for function in (forward, type(copy).forward):
                torch.default_generator.manual_seed(0)
                examples = family.examples(copy, torch.randn(batch, _TOKENS, width))
                sides.append(
                    [function(copy, **arguments) for arguments in examples[: 1 if training else None]]
                )
            if not all(map(_agree, *sides)):
                return _UNKNOWN
        example = family.examples(copy, torch.randn(1, _TOKENS, width))[0]
        call = family.bind(copy, example)  # the forms also agree if ours has passed on every call
        return None if call and can_run(family.describe(copy), call) else _UNKNOWN

    return _isolated(compare)


def stack_mismatch(encoder: nn.Module, stack: Stack) -> str | None:
    def compare() -> str | None:
        copy = _random_copy(encoder).eval()
        block, forward, is_token = _keep_first_block(copy), type(copy).forward, _example_padding()
        family: Any = fusing.description_of(type(block))
        arguments = stack.example(copy, torch.randn(2, _TOKENS, width_of(family.describe(block))), is_token)
        with torch.enable_grad():  # which keeps torch's own encoder from its nested tensors
            next(block.parameters()).requires_grad_()
            expected = forward(copy, **arguments)
        fusing.fuse(block)
        fusing.fuse(copy)
        actual = fusing.run_packed(copy, stack, arguments, forward)
        if type(actual) is not type(expected):
            return _UNKNOWN
        expected, actual = (y if isinstance(y, Tensor) else y[0] for y in (expected, actual))
        is_token = is_token if expected.shape[:2] == is_token.shape else is_token.t()
        return None if _agree(expected[is_token], actual[is_token]) else _UNKNOWN

    return _isolated(compare)


def text_model_mismatch(model: nn.Module, text: TextModel) -> str | None:
    """Whether any of its results changes when it gets SDPA's mask in place of a (batch, tokens) one."""

    def compare() -> str | None:
        copy, is_token = _random_copy(model).eval(), _example_padding()
        _keep_first_block(getattr(copy, text.encoder))
        inputs = {text.embeddings: torch.randn(2, _TOKENS, text.width(model))}
        results = [copy(**inputs, **{text.mask: mask})[:] for mask in (is_token, is_token[:, None, None])]
        return None if all(map(_agree, *results)) else _UNKNOWN

    return _isolated(compare)


def _keep_first_block(encoder: nn.Module) -> nn.Module:
    stack: Any = fusing.description_of(type(encoder))
    setattr(encoder, stack.blocks, blocks := getattr(encoder, stack.blocks)[:1])
    return blocks[0]


def _example_padding() -> Tensor:
    return torch.arange(_TOKENS) < torch.tensor([[_TOKENS - 2], [_TOKENS]])


def norm_mismatch(norm: nn.Module, description: RmsNorm) -> str | None:
    def compare() -> str | None:
        copy: Any = _random_copy(norm)
        forward = type(copy).forward
        fusing.fuse(copy)
        x = torch.randn(_TOKENS, len(copy.weight)) * description.eps(copy) ** 0.5  # so small that eps counts
        actual = fusing.run_norm(copy, description, {description.input: x}, forward)
        return None if actual is not None and _agree(forward(copy, x), actual) else _UNKNOWN

    return _isolated(compare)


def _agree(expected: Any, actual: Tensor) -> bool:
    if not isinstance(expected, Tensor) or expected.shape != actual.shape:
        return False
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _isolated(compare: Callable[[], str | None]) -> str | None:
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        _plain_fp32(),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        try:
            return compare()
        except Exception as error:  # whatever a changed library raises, its own forward still works
            return f"{_UNKNOWN} ({type(error).__name__}: {error})"


@contextlib.contextmanager
def _plain_fp32() -> Iterator[None]:
    """oneDNN is turned off if it follows a `set_float32_matmul_precision` that rounds to fewer bits."""
    mkldnn: Any = torch.backends.mkldnn
    before = mkldnn.enabled, torch.get_default_dtype()
    mkldnn.enabled &= {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision} <= {"none", "ieee"}
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        mkldnn.enabled = before[0]
        torch.set_default_dtype(before[1])


def _random_copy(module: nn.Module) -> nn.Module:
    copy = compat_libraries.rebuilt(module, fusing.library_class, _random_like)
    for name, inner in copy.named_modules():
        original = module.get_submodule(name)
        if isinstance(original, Int8Layer) and original.is_prepared:
            inner.weight = nn.Parameter(_random_like(original.weight), False)
        if isinstance(inner, nn.Dropout):  # one that is off may be turned on later
            inner.p = 0.25
    return copy


def _random_like(tensor: Tensor) -> Tensor:
    """Each row of a matrix is the one above, moved by one place, so the largest takes next to no memory."""
    if tensor.ndim < 2:
        return torch.rand(tensor.shape) + 0.5 * torch.randn(tensor.shape)
    inputs = math.prod(tensor.shape[1:])
    values = torch.randn(tensor.shape[0] + inputs) / math.sqrt(inputs)
    return values.as_strided(tensor.shape, (1, *torch.empty(tensor.shape[1:], device="meta").stride()))
