"""Replays a whole block in inference, where its Python would take longer than its kernels.

Blocks with equal settings and layouts share a recording, which refers to none of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime import compat_libraries
from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.backend import launches_directly
from perfkernels._runtime.plans import PlansByArguments
from perfkernels._runtime.replay import Replayer
from perfkernels.models.forms import Attention, Block, Call, Linear, eps_of
from perfkernels.models.packing import Packing
from perfkernels.nn.int8_layer import Int8Layer

Run = Callable[[Block, Call, Tensor | None], Tensor]

_plans = PlansByArguments[Replayer]()
# A plan is found by numbers, so each set of settings gets one.
_numbers: dict[tuple[Any, ...], int] = {}


def replayed_block(run: Run, block: Block, call: Call, modulation: Tensor | None) -> Tensor:
    if not _can_replay(call) or (parts := _parts_of(block)) is None:
        return run(block, call, modulation)
    tensors, settings = parts
    masks = (None, call.mask.offsets) if isinstance(call.mask, Packing) else (call.mask, None)
    given = call.x, *masks, modulation, call.context, call.context_mask, *(call.angles or (None, None))
    settings += call.causal, call.grid, call.batch_first, autocast_dtype(call.x)
    settings += [tensor is None for tensor in (*given, *tensors)]
    present = [tensor for tensor in (*given, *tensors) if tensor is not None]
    key = *present, _numbers.setdefault(tuple(settings), len(_numbers))
    if replayer := _plans.find(key):
        return replayer.run(*present, functools.partial(run, block, call, modulation))
    _plans.remember(key, Replayer(lambda *arguments: arguments[-1](), calls_so_far=1))
    return run(block, call, modulation)


def _can_replay(call: Call) -> bool:
    """Not with a cache or a library's attention, which have state."""
    if torch.is_grad_enabled() or not launches_directly(call.x):
        return False
    return call.remember is None and call.attend is None


def _parts_of(block: Block) -> tuple[list[Any], list[Any]] | None:
    """The tensors that it reads, and all else that decides its course. None if it calls a module as it is."""
    tensors: list[Any] = []
    settings: list[Any] = [block.post_norm]
    for norm, body, after, scale, is_cross in block.branches:
        if after:
            return None
        if isinstance(body, Attention):
            if body.dropout or body.norms != (None, None):
                return None
            settings += is_cross, body.head_dim, body.scale, body.linear_eps
        else:
            if body.inner or not isinstance(body.activation, str):
                return None
            settings += body.activation, body.gated, body.convolution is None
            tensors += () if body.convolution is None else compat_libraries.weight_and_bias(body.convolution)
        tensors += scale, *(() if norm is None else compat_libraries.own_tensors(norm))
        settings += type(norm), None if norm is None else eps_of(norm), len(body.inputs)
        for layer in (*body.inputs, body.output):
            _add_layer(layer, tensors, settings)
    return tensors, settings


def _add_layer(layer: Linear, tensors: list[Any], settings: list[Any]) -> None:
    if not isinstance(layer, Int8Layer):
        tensors += compat_libraries.weight_and_bias(layer)
        settings.append(None)
        return
    tensors += compat_libraries.own_tensors(layer)
    options = layer.vector_wise_quantization, layer.mem_efficient, layer.rotate, layer.weight_gradient
    settings.append((*options, layer.is_prepared, layer.fewest_rows, layer.shares_input_factors))
