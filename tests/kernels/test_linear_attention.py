import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfkernels import relu_linear_attention
from perfkernels._runtime import backend
from tests.kernels.support import (
    COMPILE_BACKEND,
    DEVICE,
    DTYPES,
    assert_as_accurate_as_torch,
    huge,
    randn,
    step,
)

on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def formula(q, k, v, eps=1e-8):
    dtype, working = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(working).relu(), k.to(working).relu(), v.to(working)
    numerator = torch.einsum("...thi,...hij->...thj", q, torch.einsum("...thi,...thj->...hij", k, v))
    return (numerator / ((q * k.sum(-3, keepdim=True)).sum(-1, keepdim=True) + eps)).to(dtype)


def inputs(*shape, dtype=torch.float16):
    return [randn(*shape, dtype=dtype) for _ in range(3)]


def check(qkv, function=relu_linear_attention, dout=None, eps=1e-8):
    dout = randn(*qkv[0].shape, dtype=qkv[0].dtype) if dout is None else dout
    before = [tensor.clone() for tensor in (*qkv, dout)]
    ours = step(functools.partial(function, eps=eps), qkv, dout)
    torchs = step(functools.partial(formula, eps=eps), qkv, dout)
    exact = step(functools.partial(formula, eps=eps), [tensor.double() for tensor in qkv], dout)
    for results in zip(ours, torchs, exact, strict=True):
        assert_as_accurate_as_torch(*results)
    assert ours[0].is_contiguous() and all(map(torch.equal, before, (*qkv, dout)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 300, 3, 32), (2, 37, 5, 16), (1, 37, 2, 72), on_gpu((3, 500, 2, 64))])
def test_matches_float64(dtype, shape, each_path):
    check(inputs(*shape, dtype=dtype))


@pytest.mark.parametrize("head_dim", [8, 21, 48, 128])
def test_other_head_sizes(head_dim, each_path):
    check(inputs(1, 40, 2, head_dim))


@given(batch=st.integers(1, 2), tokens=st.integers(8, 140), keys=st.integers(8, 140))
def test_any_batch_and_lengths(batch, tokens, keys):
    check([randn(batch, tokens, 2, 32, dtype=torch.float16), *inputs(batch, keys, 2, 32)[:2]])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("tokens", [16, 32, 33])
