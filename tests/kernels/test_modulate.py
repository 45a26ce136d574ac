from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfkernels import fused_modulate, layer_norm_modulate
from perfkernels._runtime import backend
from perfkernels._runtime.launch import reciprocal
from perfkernels._runtime.plans import clear_plans
from tests.kernels.support import (
    COMPILE_BACKEND,
    DEVICE,
    DTYPES,
    assert_as_accurate_as_torch,
    huge,
    randn,
    step,
)

both = pytest.mark.parametrize("function", [fused_modulate, layer_norm_modulate])


def in_torch(function):
    def composed(x, scale, shift):
        scale, shift = (
            m.reshape(m.shape[0], *[1] * (x.ndim - 2), m.shape[1]) if m.ndim == 2 < x.ndim else m
            for m in (scale, shift)
        )
        if function is layer_norm_modulate:
            x = torch.nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6)
        return x * (1 + scale) + shift

    return composed


def check(function, x, scale, shift, dy=None, under_test=None):
    inputs = (x, scale, shift)
    dy = randn(*x.shape, dtype=x.dtype) if dy is None else dy
    before = [value.clone() for value in (*inputs, dy)]
    actual = step(under_test or function, inputs, dy)
    # The second call takes the plans that the first one left.
    assert all(map(torch.equal, actual, step(under_test or function, inputs, dy)))
    torchs = step(in_torch(function), inputs, dy)
    exact = step(in_torch(function), [value.double() for value in inputs], dy)
    for results in zip(actual, torchs, exact, strict=True):
        assert_as_accurate_as_torch(*results)
    with torch.no_grad():
        assert_as_accurate_as_torch(function(*inputs), torchs[0], exact[0])
    assert all(map(torch.equal, before, (*inputs, dy)))


def chunked(batch, tokens, dim, dtype=torch.float32):
    shift, scale, *_ = randn(batch, 1, 6 * dim, dtype=dtype).chunk(6, dim=-1)
    return randn(batch, tokens, dim, dtype=dtype), scale, shift


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 37, 96), (1, 21, 768), (2, 5, 1101), pytest.param((3, 50, 17000), marks=pytest.mark.gpu)]
)
def test_matches_float64(function, dtype, shape, each_path):
    check(function, *chunked(*shape, dtype))


@pytest.mark.parametrize("batch", [17, 65, pytest.param(1000, marks=pytest.mark.gpu)])
def test_adds_many_partial_sums(batch):
    x, dy = randn(2, batch, 1, 40)
    _, _, dscale, dshift = step(fused_modulate, (x, *randn(2, 40)), dy)
    torch.testing.assert_close((dscale, dshift), ((dy * x).sum((0, 1)), dy.sum((0, 1))), atol=1e-4, rtol=1e-5)


@given(divisor=st.integers(1, 2**31 - 1), number=st.integers(0, 2**31 - 1))
def test_a_reciprocal_divides_exactly(divisor, number):
    multiplier, exponent = reciprocal(divisor)
    for n in (number, 2**31 - 1, 2**31 // divisor * divisor - 1):
        assert n * multiplier < 2**63 and n * multiplier >> exponent == n // divisor


def test_rows_wider_than_one_program():
    check(layer_norm_modulate, *chunked(1, 3, 8300))


@both
@pytest.mark.parametrize(
    ("x", "scale", "shift"),
    [
        ((2, 12, 64), (2, 64), (2, 1, 64)),
        ((2, 12, 64), (2, 1, 64), (2, 12, 64)),
        ((2, 12, 64), (2, 12, 64), (2, 64)),
        ((2, 12, 64), (2, 12, 64), (2, 12, 64)),
        ((2, 12, 64), (1, 1, 64), (2, 1, 64)),
        ((2, 12, 64), (1, 12, 64), (64,)),
        ((2, 2, 64), (2, 64), (2, 64)),
        ((2, 1, 64), (2, 64), (1, 64)),
        ((2, 3, 4, 64), (2, 64), (2, 3, 1, 64)),
        ((12, 64), (12, 64), (1, 64)),
        ((64,), (64,), (64,)),
    ],
)
def test_broadcast_forms(function, x, scale, shift):
    check(function, randn(*x), randn(*scale), randn(*shift))


@both
@given(batch=st.integers(1, 3), tokens=st.integers(1, 40), dim=st.sampled_from([24, 130]))
def test_any_batch_and_length(function, batch, tokens, dim):
    torch.manual_seed(0)
    check(function, *chunked(batch, tokens, dim, torch.float16))


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda: randn(10, 3, 64).transpose(0, 1),
        lambda: randn(3, 64, 10).transpose(1, 2),
        lambda: randn(3, 20, 128)[:, ::2, ::2],
        lambda: randn(3, 10, 67)[..., 3:],
        lambda: randn(3 * 10 * 64 + 1)[1:].view(3, 10, 64),
        lambda: randn(1, 1, 64).expand(3, 10, 64),
    ],
    ids=["transposed", "column-major", "stepped", "odd-rows", "unaligned", "expanded"],
)
def test_any_strides(function, view):
    check(function, *chunked(3, 10, 64))  # the same shape with other strides must not share a launch
    check(function, view(), view()[:, :1], view(), dy=view())


