"""Calls on CPU tensors, which reach the kernels under `compile_only`."""

from collections.abc import Callable

import torch
from torch import Tensor

import perfkernels
from perfkernels import nn

HALF = torch.float16


def each_kernel() -> None:
    """Few calls, which between them reach every kernel that the card can run."""
    usual_calls()
    with perfkernels.force_portable():  # what Hopper's kernels replace
        _layer(lambda: nn.SwitchBackLinear(256, 1024, weight_gradient="8-bit"), 256)
        _step(nn.LiteMLA(192, 6, dtype=HALF), (1, 256, 192))
        _ragged(64, HALF)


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


def other_dtypes() -> None:
    """fp32 takes the most shared memory and other matmul instructions. bf16 has conversions of its own."""
    for dtype in (torch.float32, torch.bfloat16):
        _step(perfkernels.relu_linear_attention, *[(1, 256, 2, 32)] * 3, dtype=dtype)
        _ragged(64, dtype)
        _layer(lambda: nn.SwitchBackLinear(1024, 4096, rotate=True, weight_gradient="8-bit"), 1024, dtype)
        perfkernels.quantize_columnwise_and_transpose(torch.empty(256, 256, dtype=dtype))


def largest_tiles() -> None:
    """The widest rows and heads of each setting."""
    for dtype in (HALF, torch.float32):
        for dim in (64, 128):
            _step(perfkernels.relu_linear_attention, *[(1, 256, 2, dim)] * 3, dtype=dtype)
        for dim in (128, 512):
            _ragged(dim, dtype)
    _step(perfkernels.layer_norm_modulate, *[(2, 16, 8192)] * 3, dtype=torch.float32)
    _layer(lambda: nn.SwitchBackMLP(4096, 16384, rotate=True), 4096, torch.float32)


def _step(function: Callable[..., Tensor], *shapes: tuple[int, ...], dtype: torch.dtype = HALF) -> None:
    y = function(*(torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes))
    y.backward(torch.empty_like(y))


def _layer(make: Callable[[], torch.nn.Module], width: int, dtype: torch.dtype = HALF) -> None:
    with torch.device("meta"):
        layer = make().to(dtype)
    _step(layer.to_empty(device="cpu"), (1, 2, width), dtype=dtype)


def _ragged(dim: int, dtype: torch.dtype) -> None:
    offsets = torch.tensor([0, 3, 8])
    _step(lambda q, k, v: perfkernels.ragged_attention(q, k, v, offsets), *[(8, 2, dim)] * 3, dtype=dtype)
