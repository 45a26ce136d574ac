import itertools
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from perfkernels._runtime import backend
from perfkernels.ragged_attention import _configs, reference
from perfkernels.ragged_attention.ops import attend, attend_packed, ragged_attention
from scripts.compilation.calls import long_attention
from tests.kernels.support import (
    COMPILE_BACKEND,
    DEVICE,
    DTYPES,
    assert_as_accurate_as_torch,
    huge,
    randn,
    run_python,
    step,
)


def offsets_of(lengths, device=DEVICE, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=dtype)


def operands(lengths, heads, dim, dtype=torch.float16, key_lengths=None, key_heads=None):
    """q, k, v and a gradient of the output."""
    rows, keys = (sum(lengths), heads), (sum(key_lengths or lengths), key_heads or heads)
    return [randn(*sizes, dim, dtype=dtype) for sizes in (rows, keys, keys, rows)]


def torch_attention(q, k, v, lengths, key_lengths=None, causal=False, scale=None, window=None):
    parts = []
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    for sequence in zip(q.split(lengths), *(t.split(key_lengths or lengths) for t in (k, v)), strict=True):
        if len(sequence[0]) and len(sequence[1]):
            options = {"is_causal": causal}
            if window:
                row, key = (torch.arange(len(t), device=q.device) for t in sequence[:2])
                distance = row[:, None] - key
                options = {"attn_mask": (distance < window) & (distance > (-1 if causal else -window))}
            by_head = (t.transpose(0, 1)[None] for t in sequence)
            parts.append(scaled_dot_product_attention(*by_head, scale=scale, **options)[0].transpose(0, 1))
        else:
            parts.append(sequence[0] * 0 + (sequence[1].sum() + sequence[2].sum()) * 0)
    return torch.cat(parts)


def cancelling_terms(q, k, lengths, key_lengths):
    """The size of the terms in the gradients of q and k, which cancel where every query sees a single key."""
    queries = max(rows if keys else 0 for rows, keys in zip(lengths, key_lengths, strict=True))
    largest = max(t.abs().max().item() for t in (q, k)) if queries else 0.0
    return (queries * q.shape[-1]) ** 0.5 * largest


def check_step(tensors, lengths, key_lengths=None, function=ragged_attention, **options):
    *qkv, dy = tensors
    ours = partial(function, offsets=offsets_of(lengths), max_len=max(lengths), **options)
    if key_lengths:
        ours = partial(ours, key_offsets=offsets_of(key_lengths, dtype=torch.int64))
    torchs = partial(torch_attention, lengths=lengths, key_lengths=key_lengths, **options)
    actual = step(ours, qkv, dy)
    expected = step(torchs, [t.contiguous() for t in qkv], dy.contiguous())
    exact = step(torchs, [t.double() for t in qkv], dy)
    terms = cancelling_terms(*qkv[:2], lengths, key_lengths or lengths)
    for results in zip(actual, expected, exact, (0.0, terms, terms, 0.0), strict=True):
        assert_as_accurate_as_torch(*results)
    return actual


# The interpreter takes as long again for a second head, and the other tests have several.
HEADS = 2 if DEVICE == "cuda" else 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(dtype, causal, each_path):
    lengths = [1, 64, 0, 131, 17]
    check_step(operands(lengths, HEADS, 32, dtype), lengths, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention(causal, each_path):
    lengths, key_lengths = [70, 3, 2, 0, 9], [5, 140, 0, 6, 9]
    check_step(operands(lengths, 2, 64, key_lengths=key_lengths), lengths, key_lengths, causal=causal)


@pytest.mark.parametrize(
    "dim", [1, 12, 16, 72, 80, 90, 128, 256, pytest.param(264, marks=pytest.mark.gpu), 512]
)
def test_head_sizes(dim, each_path):
    check_step(operands([67, 5], 1, dim), [67, 5])


@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(4, 2, 64), (3, 1, 72), (2, 1, 256)])
def test_heads_that_share_their_keys(heads, key_heads, dim, each_path):
    lengths, key_lengths = [40, 3], [70, 5]
    tensors = operands(lengths, heads, dim, key_lengths=key_lengths, key_heads=key_heads)
    check_step(tensors, lengths, key_lengths, causal=heads == 4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 20, 100, 2**40])
def test_sliding_window(window, causal):
    # The second sequence's last queries are out of reach of all its keys, and so are the third's last keys.
    lengths, key_lengths = [200, 130, 3], [200, 5, 130]
    tensors = operands(lengths, HEADS, 32, key_lengths=key_lengths)
    check_step(tensors, lengths, key_lengths, causal=causal, window=window)