@both
def test_a_repeated_call_skips_its_checks_and_no_other_does(function):
    clear_plans()
    x, scale, shift = chunked(2, 6, 64)
    function(x, scale, shift)
    with mock.patch("perfkernels.norm.ops.check_tensor") as check_tensor:
        function(x + 1, scale, shift)
        check_tensor.assert_not_called()
        for other in ((x.half(), scale, shift), (x, scale.clone(), shift), (x, scale, shift[:1])):
            check_tensor.reset_mock()
            torch.testing.assert_close(function(*other), in_torch(function)(*(t.float() for t in other)))
            check_tensor.assert_called()


@both
def test_repeated_calls_follow_alignment_and_the_need_for_gradients(function):
    _, scale, shift = chunked(2, 6, 64)
    for start in (0, 0, 1, 0):
        x = randn(2 * 6 * 64 + 1)[start:][: 2 * 6 * 64].view(2, 6, 64)
        for modifiers in ((scale, shift), (scale, scale)):
            torch.testing.assert_close(function(x, *modifiers), in_torch(function)(x, *modifiers))
        check(function, x, scale, shift)


def test_gradient_of_a_sum_has_stride_zero():
    check(fused_modulate, *chunked(2, 5, 32), dy=torch.ones((), device=DEVICE).expand(2, 5, 32))


@both
@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty(function, shape):
    modifier = randn(shape[0], 1, shape[2])
    y, dx, dscale, dshift = step(function, (randn(*shape), modifier, modifier), randn(*shape))
    assert y.shape == dx.shape == shape
    assert torch.equal(dscale, torch.zeros_like(modifier)) and torch.equal(dshift, dscale)


def test_each_batch_gets_its_own_chunk():
    table = torch.full((3, 6 * 96), 99.0, device=DEVICE)
    shift, scale, *_ = table.chunk(6, dim=1)
    for b in range(3):
        scale[b], shift[b] = b, 10 * b
    y = fused_modulate(torch.ones(3, 5, 96, device=DEVICE), scale, shift)
    assert [row.unique().tolist() for row in y] == [[1], [12], [23]]


@pytest.mark.parametrize("dim", [96, 8300])
def test_rows_far_from_zero_keep_their_variance(dim):
    x, scale, shift = chunked(2, 4, dim)
    exact = in_torch(layer_norm_modulate)((x + 1000).double(), scale.double(), shift.double())
    assert (layer_norm_modulate(x + 1000, scale, shift) - exact).abs().max() < 1e-3


