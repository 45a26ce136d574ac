"""Kernel tests run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter does not round to bf16 as the hardware does.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# Inductor needs a C++ compiler and half a minute on a CPU, and adds nothing around a custom op.
COMPILE_BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"
# These take tens of gigabytes, so parallel runs give them all to one process.
huge = pytest.mark.xdist_group("huge")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def step(function, inputs, dy=None, module=None):
    """The output, and the gradients of the inputs and the module's parameters. Without `dy`, y serves."""
    leaves = [value.detach().requires_grad_() for value in inputs]
    y = function(*leaves)
    trained = [p for p in module.parameters() if p.requires_grad] if module is not None else []
    dy = y.detach() if dy is None else dy.to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, [*leaves, *trained], dy)


def assert_as_accurate_as_torch(actual, torchs, exact, terms=0.0):
    """Both the RMS and the largest error are at most twice torch's, give or take a few roundings.

    A result that is zero because its terms cancel has no size of its own to round, so it may keep a few fp32
    roundings of `terms`, the size of what cancelled. For any other result, `terms` changes nothing.
    """
    assert (actual.shape, actual.dtype) == (torchs.shape, torchs.dtype)
    if exact.numel() == 0:
        return
    # In fp32 torch's error can be zero by luck, and the order of a sum decides the rest.
    roundings = 4 if actual.dtype == torch.float32 else 0.5
    # The float64 reference keeps a few roundings of the cancelled terms too.
    is_zero = exact.abs().max() <= 16 * torch.finfo(torch.float64).eps * terms
    residue = 4 * torch.finfo(torch.float32).eps * terms if is_zero else 0.0
    for size in (lambda t: t.square().mean().sqrt(), lambda t: t.abs().max()):
        slack = (roundings * torch.finfo(actual.dtype).eps * size(exact)).clamp(min=residue)
        assert size(actual.double() - exact) <= torch.maximum(2 * size(torchs.double() - exact), slack)


def outside_the_interpreter():
    return {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}


def run_python(*arguments, **variables):
    """In a fresh process, outside the interpreter."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=outside_the_interpreter() | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