def test_a_window_counts_masked_keys(each_path):
    q, k, v, dy = operands([100], 1, 32)
    bounds = offsets_of([100]), None, torch.rand(100, device=DEVICE) < 0.5
    actual = step(lambda *qkv: attend(*qkv, *bounds, None, None, False, 0.2, 9), (q, k, v), dy)
    exact = step(lambda *qkv: reference.attention(*qkv, bounds, False, 0.2, 9), (q, k, v), dy)
    torch.testing.assert_close(actual, exact, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("dim", [100, 512])
def test_wide_heads_in_float32(dim):
    check_step(operands([35, 5], 1, dim, torch.float32), [35, 5], causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_long_sequences(dim):
    lengths = [4096, 1, 1300, 255]
    check_step(operands(lengths, 2, dim, torch.bfloat16), lengths, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("filler", [0, 900], ids=["short steps", "long steps"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 40}])
@pytest.mark.parametrize("dim", [16, 64])
def test_narrow_heads_at_both_sizes_of_step(dim, options, filler):
    lengths = [1, 16, 17, 32, 33, 49, 64, 81, 200, filler + 100]
    assert (sum(lengths) / len(lengths) < _configs.SHORT_FORWARD) == (not filler)
    check_step(operands(lengths, 2, dim), lengths, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [70, 300])
@pytest.mark.parametrize(("heads", "dim"), [(12, 64), (128, 16)])
def test_prefetching_packed_rows_changes_no_bit(heads, dim, longest):
    lengths = torch.randint(longest, (100,)).tolist()
    qkv, offsets = randn(sum(lengths), 3, heads, dim, dtype=torch.half), offsets_of(lengths)
    packed = attend_packed(qkv.flatten(1), heads, offsets, None, longest, False)
    assert torch.equal(packed, ragged_attention(*qkv.unbind(1), offsets).flatten(1))


@pytest.fixture(params=[True, False], ids=["deterministic", "any order"])
def through_long_kernels(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    with long_attention():
        yield partial(ragged_attention, deterministic=request.param)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "key_heads", "options"),
    [
        (40, 4, {}),
        (64, 4, {"causal": True}),
        (72, 2, {}),
        (80, 4, {"window": 150}),
        (96, 1, {"causal": True, "window": 200}),
        (128, 4, {}),
        (128, 2, {"causal": True}),
    ],
)
def test_the_kernels_for_long_sequences(dim, key_heads, options, through_long_kernels):
    # More blocks than the card has SMs, so that each program takes several.
    lengths = [2100, 1, 0, 257, 128, 64, *[300] * 20]
    tensors = operands(lengths, 4, dim, torch.bfloat16, key_heads=key_heads)
    check_step(tensors, lengths, function=through_long_kernels, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 100}])
def test_the_kernels_for_long_sequences_in_cross_attention(options, through_long_kernels):
    lengths, key_lengths = [700, 3, 2, 0, 129], [5, 640, 0, 6, 129]
    tensors = operands(lengths, 2, 128, key_lengths=key_lengths)
    check_step(tensors, lengths, key_lengths, through_long_kernels, **options)


@pytest.mark.gpu
def test_the_kernels_for_long_sequences_leak_nothing_from_a_packed_matrix(through_long_kernels):
    lengths, qkv, dy = [200, 70], randn(270, 3 * 160, dtype=torch.half), randn(270, 160, dtype=torch.half)
    qkv[200:] = dy[200:] = torch.nan
    options = None, None, False, None, through_long_kernels.keywords["deterministic"]
    y, dqkv = step(lambda qkv: attend_packed(qkv, 2, offsets_of(lengths), *options), [qkv], dy)
    exact = step(
        lambda qkv: torch_attention(*qkv.unflatten(1, (3, 2, 80)).unbind(1), [200]).flatten(1),
        [qkv[:200].double()],
        dy[:200],
    )
    torch.testing.assert_close((y[:200], dqkv[:200]), exact, atol=4e-3, rtol=4e-3, check_dtype=False)


@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), min_size=1, max_size=4), st.booleans())
@example([(68, 1)], True)  # with one key, the true gradients of q and k are zero
@example([(1, 9)], True)  # so they are for a causal query, which sees only the first key
def test_any_lengths(pairs, causal):
    lengths, key_lengths = map(list, zip(*pairs, strict=True))
    check_step(operands(lengths, HEADS, 64, key_lengths=key_lengths), lengths, key_lengths, causal=causal)


