import math
from functools import partial

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels import gelu
from perfkernels.activation import ops, reference
from tests.kernels.support import (
    COMPILE_BACKEND,
    DEVICE,
    DTYPES,
    assert_as_accurate_as_torch,
    huge,
    randn,
    step,
)

forms = pytest.mark.parametrize("form", ["none", "tanh"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(x, form, ours=gelu):
    ours, torchs = partial(ours, approximate=form), partial(nn.functional.gelu, approximate=form)
    dy = randn(*x.shape, dtype=x.dtype)
    for triple in zip(
        step(ours, [x], dy), step(torchs, [x], dy), step(torchs, [x.double()], dy), strict=True
    ):
        assert_as_accurate_as_torch(*triple)


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(37, 96), (3, 5, 701), (), (0, 4)])
def test_matches_float64(form, dtype, shape):
    check(2 * randn(*shape, dtype=dtype), form)


@forms
def test_every_fp16_number_is_within_a_rounding(form):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16)
    x = x[x.isfinite()]
    exact = step(partial(nn.functional.gelu, approximate=form), [x.double()], torch.ones_like(x))
    actual = step(partial(gelu, approximate=form), [x], torch.ones_like(x))
    for ours, expected, floor in zip(actual, exact, (6e-8, 2e-6), strict=True):
        torch.testing.assert_close(ours.double(), expected, rtol=5e-4, atol=floor)


@forms
def test_a_nan_stays(form):
    x = torch.tensor([math.nan, 1.0], dtype=torch.float16, device=DEVICE)
    for result in step(partial(gelu, approximate=form), [x], torch.ones_like(x)):
        assert result.isnan().tolist() == [True, False]


def test_any_strides_and_autocast():
    for view in (randn(9, 7).t(), randn(9, 20)[:, 1::2], randn(1, 7).expand(9, -1), randn(4099)[1:]):
        check(view, "none")
    with torch.autocast(DEVICE, torch.float16):
        check(randn(50), "tanh")


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(19, 51), (3, 1408), (2, 16400), pytest.param((3000, 5632), marks=pytest.mark.gpu)]
)
def test_fused_with_quantization(form, dtype, shape, each_path):
    x, dy = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    expected = reference.gelu_quantize(x, form, True), reference.gelu_backward_quantize(dy, x, form, False)
    actual = ops.gelu_quantize(x, form, True), ops.gelu_backward_quantize(dy, x, form, False)
    if shape[1] <= 16384:
        dx, spent = dy.clone(), x.clone()
        state, sums = ops.gelu_backward_quantize_(dx, spent, form)
        assert all(map(torch.equal, (reference.codes_within(spent), state, sums, dx), actual[1]))
    eps = max(torch.finfo(dtype).eps, 1e-5)
    for (codes, *floats), (expected_codes, *expected_floats) in zip(actual, expected, strict=True):
        off = (codes.int() - expected_codes).abs()
        # The widest rows are rounded before they are quantized.
        assert off.max() <= 1 and off.float().mean() < (0.05 if shape[1] > 16384 else 0.002)
        for ours, theirs in zip(floats, expected_floats, strict=True):
            assert (ours.double() - theirs).norm() <= eps * theirs.double().norm()


@pytest.mark.gpu
@huge
def test_more_than_2_to_the_31_elements():
    x = torch.randn(58300 * 9, 4096, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(gelu(x)[-1], gelu(x[-1]))
    assert torch.equal(
        ops.gelu_quantize(x, "tanh", False)[0][-1:], ops.gelu_quantize(x[-1:], "tanh", False)[0]
    )


def test_torch_compile_and_opcheck():
    check(randn(5, 33), "tanh", torch.compile(gelu, fullgraph=True, backend=COMPILE_BACKEND))
    x, registered = randn(3, 40), torch.ops.perfkernels
    for overwrite in (False, True):
        torch.library.opcheck(registered.gelu_backward, (x, x + 1, "none", overwrite))
        torch.library.opcheck(registered.gelu_backward_quantize, (x, x + 1, "tanh", overwrite))
    torch.library.opcheck(registered.gelu, (x.clone().requires_grad_(), "none"))
    torch.library.opcheck(registered.gelu_quantize, (x, "tanh", False))
    for in_place in ("gelu_quantize_into", "gelu_backward_", "gelu_backward_quantize_"):
        torch.library.opcheck(getattr(registered, in_place), (x.clone(), x + 1, "tanh"))


def test_autograd_and_the_operator_notice_what_an_op_overwrites():
    leaf = randn(3, 40).requires_grad_()
    saved = leaf.exp()
    ops.gelu_backward_(saved.detach(), randn(3, 40), "none")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(ValueError, match=r"^dy must be contiguous"):
        torch.ops.perfkernels.gelu_backward_(randn(40, 3).t(), randn(3, 40), "none")


@forms
def test_the_module(form):
    x = randn(40)
    torch.testing.assert_close(perfkernels.nn.GELU(form)(x), nn.GELU(form)(x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"^approximate "):
        gelu(randn(3), "erf")
    with pytest.raises(TypeError, match=r"^x "):
        gelu(randn(3).long())
