"""Decides what runs a call: Triton, Triton's interpreter, or the reference."""

import os

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from perfkernels._runtime import compat
from perfkernels._runtime.compat import is_jit_tracing

# Triton reads this once too, when a kernel is defined.
INTERPRETER_IS_ON = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
TRITON_ON_CPU = INTERPRETER_IS_ON
PLAIN_TYPES = (Tensor, nn.Parameter, type(None))


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or (TRITON_ON_CPU and tensor.is_cpu)


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether torch.compile, an exporter or a tensor subclass has to see the call as an operator."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            return True
    return is_compiling() or is_jit_tracing()


def is_exporting_onnx() -> bool:
    """torch's own test takes ten times as long where the answer is no."""
    return compat.is_exporting() and torch.onnx.is_in_onnx_export()


def launches_directly(*tensors: Tensor) -> bool:
    """Whether ops on these run their kernels at once, with no operator or reference in between."""
    return uses_triton(tensors[0]) and not is_traced(*tensors) and tensors[0].numel() > 0


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a fused path may read the module's weights instead of calling it."""
    if type(module) is not kind or compat.has_hooks(module):
        return False
    return all(type(parameter) in PLAIN_TYPES for parameter in compat.own_parameters(module))
