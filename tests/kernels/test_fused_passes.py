"""RMSNorm, and the kernels of a fused block, against float64 or their references."""

import pytest
import torch
from torch.nn import functional

import perfkernels
from perfkernels.activation import gated, reference_gated
from perfkernels.norm import reference_residual, residual
from perfkernels.quantize.reference import smoothing
from perfkernels.rotary.ops import rotary
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES, assert_as_accurate_as_torch, randn, step

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def factors(width):
    return smoothing(randn(4, width))[:width].clone()


def assert_same(actual, expected):
    """Codes may differ by one, where a value lies between two."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            error, size = (ours.float() - theirs.float()).abs(), theirs.float().abs().max()
            if ours.dtype == torch.int8:
                assert error.max() <= 1 and error.mean() < 0.15
            else:
                assert error.max() <= size * max(torch.finfo(ours.dtype).eps, 4e-3 * (DEVICE == "cuda"), 5e-4)


def torch_rms_norm(x, weight=None):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "has_weight"), [((2, 9, 300), True), ((300,), False), ((5, 8200), True)])
def test_rms_norm_is_as_accurate_as_torch(shape, has_weight, dtype):
    inputs, dy = [randn(*shape, dtype=dtype), *[randn(shape[-1], dtype=dtype)] * has_weight], randn(*shape)
    exact = step(torch_rms_norm, [value.double() for value in inputs], dy.to(dtype))
    for results in zip(
        step(perfkernels.rms_norm, inputs, dy), step(torch_rms_norm, inputs, dy), exact, strict=True
    ):
        assert_as_accurate_as_torch(*results)


def test_rms_norm_takes_any_strides_and_empty_tensors_and_compiles():
    x, weight, dy = randn(300, 6, 2).permute(2, 1, 0)[:, ::2], randn(600)[::2], randn(2, 3, 300)
    expected = step(perfkernels.rms_norm, [x.contiguous(), weight.contiguous()], dy)
    compiled = torch.compile(perfkernels.rms_norm, fullgraph=True, backend=COMPILE_BACKEND)
    for function in (perfkernels.rms_norm, compiled):
        torch.testing.assert_close(step(function, [x, weight], dy), expected, rtol=0, atol=0)
    y, dx, dweight = step(perfkernels.rms_norm, [x[:0], weight], dy[:0])
    assert y.shape == dx.shape == (0, 3, 300) and not dweight.any()
    perfkernels.rms_norm(x.clone().requires_grad_()).relu_().sum().backward()


def test_rms_norm_names_a_wrong_argument():
    with pytest.raises(ValueError, match=r"weight has shape \(3,\)"):
        perfkernels.rms_norm(randn(2, 4), randn(3))
    with pytest.raises(TypeError, match="x must be"):
        perfkernels.rms_norm(randn(2, 4).double())
    with pytest.raises(ValueError, match="eps"):
        perfkernels.rms_norm(randn(2, 4), eps=-1)


@pytest.mark.parametrize(
    ("norm", "stream", "per_sample", "post"),
    [("layer", torch.float32, False, True), ("layer", HALF, True, False), ("rms", HALF, False, False)],
)
def test_the_pass_between_matmuls_matches_its_reference(norm, stream, per_sample, post):
    rows, dim, samples = 18, 288, 2 if per_sample else 1
    x, branch = randn(rows, dim, dtype=stream) + 1, randn(rows, dim, dtype=HALF)
    gate, gain, shift = randn(2, 3, dim).unbind(1) if per_sample else randn(3, dim)
    forward = x, branch, gate, gain, shift, factors(dim), norm, 1e-5, per_sample, stream, stream, HALF
    total, *_, stats = results = residual.add_norm(*forward)
    assert_same(results, reference_residual.add_norm(*forward))
    gradients = randn(rows, dim, dtype=HALF), randn(rows, dim, dtype=stream)
    settings = norm, per_sample, post, samples, 0b1111 if norm == "layer" else 0b1001, stream, HALF
    backward = *gradients, total, stats, branch, gate, gain, factors(dim), *settings
    assert_same(residual.add_norm_backward(*backward), reference_residual.add_norm_backward(*backward))


@pytest.mark.parametrize(
    ("kind", "is_gated", "dim", "sums", "rotates"),
    [
        ("gelu", False, 288, True, True),
        ("silu", True, 288, False, True),
        ("silu", True, 288, True, True),
        ("gelu_tanh", True, 44, True, True),
        ("quick_gelu", False, 1100, False, False),
        ("relu", False, 288, False, True),
    ],
)
def test_activations_match_their_references(kind, is_gated, dim, sums, rotates):
    x, dy = 3 * randn(5, dim * (1 + is_gated), dtype=HALF), randn(5, dim, dtype=HALF)
    forward = x, factors(dim) if rotates else None, kind, is_gated
    assert_same(gated.activate(*forward), reference_gated.activate(*forward))
    settings = factors(x.shape[1]) if rotates else None, kind, is_gated, sums, True, True
    results = gated.activate_backward(dy, x, *settings)
    assert_same(results, reference_gated.activate_backward(dy, x, *settings))
    if dim % 32 == 0:
        y = dy.clone()
        torch.testing.assert_close(
            (y, *gated.activate_backward_over_dy(y, x, *settings)), results, rtol=0, atol=0
        )
        torch.testing.assert_close(
            (dy, x, *gated.activate_backward_(dy, x, *settings)), results, rtol=0, atol=0
        )


@pytest.mark.parametrize("grid", [(6, 3), (1, 1)])
def test_the_gated_convolution_is_as_accurate_as_torch(grid):
    inputs = randn(2, *grid, 48, dtype=HALF), randn(48, 1, 3, 3, dtype=HALF), randn(48, dtype=HALF)
    exact = reference_gated.gated_convolution(*(value.double() for value in inputs))
    assert_as_accurate_as_torch(
        gated.gated_convolution(*inputs), reference_gated.gated_convolution(*inputs), exact
    )


@pytest.mark.parametrize("samples", [1, 2])
def test_rotary_is_as_accurate_as_torch(samples):
    cos, sin = randn(2, samples, 3, 24, dtype=HALF)
    x, dy = randn(2, 3, 5, 24, dtype=HALF), randn(2, 3, 3, 24, dtype=HALF)

    def plain(x):
        first, second = x[:, :, :3].chunk(2, 3)
        return x[:, :, :3] * cos[:, :, None] + torch.cat((-second, first), 3) * sin[:, :, None]

    ours = step(lambda x: rotary(x[:, :, :3], cos, sin), [x], dy)
    for results in zip(ours, step(plain, [x], dy), step(plain, [x.double()], dy), strict=True):
        assert_as_accurate_as_torch(*results)