@pytest.mark.parametrize("wrong", [0, 1], ids=["dq", "dk"])
@pytest.mark.parametrize(("keys", "error"), [(1, 5e-4), (1, torch.nan), (0, 1e-7)])
def test_the_comparison_rejects_a_wrong_gradient_where_the_true_one_is_zero(wrong, keys, error):
    def spoiled(*qkv, **options):
        qkv[wrong].register_hook(lambda grad: torch.cat([grad[:-1], grad[-1:] + error]))
        return ragged_attention(*qkv, **options)

    lengths, key_lengths = [68, 0], [keys, 1]
    tensors = operands(lengths, 1, 64, key_lengths=key_lengths)
    check_step(tensors, lengths, key_lengths)
    with pytest.raises(AssertionError):
        check_step(tensors, lengths, key_lengths, function=spoiled)


def test_the_comparison_allows_nothing_more_for_a_result_that_is_only_small():
    exact = torch.full((4,), 1e-6, dtype=torch.float64)
    with pytest.raises(AssertionError):
        assert_as_accurate_as_torch(exact.float() * 1.001, exact.float(), exact, terms=100.0)


def test_many_sequences():
    lengths = torch.randint(0, 40, (1000 if DEVICE == "cuda" else 19,)).tolist()
    q, k, v, _ = operands(lengths, 2, 32)
    actual = ragged_attention(q, k, v, offsets_of(lengths))
    torch.testing.assert_close(actual, torch_attention(q, k, v, lengths), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("scale", [0.7, 0, -0.3])
def test_scale(scale):
    *qkv, dy = operands([9, 4], 2, 32)
    actual = step(partial(ragged_attention, offsets=offsets_of([9, 4]), scale=scale), qkv, dy)
    exact = step(
        lambda q, *kv: torch_attention(q * scale, *kv, [9, 4], scale=1), [t.double() for t in qkv], dy
    )
    torch.testing.assert_close(actual, exact, atol=1e-2, rtol=1e-2, check_dtype=False)


def test_large_scores():
    q, k, v, _ = operands([70], 2, 32)
    actual = ragged_attention(q * 100, k * 100, v, offsets_of([70]))
    exact = torch_attention((q * 100).double(), (k * 100).double(), v.double(), [70])
    torch.testing.assert_close(actual.double(), exact, atol=1e-2, rtol=0)


LAYOUTS = {
    "packed": lambda t: torch.stack([t, t], 1)[:, 1],
    "heads first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "tokens last": lambda t: t.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "one head": lambda t: t[:, :1].expand_as(t),
    "unaligned": lambda t: torch.cat([t, t], -1)[..., 1:33],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    tensors = [LAYOUTS[layout](t) for t in operands([7, 20], 2, 32)]
    before = [t.clone() for t in tensors]
    assert check_step(tensors, [7, 20])[0].is_contiguous()
    assert all(map(torch.equal, tensors, before))


def test_forms_of_offsets_give_the_same_bits():
    *qkv, dy = operands([70, 20], 2, 32)
    first = step(partial(ragged_attention, offsets=offsets_of([70, 20]), max_len=70), qkv, dy)
    spaced = offsets_of([70, 20]).repeat_interleave(2)[::2]
    for offsets in (offsets_of([70, 20]), offsets_of([70, 20], "cpu"), spaced):
        assert all(map(torch.equal, first, step(partial(ragged_attention, offsets=offsets), qkv, dy)))


def test_empty_queries_give_their_keys_no_gradient():
    lengths, key_lengths = [0, 5, 3, 0], [3, 4, 2, 3]
    _, _, dk, dv = check_step(operands(lengths, 1, 256, key_lengths=key_lengths), lengths, key_lengths)
    assert not any(gradient[:3].any() or gradient[9:].any() for gradient in (dk, dv))


def test_nothing_leaks_between_sequences():
    q, k, v, dy = operands([3, 5], 2, 32)
    v[:3], v[3:] = 0, 100
    attention = partial(ragged_attention, offsets=offsets_of([3, 5]))
    torch.testing.assert_close(attention(q, k, v), v, atol=0, rtol=1e-3)
    clean = step(attention, (q, k, v), dy)
    for tensor in (q, k, v, dy):
        tensor[3:] = torch.nan
    for result, expected in zip(step(attention, (q, k, v), dy), clean, strict=True):
        assert torch.equal(result[:3], expected[:3]) and result[3:].isnan().all()


def test_empty_sequences_and_queries_without_keys():
    check_step(operands([4, 0, 2], 2, 64), [4, 0, 2])
    y, dq, *_ = check_step(operands([4, 0, 2], 2, 64, key_lengths=[4, 1, 0]), [4, 0, 2], [4, 1, 0])
    assert not y[4:].any() and not dq[4:].any()


@pytest.mark.parametrize(("lengths", "key_lengths"), [([], []), ([0], [0]), ([0, 0], [2, 1]), ([2], [0])])
def test_empty_tensors(lengths, key_lengths):
    *qkv, dy = operands(lengths, 2, 32, key_lengths=key_lengths)
    attention = partial(ragged_attention, offsets=offsets_of(lengths), key_offsets=offsets_of(key_lengths))
    for result, like in zip(step(attention, qkv, dy), (qkv[0], *qkv), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
@pytest.mark.parametrize(
    ("values", "message"),
    [([0, 6, 4, 8], "not decrease"), ([1, 2, 4, 8], "start at 0"), ([0, 2, 4, 9], "end at the token count")],
)
def test_bad_offsets_raise(values, message, device):
    qkv, bad = operands([8], 2, 32)[:3], torch.tensor(values, device=device)
    with pytest.raises(ValueError, match=f"^offsets must {message}"):
        ragged_attention(*qkv, bad)
    with pytest.raises(ValueError, match=f"^key_offsets must {message}"):
        ragged_attention(*qkv, offsets_of([2, 2, 4]), key_offsets=bad)


def test_too_small_a_max_len_raises():
    qkv = operands([8], 2, 32)[:3]
    with pytest.raises(ValueError, match=r"^max_len is 5, but the longest sequence has 6"):
        ragged_attention(*qkv, offsets_of([2, 6], "cpu"), 5)
    with pytest.raises(ValueError, match=r"^max_len is 3, too small for 8 tokens"):
        ragged_attention(*qkv, offsets_of([2, 6]), 3)
    with pytest.raises(ValueError, match=r"^max_key_len is 5"):
        ragged_attention(*qkv, offsets_of([2, 6]), max_key_len=5)


@pytest.fixture
def unseen_offsets(monkeypatch):
    """On a GPU, `max_len` has this effect."""
    if DEVICE == "cpu":
        monkeypatch.setitem(ragged_attention.__globals__, "on_device", lambda _, offsets, *__: offsets)


@pytest.mark.parametrize(
    "values", [[0, 90, 20, 70, 100], [-(2**40), 5, 2**40, 7, -1], [30, 30, 31, 32, 40], [2**31] * 5]
)
@pytest.mark.parametrize("cross", [False, True])
def test_unseen_bad_offsets_stay_in_bounds_and_write_every_row(values, cross, unseen_offsets):
    # A read outside the tensors meets NaN, which is also what new tensors start as.
    fenced = torch.full((4, 300, 2, 64), torch.nan, dtype=torch.float16, device=DEVICE)
    *qkv, dy = fenced[:, 100:200].normal_()
    offsets = torch.tensor(values, device=DEVICE)
    options = {"key_offsets": offsets.flip(0)} if cross else {}
    results = step(partial(ragged_attention, offsets=offsets, max_len=25, **options), qkv, dy)
    assert all(result.isfinite().all() for result in results)


def test_unseen_errors_leave_whole_sequences_right(unseen_offsets):
    q, k, v, _ = operands([90], 2, 32)
    actual = ragged_attention(q, k, v, torch.tensor([3, 5, 80], device=DEVICE), max_len=45)
    torch.testing.assert_close(actual, torch_attention(q, k, v, [3, 2, 75, 10]), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"q": [1.0]}, TypeError),
        ({"q": torch.zeros(8, 16)}, ValueError),
        ({"q": torch.zeros(8, 2, 16, dtype=torch.float64)}, TypeError),
        (dict.fromkeys("qkv", torch.zeros(8, 1, 513)), ValueError),
        ({"k": torch.zeros(8, 3, 16)}, ValueError),
        ({"k": torch.zeros(8, 0, 16)}, ValueError),
        ({"k": torch.zeros(8, 2, 8)}, ValueError),
        ({"k": torch.zeros(8)}, ValueError),
        ({"k": torch.zeros(8, 2, 16).half()}, TypeError),
        ({"k": torch.zeros(8, 2, 16, device="meta")}, ValueError),
        ({"v": torch.zeros(7, 2, 16)}, ValueError),
        ({"offsets": [0, 8]}, TypeError),
        ({"offsets": torch.tensor([0.0, 8.0])}, TypeError),
        ({"offsets": torch.tensor([[0, 8]])}, ValueError),
        ({"offsets": torch.tensor([8])}, ValueError),
        ({"offsets": torch.tensor([0, 8], device="meta")}, ValueError),
        ({"key_offsets": None, **dict.fromkeys("kv", torch.zeros(5, 2, 16))}, ValueError),
        ({"key_offsets": torch.tensor([0, 4, 8])}, ValueError),
        ({"max_len": 8.0}, TypeError),
        ({"window": (4, 0)}, TypeError),
        ({"window": 0}, ValueError),
        ({"scale": "1"}, TypeError),
        ({"scale": float("nan")}, ValueError),
    ],
)
def test_bad_arguments_are_named(change, error):
    good = {**dict.fromkeys("qkv", torch.zeros(8, 2, 16)), "offsets": torch.tensor([0, 8])}
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        ragged_attention(**good | change)