def test_few_tokens(tokens, dtype):
    check(inputs(2, tokens, 3, 32, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_token_gives_its_value(dtype):
    qkv, dout = inputs(2, 1, 3, 32, dtype=dtype), randn(2, 1, 3, 32, dtype=dtype)
    qkv[0][..., 0] = qkv[1][..., 0] = 1
    zeros = torch.zeros_like(dout)
    torch.testing.assert_close(step(relu_linear_attention, qkv, dout), (qkv[2], zeros, zeros, dout))


@pytest.mark.parametrize("shape", [(20, 2, 32), (2, 2, 20, 2, 32)])
def test_any_leading_dimensions(shape):
    check(inputs(*shape))


@pytest.mark.parametrize(
    "view",
    [
        lambda make: make(2, 20, 3, 2, 32)[:, :, 1],
        lambda make: make(2, 2, 20, 32).transpose(1, 2),
        lambda make: make(2, 2, 32, 20).permute(0, 3, 1, 2),
        lambda make: make(2, 20, 2, 33)[..., 1:],
        lambda make: make(1, 20, 1, 32).expand(2, 20, 2, 32),
    ],
    ids=["packed", "heads first", "channels first", "unaligned", "stride 0"],
)
def test_any_strides(view):
    *qkv, dout = (view(functools.partial(randn, dtype=torch.float16)) for _ in range(4))
    check(qkv, dout=dout)


@pytest.mark.parametrize("queries, keys", [((0, 5), (0, 5)), ((2, 0), (2, 5)), ((2, 5), (2, 0))])
def test_empty(queries, keys):
    qkv = [randn(*queries, 2, 32), randn(*keys, 2, 32), randn(*keys, 2, 32)]
    results = step(relu_linear_attention, qkv, torch.ones_like(qkv[0]))
    assert all(map(torch.equal, results, map(torch.zeros_like, (qkv[0], *qkv))))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("eps", [1e-8, 0])
@pytest.mark.parametrize("negative", [0, 1], ids=["q", "k"])
def test_nothing_active_gives_zero_and_finite_gradients(negative, eps, autocast):
    qkv = inputs(1, 33, 2, 32)
    qkv[negative].fill_(-1)
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        results = step(functools.partial(relu_linear_attention, eps=eps), qkv, torch.ones_like(qkv[0]))
    assert all(torch.equal(result, torch.zeros_like(qkv[0])) for result in results)


def test_eps_has_its_effect():
    check(inputs(1, 33, 2, 32), eps=50.0)


@pytest.mark.parametrize("scales", [(300, 300, 3000), (0.01, 0.01, 0.01)])
def test_sums_beyond_the_range_of_fp16(scales):
    check([tensor * scale for tensor, scale in zip(inputs(1, 200, 2, 32), scales, strict=True)])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_values_far_from_zero_keep_their_gradients(dtype):
    q, k, v = inputs(1, 200, 2, 32, dtype=dtype)
    check([q, k, v + 8])


def test_a_rarely_active_key_channel_keeps_its_output_and_gradient():
    q, k, v = inputs(1, 200, 2, 32)
    k *= 10
    k[..., 0], k[:, 3:5, :, 0] = -1, 1e-3
    q[:, 7], q[:, 7, :, 0] = -1, 1  # reads that channel alone
    check([q, k, v])


@pytest.mark.parametrize("position", range(4))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_the_gradients_of_its_sequence_only(position):
    tensors = [*inputs(2, 20, 2, 32), randn(2, 20, 2, 32, dtype=torch.float16)]
    tensors[position][0, 3, 0, 5] = torch.nan
    gradients = torch.stack(step(relu_linear_attention, tensors[:3], tensors[3])[1:])
    assert gradients[:, 0].isnan().any() and gradients[:, 1].isfinite().all()


def test_autocast_casts_the_inputs():
    q, k, v = inputs(1, 20, 2, 32)
    with torch.autocast(DEVICE, torch.float16):
        out = relu_linear_attention(q.float(), k, v.float())
    assert torch.equal(out, relu_linear_attention(q, k, v))


def test_reference_path(monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    qkv = [tensor.cpu() for tensor in inputs(2, 20, 3, 32)]
    check(qkv, dout=qkv[0].flip(1))


def test_second_derivatives_are_refused():
    q, k, v = (tensor.requires_grad_() for tensor in inputs(1, 20, 2, 32))
    (dq,) = torch.autograd.grad(relu_linear_attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        dq.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(dynamic):
    torch.compiler.reset()
    function = torch.compile(relu_linear_attention, fullgraph=True, dynamic=dynamic, backend=COMPILE_BACKEND)
    check(inputs(2, 20, 3, 32), function)


def test_opcheck():
    q, k, v = inputs(2, 9, 2, 32)
    out, state = torch.ops.perfkernels.linear_attention(q, k, v, 1e-8)
    torch.library.opcheck(torch.ops.perfkernels.linear_attention_backward, (out, q, k, v, state, 1e-8))
    packed = out, torch.stack([q, k, v], 2), state, 1e-8
    torch.library.opcheck(torch.ops.perfkernels.packed_linear_attention_backward, packed)
    torch.library.opcheck(torch.ops.perfkernels.packed_linear_attention, (packed[1].requires_grad_(), 1e-8))
    torch.library.opcheck(torch.ops.perfkernels.linear_attention, (q.requires_grad_(), k, v, 1e-8))


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("q", [1.0], TypeError),
        ("q", randn(2, 32), ValueError),
        ("q", randn(1, 4, 2, 32).double(), TypeError),
        ("k", randn(1, 4, 3, 32), ValueError),
        ("k", randn(2, 4, 2, 32), ValueError),
        ("k", randn(1, 4, 2, 32).half(), TypeError),
        ("v", randn(1, 5, 2, 32), ValueError),
        ("v", torch.empty(1, 4, 2, 32, device="meta"), ValueError),
        ("eps", -1.0, ValueError),
        ("eps", "small", TypeError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    arguments = dict(zip("qkv", inputs(1, 4, 2, 32, dtype=torch.float32), strict=True))
    with pytest.raises(error, match=f"^{name} "):
        relu_linear_attention(**arguments | {name: value})


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(ValueError, match="size 129, but the most is 128"):
        relu_linear_attention(*inputs(1, 4, 1, 129))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_sequence_is_accurate_and_repeats_bit_for_bit(dtype):
    qkv = inputs(1, 16384, 3, 32, dtype=dtype)
    check(qkv)
    assert all(map(torch.equal, *(step(relu_linear_attention, qkv, qkv[2]) for _ in range(2))))


@pytest.mark.gpu
@huge
def test_more_than_2_to_the_31_elements():
    x = torch.empty(29, 65600, 36, 32, dtype=torch.bfloat16, device=DEVICE).normal_()
    qkv = [x, x[:1].flip(1).expand_as(x)[:, :100], x[:, :100]]
    last = [result[-1:].clone() for result in step(relu_linear_attention, qkv, x)]
    torch.testing.assert_close(
        last, step(formula, [tensor[-1:] for tensor in qkv], x[-1:]), atol=2e-3, rtol=0.02
    )
    qkv = [x[:, :100], x, x]
    last = [result[-1:].clone() for result in step(relu_linear_attention, qkv, qkv[0])]
    torch.testing.assert_close(last, step(formula, [t[-1:] for t in qkv], qkv[0][-1:]), atol=1e-6, rtol=0.02)
