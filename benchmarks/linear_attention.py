"""ReLU linear attention, alone and as the LiteMLA layer of Sana's diffusion transformer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, pad, rms_norm, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from perftrack import Cost, KernelBenchmark, Shape, compiled, grid, require
from perftrack.suite import Row

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def torch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """ReLU linear attention with its sums in fp32. A channel of ones in v gives the denominator."""
    dtype, working = q.dtype, torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (part.transpose(1, 2).to(working) for part in (q.relu(), k.relu(), v))
        out = q @ (k.transpose(2, 3) @ pad(v, (0, 1), value=1.0))
        return (out[..., :-1] / (out[..., -1:] + 1e-8)).to(dtype).transpose(1, 2)


def _allow_tf32(device: torch.device) -> None:
    """Lets the peers' fp32 sums use TF32, which is faster."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")


class Attention(KernelBenchmark):
    family = "linear-attention"
    version = "1"
    shapes = [
        Shape(batch=1, tokens=256, heads=4, head_dim=32, small=True),
        Shape(batch=1, tokens=16384, heads=70, head_dim=32),
    ]

    def inputs(self, batch: int, tokens: int, heads: int, head_dim: int) -> tuple[Tensor, ...]:
        _allow_tf32(self.device)
        return tuple(self.randn(batch, tokens, heads, head_dim, grad=True) for _ in range(3))

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", "relu_linear_attention")

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch_attention(q, k, v)

    def cost(self, batch: int, tokens: int, heads: int, head_dim: int) -> tuple[Cost, Cost]:
        elements, name = batch * tokens * heads * head_dim, str(self.dtype).removeprefix("torch.")
        flops, size = 4 * elements * (head_dim + 1), elements * self.dtype.itemsize
        return Cost(flops, 4 * size, name), Cost(2 * flops, 7 * size, name)


def _layer(
    head_dim: int, attend: Attend, x: Tensor, qkv: Tensor, proj: Tensor, bias: Tensor, *norms: Tensor
) -> Tensor:
    parts = list(linear(x, qkv).chunk(3, -1))
    for index, weight in enumerate(norms):
        parts[index] = rms_norm(parts[index], weight.shape, weight.to(parts[2].dtype), 1e-5).to(
            parts[2].dtype
        )
    y = linear(attend(*(part.unflatten(2, (-1, head_dim)) for part in parts)).flatten(2), proj, bias)
    return y.clamp(-65504, 65504) if y.dtype == torch.float16 else y


class LiteMLA(KernelBenchmark):
    family = "linear-attention"
    version = "1"
    tolerance = 0.01  # bf16 rounds five times on the way to dx
    shapes = [
        Shape(batch=1, tokens=256, dim=128, head_dim=32, small=True, launch_bound=True),
        Shape(batch=16, tokens=4096, dim=1152, head_dim=32),
    ]
    full_grid = grid(batch=[16], tokens=[1024, 4096, 16384], dim=[1152, 2240], head_dim=[32])

    def inputs(
        self, batch: int, tokens: int, dim: int, head_dim: int, autocast: bool = False, qk_norm: bool = False
    ) -> tuple[Tensor, ...]:
        if dim % head_dim:
            raise ValueError(f"dim must be a multiple of head_dim, but they are {dim} and {head_dim}")
        _allow_tf32(self.device)
        self.head_dim, self.autocast = head_dim, autocast and self.dtype != torch.float32
        return _layer_inputs(self, batch, tokens, dim, qk_norm)

    def kernel(self) -> Callable[..., Any]:
        return self.cast(_our_layer(self.head_dim, *self.arguments))

    def reference(self, x: Tensor, *parameters: Tensor) -> Tensor:
        layer = partial(_layer, self.head_dim, torch_attention)
        if x.numel() <= 2**27:
            return layer(x, *parameters)
        # In float64, what the whole batch saves would not fit the card.
        return torch.cat([checkpoint(layer, part, *parameters, use_reentrant=False) for part in x.split(1)])

    def peers(self) -> Mapping[str, Callable[..., Any]]:
        def eager(*arguments: Tensor) -> Tensor:
            return _layer(self.head_dim, torch_attention, *arguments)

        return {"eager": self.cast(eager), "compiled": self.cast(compiled(eager))}

    def limits(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "torch_backward": self.cast(partial(_layer, self.head_dim, _OursThenTorch.apply)),
            "flash": self.cast(partial(_layer, self.head_dim, _flash_attention)),
            "projections": self.cast(_projections),
        }

    def cast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.autocast:
            return function
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)(function)

    def cost(self, batch: int, tokens: int, dim: int, head_dim: int, **_: bool) -> tuple[Cost, Cost]:
        flops = 2 * batch * tokens * dim * (4 * dim + 2 * (head_dim + 1))
        x, weights = batch * tokens * dim * self.dtype.itemsize, 4 * dim * dim * self.dtype.itemsize
        name = str(self.dtype).removeprefix("torch.")
        return Cost(flops, 2 * x + weights, name), Cost(2 * flops, 3 * x + 2 * weights, name)

    def export(self, row: Row) -> Mapping[str, Any]:
        row.notes.append(f"{row.flops / 2e9:.4g} GMACs")
        return row.record() | {"macs": int(row.flops) // 2}


def _layer_inputs(case: LiteMLA, batch: int, tokens: int, dim: int, qk_norm: bool) -> tuple[Tensor, ...]:
    """x, the weights of qkv and proj, the bias of proj, and the weights of the norms."""
    values = [case.randn(batch, tokens, dim), case.randn(3 * dim, dim) / dim**0.5]
    values += [case.randn(dim, dim) / dim**0.5, case.randn(dim) / tokens**0.5]
    values += [1 + case.randn(dim) / 8 for _ in range(2 * qk_norm)]
    if case.autocast or case.dtype == torch.float32:
        # Exact in the matmuls' format: rounding would flip some ReLUs, and swamp the gradients' error.
        values = [value.to(case.dtype if case.autocast else torch.float16).float() for value in values]
    return values[0].requires_grad_(), *map(torch.nn.Parameter, values[1:])


def _our_layer(head_dim: int, x: Tensor, *parameters: Tensor) -> Callable[..., Tensor]:
    dim, (qkv, proj, bias, *norms) = x.shape[2], parameters
    layer = require("perfkernels.nn", "LiteMLA")(dim, dim // head_dim, qk_norm=bool(norms), device="meta")
    layer.qkv.weight, layer.proj.weight, layer.proj.bias = qkv, proj, bias
    if norms:
        layer.q_norm.weight, layer.k_norm.weight = norms
    return lambda x, *_: layer(x)


class _OursThenTorch(torch.autograd.Function):
    """Our forward, and a backward that repeats torch's forward and differentiates that."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        return require("perfkernels", "relu_linear_attention")(q, k, v)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return torch.autograd.grad(torch_attention(*leaves), leaves, dout)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        ).transpose(1, 2)


def _projections(x: Tensor, qkv: Tensor, proj: Tensor, bias: Tensor, *norms: Tensor) -> Tensor:
    """The layer's matmuls in a chain, with no attention."""
    for weight in qkv.chunk(3):
        x = linear(x, weight)
    return linear(x, proj, bias + sum(norms) if norms else bias)