def test_autocast():
    q, k, v, _ = operands([9, 4], 2, 32, torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        actual = ragged_attention(q, k.half(), v, offsets_of([9, 4]))
    assert torch.equal(actual, ragged_attention(q.half(), k.half(), v.half(), offsets_of([9, 4])))


def test_meta_tensors():
    q = torch.empty(8, 2, 32, device="meta")
    assert ragged_attention(q, q, q, offsets_of([8], "meta")).shape == q.shape


def test_compile_follows_new_lengths_without_compiling_again():
    torch.compiler.reset()
    compiled = torch.compile(ragged_attention, fullgraph=True, dynamic=True, backend=COMPILE_BACKEND)
    options = {"function": compiled, "causal": True, "window": 4}
    check_step(operands([9, 4, 6], 6, 32, key_heads=2), [9, 4, 6], **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_step(operands([5, 2, 11, 3], 6, 32, key_heads=2), [5, 2, 11, 3], **options)


def test_opcheck():
    qkv = [t.requires_grad_() for t in operands([5, 3], 2, 64, key_lengths=[2, 4])[:3]]
    bounds = offsets_of([5, 3]), offsets_of([2, 4], dtype=torch.int64), None
    torch.library.opcheck(torch.ops.perfkernels.ragged_attention.default, (*qkv, *bounds, 5, 4, True, 0.25))
    packed = torch.cat([qkv[0].detach().flatten(1)] * 3, 1).requires_grad_()
    torch.library.opcheck(torch.ops.perfkernels.packed_ragged_attention, (packed, bounds[0], None, 2, False))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("options", [{"causal": True}, {"window": 2}])
def test_the_reference_path(options, traced, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    torch.compiler.reset()
    function = (
        torch.compile(ragged_attention, fullgraph=True, backend="aot_eager") if traced else ragged_attention
    )
    lengths, key_lengths = [7, 0, 3, 2], [4, 2, 9, 0]
    *qkv, dy = (t.cpu() for t in operands(lengths, 4, 8, torch.float32, key_lengths, key_heads=2))
    bounds = {"offsets": offsets_of(lengths, "cpu"), "key_offsets": offsets_of(key_lengths, "cpu")}
    expected = step(partial(torch_attention, lengths=lengths, key_lengths=key_lengths, **options), qkv, dy)
    torch.testing.assert_close(step(partial(function, **options, **bounds), qkv, dy), expected)


def test_cpu_calls_need_no_triton():
    run_python(
        "-c",
        "import sys; sys.modules['triton'] = None; import torch; from perfkernels import ragged_attention\n"
        "x = torch.ones(3, 1, 8); assert ragged_attention(x, x, x, torch.tensor([0, 1, 3])).equal(x)",
    )


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_with_max_len_it_never_waits(device):
    *qkv, dy = operands([33, 41], 2, 32)
    step(partial(ragged_attention, offsets=offsets_of([40, 34])), qkv, dy)
    offsets, done = offsets_of([33, 41], device), torch.cuda.Event()
    torch.cuda._sleep(10**9)
    done.record()
    step(partial(ragged_attention, offsets=offsets, max_len=41), qkv, dy)
    assert not done.query()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cuda_graph(device):
    *qkv, dy = operands([70, 20], 2, 32)
    offsets = offsets_of([70, 20], device)
    run = partial(step, partial(ragged_attention, offsets=offsets), qkv, dy)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    qkv[0].normal_()
    if device == "cuda":
        offsets[1] = 5
    graph.replay()
    assert all(map(torch.equal, captured, run()))


@pytest.mark.gpu
@huge
def test_more_than_2_to_the_31_elements():
    lengths = [100] * 5300
    x = torch.randn(sum(lengths), 32, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = ragged_attention(x, x, x, offsets_of(lengths))
    (dx,) = torch.autograd.grad(y, x, x)
    last = x.detach()[-100:]
    expected = step(lambda x: ragged_attention(x, x, x, offsets_of([100])), [last], last)
    assert torch.equal(y[-100:], expected[0]) and torch.equal(dx[-100:], expected[1])