def test_constant_rows_give_the_shift_and_eps_has_its_effect():
    x, scale, shift = chunked(2, 4, 64)
    assert torch.equal(layer_norm_modulate(torch.ones_like(x), scale, shift), shift.expand_as(x))
    expected = torch.nn.functional.layer_norm(x, (64,), eps=0.5) * (1 + scale) + shift
    torch.testing.assert_close(layer_norm_modulate(x, scale, shift, eps=0.5), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes masked rows too
def test_eps_of_zero_leaves_no_nan_from_rows_past_the_end():
    inputs = chunked(2, 5, 64)
    results = step(lambda *a: layer_norm_modulate(*a, eps=0), inputs, randn(2, 5, 64))
    assert all(result.isfinite().all() for result in results)


def test_fp16_sums_do_not_overflow_midway():
    x = torch.ones(1, 64, 16, dtype=torch.float16, device=DEVICE)
    dy = torch.cat([x[:, :32] * 30000, x[:, :32] * -30000], dim=1)
    _, _, dscale, dshift = step(fused_modulate, (x, x[:, 0] * 0, x[:, 0]), dy)
    assert not dscale.any() and not dshift.any()


@both
def test_mixed_dtypes_promote(function):
    x, scale, shift = chunked(2, 6, 64)
    results = step(function, (x.half(), scale, shift.half()), randn(2, 6, 64))
    assert [result.dtype for result in results] == [
        torch.float32,
        torch.float16,
        torch.float32,
        torch.float16,
    ]
    torch.testing.assert_close(results[0], in_torch(function)(x.half().float(), scale, shift.half().float()))


@both
def test_autocast_gives_torchs_dtype(function):
    with torch.autocast(DEVICE, torch.float16):
        check(function, *chunked(2, 6, 64, torch.float16))


@both
def test_saved_tensors_may_come_back_with_other_strides(function):
    inputs = chunked(2, 6, 64)
    check(function, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        check(function, *inputs)


@both
def test_reference_path(function, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    clear_plans()
    inputs = [value.cpu() for value in chunked(2, 6, 64, torch.bfloat16)]
    check(function, *inputs, dy=torch.randn(2, 6, 64).bfloat16())


@both
def test_second_derivatives_are_refused(function):
    x, scale, shift = (value.requires_grad_() for value in map(torch.clone, chunked(2, 3, 16)))
    (dx,) = torch.autograd.grad(function(x, scale, shift).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        (dx.sum() + scale.sum()).backward()


@both
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(function, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=COMPILE_BACKEND)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    x, scale, shift = chunked(4, 128 if DEVICE == "cuda" else 3, 768, dtype)
    check(function, x, scale[:, 0], shift, under_test=compiled)


@pytest.mark.parametrize("eps", [None, 1e-6])
def test_opcheck(eps):
    x, scale, shift = (value.detach().requires_grad_() for value in chunked(2, 5, 32))
    torch.library.opcheck(torch.ops.perfkernels.modulate, (x, scale, shift, eps, torch.float32))
    x, scale = x.detach(), scale.detach()
    stats = eps and torch.ops.perfkernels.modulate(x, scale, scale, eps, torch.float32)[1]
    arguments = (randn(2, 5, 32), x, scale, stats, [2, 5, 32], torch.float32)
    torch.library.opcheck(torch.ops.perfkernels.modulate_backward, arguments)


@both
@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("shift", lambda: randn(2, 3, 1, 64), ValueError),
        ("shift", lambda: randn(2, 5, 64), ValueError),
        ("scale", lambda: randn(12, 64), ValueError),
        ("scale", lambda: randn(2, 1, 1), ValueError),
        ("scale", lambda: randn(), ValueError),
        ("scale", lambda: torch.empty(2, 1, 64, device="meta"), ValueError),
        ("scale", lambda: 0.5, TypeError),
        ("x", lambda: randn(), ValueError),
        ("x", lambda: randn(2, 12, 64).long(), TypeError),
        ("x", lambda: randn(2, 12, 64).to_sparse(), TypeError),
    ],
)
def test_bad_arguments_are_named(function, argument, value, error):
    arguments = dict(zip(("x", "scale", "shift"), chunked(2, 12, 64), strict=True))
    function(**arguments)  # a remembered launch must not let the bad call through
    with pytest.raises(error, match=f"^{argument} "):
        function(**arguments | {argument: value()})


@pytest.mark.parametrize(
    ("eps", "error"), [(-1.0, ValueError), (float("nan"), ValueError), (None, TypeError)]
)
def test_bad_eps(eps, error):
    with pytest.raises(error, match=r"^eps "):
        layer_norm_modulate(*chunked(1, 2, 8), eps=eps)


@pytest.mark.gpu
@huge
@both
@pytest.mark.parametrize("shape", [(32, 1024, 2048), (1, 5000, 1152), (700, 3, 3072), (2, 600, 8192)])
def test_full_size(function, shape, each_path):
    check(function, *chunked(*shape, torch.bfloat16))


@pytest.mark.gpu
@huge
@both
@pytest.mark.parametrize("shape", [(1, 58300, 36864), (1026, 1024, 2048)])
def test_more_than_2_to_the_31_elements(function, shape):
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    scale, shift = randn(2, shape[0], 1, shape[2], dtype=torch.bfloat16)
    dy = x.flip(2)
    y, dx, _, dshift = step(function, (x, scale, shift), dy)
    tail = [value[-1:, -1:].double() for value in (x, scale, shift)]
    exact = step(in_torch(function), tail, dy[-1:, -1:])
    for actual, expected in ((y[-1:, -1:], exact[0]), (dx[-1:, -1:], exact[1])):
        torch.testing.assert_close(actual.double(), expected, rtol=0.01, atol=0.001)
    torch.testing.assert_close(
        dshift[-1, 0].float(), dy[-1].sum(0, dtype=torch.float32), rtol=0.01, atol=0.01
    )


@pytest.mark.gpu
@both
def test_cuda_graph_replays_on_new_data(function):
    inputs, dy = chunked(4, 64, 256), randn(4, 64, 256)
    step(function, inputs, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(function, inputs, dy)
    for value in (*inputs, dy):
        value.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step(function, inputs, dy)))
