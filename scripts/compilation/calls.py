"""Calls on the default device that reach the kernels, for `compile_only` and for the sanitizer."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import perfkernels
from perfkernels import nn
from perfkernels._runtime.plans import clear_plans
from perfkernels.activation import gated
from perfkernels.norm import residual
from perfkernels.ragged_attention import _configs as attention_configs
from perfkernels.ragged_attention.ops import attend_packed
from perfkernels.rotary.ops import rotary

HALF = torch.float16


def each_kernel() -> None:
    """Few calls, which between them reach every kernel that the card can run."""
    usual_calls()
    fused_passes()
    with long_attention():
        _ragged(72, HALF, deterministic=False)
    with perfkernels.force_portable():  # what Hopper's kernels replace
        _layer(lambda: nn.SwitchBackLinear(256, 1024, weight_gradient="8-bit"), 256)
        _step(nn.LiteMLA(192, 6, dtype=HALF), (1, 256, 192))
        _ragged(64, HALF)


@contextlib.contextmanager
def long_attention() -> Iterator[None]:
    """Sequences of any length take the kernels for long ones."""
    with mock.patch.multiple(attention_configs, LONG_FORWARD=0, LONG_BACKWARD=0, ANY_ORDER=0):
        clear_plans()
        try:
            yield
        finally:
            clear_plans()


def usual_calls() -> None:
    _step(perfkernels.layer_norm_modulate, (2, 16, 768), (2, 1, 768), (2, 768))
    _step(perfkernels.layer_norm, (2, 9216), (9216,), (9216,))
    _step(perfkernels.gelu, (64, 64))
    _layer(lambda: nn.SwitchBackMLP(256, 1024, rotate=True, weight_gradient="8-bit"), 256)
    _layer(lambda: nn.AttentionBlock(256), 256)
    codes, state = perfkernels.quantize_rowwise(torch.empty(256, 256, dtype=HALF))
    perfkernels.dequantize_rowwise(codes, state)
    perfkernels.quantize_columnwise_and_transpose(torch.empty(256, 256, dtype=HALF))
    _step(nn.LiteMLA(192, 6, dtype=HALF), (1, 256, 192))
    _ragged(64, HALF)


def fused_passes() -> None:
    """The kernels that `accelerate` adds."""
    join(256, HALF, modulates=True)
    activation(256, "silu", True, sums=True)
    gated.activate(torch.empty(2, 256, dtype=HALF), None, "gelu", False)
    gated.gated_convolution(
        *(torch.empty(shape, dtype=HALF) for shape in ((1, 2, 2, 64), (64, 1, 3, 3), (64,)))
    )
    _step(lambda x: rotary(x, *torch.empty(2, 1, 2, 64, dtype=HALF)), (1, 2, 2, 64))
    _step(perfkernels.rms_norm, (2, 9216), (9216,))


def join(dim: int, stream: torch.dtype, norm: str = "layer", modulates: bool = False) -> None:
    """The pass between two int8 matmuls, and its backward."""
    x, branch, smoothing = (
        torch.empty(4, dim, dtype=stream),
        torch.empty(4, dim, dtype=HALF),
        torch.empty(dim),
    )
    gain = torch.empty((2, dim) if modulates else dim, dtype=stream)
    gate, shift = gain if modulates else None, gain if norm == "layer" else None
    settings = norm, 1e-5, modulates, stream, None, HALF
    stats = residual.add_norm(x, branch, gate, gain, shift, smoothing, *settings)[-1]
    sums = 0b1111 if modulates else 0b1011 if norm == "layer" else 0b0001
    tensors = branch, x, x, stats, branch if modulates else None, gate, gain, smoothing
    residual.add_norm_backward(*tensors, norm, modulates, False, 1 + modulates, sums, stream, HALF)


def activation(dim: int, kind: str, is_gated: bool, sums: bool, dtype: torch.dtype = HALF) -> None:
    x, dy = torch.empty(2, dim * (1 + is_gated), dtype=dtype), torch.empty(2, dim, dtype=dtype)
    gated.activate(x, torch.empty(dim), kind, is_gated)
    gated.activate_backward(dy, x, torch.empty(x.shape[1]), kind, is_gated, sums, True, True)


def other_dtypes() -> None:
    """fp32 takes the most shared memory and other matmul instructions. bf16 has conversions of its own."""
    for dtype in (torch.float32, torch.bfloat16):
        _step(perfkernels.relu_linear_attention, *[(1, 256, 2, 32)] * 3, dtype=dtype)
        _ragged(64, dtype)
        _step(perfkernels.rms_norm, (2, 4096), (4096,), dtype=dtype)
        activation(4096, "gelu", False, sums=True, dtype=dtype)
        _layer(lambda: nn.SwitchBackLinear(1024, 4096, rotate=True, weight_gradient="8-bit"), 1024, dtype)
        perfkernels.quantize_columnwise_and_transpose(torch.empty(256, 256, dtype=dtype))


def largest_tiles() -> None:
    """The widest rows and heads of each setting."""
    for dtype in (HALF, torch.float32):
        for dim in (64, 128):
            _step(perfkernels.relu_linear_attention, *[(1, 256, 2, dim)] * 3, dtype=dtype)
        for dim in (128, 512):
            _ragged(dim, dtype)
    with long_attention():
        for dim in (80, 96, 128):
            _ragged(dim, HALF, deterministic=False)
    _step(perfkernels.layer_norm_modulate, *[(2, 16, 8192)] * 3, dtype=torch.float32)
    _layer(lambda: nn.SwitchBackMLP(4096, 16384, rotate=True), 4096, torch.float32)
    join(8192, torch.float32, modulates=True)
    activation(12288, "gelu_tanh", False, sums=True)
    activation(16384, "silu", True, sums=False)


def ragged_forms() -> None:
    """Sequences that end inside a tile, and enough of them to take every ring around more than once."""
    offsets = torch.tensor([0, 1, 1, 258, 900])
    for is_long, dim, window in itertools.product((False, True), (72, 128), (None, 200)):
        options: dict[str, Any] = {"causal": bool(window), "window": window, "deterministic": bool(window)}
        with long_attention() if is_long else contextlib.nullcontext():
            attention = partial(perfkernels.ragged_attention, offsets=offsets, **options)
            _step(attention, (900, 32, dim), *[(900, 16, dim)] * 2)
    for ends in ([0, 1, 258, 2000], [*range(0, 2001, 40)]):  # each size of step, far enough in to prefetch
        attend_packed(torch.empty(2000, 3072, dtype=HALF), 16, torch.tensor(ends), None, None, False)


def _step(function: Callable[..., Tensor], *shapes: tuple[int, ...], dtype: torch.dtype = HALF) -> None:
    y = function(*(torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes))
    y.backward(torch.empty_like(y))


def _layer(make: Callable[[], torch.nn.Module], width: int, dtype: torch.dtype = HALF) -> None:
    with torch.device("meta"):
        layer = make().to(dtype)
    _step(layer.to_empty(device=torch.get_default_device()), (1, 2, width), dtype=dtype)


def _ragged(dim: int, dtype: torch.dtype, **options: Any) -> None:
    attention = partial(perfkernels.ragged_attention, offsets=torch.tensor([0, 3, 8]), **options)
    _step(attention, *[(8, 2, dim)] * 3, dtype=dtype)
