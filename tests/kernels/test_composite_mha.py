import copy

import pytest
import torch
from torch import nn

from perfkernels.nn.composite_mha import CompositeMHA
from tests.kernels.support import COMPILE_BACKEND, DEVICE, randn

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

WIDTH, LENGTHS = 32, [5, 9, 1]
LAYOUTS = [torch.strided, torch.jagged]


def modules(**options):
    """torch's module in float32, and ours on the same parameters."""
    torchs = nn.MultiheadAttention(WIDTH, 2, device=DEVICE, **{"batch_first": True} | options)
    for name, parameter in torchs.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter)
    return torchs, CompositeMHA.from_torch(torchs)


def padding(lengths):
    return (torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]).to(DEVICE)


def sequences(lengths=LENGTHS, width=WIDTH):
    return [randn(length, width).requires_grad_() for length in lengths]


def nested(parts, layout):
    return torch.nested.as_nested_tensor(parts, layout=layout)


def assert_same_step(actual, expected, leaves):
    dy = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, leaves, dy)) for y in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def check_dense(pair, *inputs, **options):
    torchs, ours = pair
    actual, weights = ours(*inputs, **options)
    assert weights is None and actual.is_contiguous()
    expected = torchs(*inputs, need_weights=False, **options)[0]
    assert_same_step(actual, expected, [*inputs, *torchs.parameters()])


def one_by_one(torchs, queries, keys=None, causal=False):
    parts = []
    for query, key in zip(queries, keys or queries, strict=True):
        mask = query.new_ones((len(query), len(key)), dtype=torch.bool).triu(1) if causal else None
        parts.append(torchs(query, key, key, attn_mask=mask)[0])
    return torch.cat(parts)


@pytest.fixture
def no_sdpa(monkeypatch):
    monkeypatch.setattr("perfkernels.nn.composite_mha.padded_attention", None)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 8, "vdim": 12}])
def test_parameters_are_shared(options):
    torchs, _ = modules(**options)
    ours = CompositeMHA.from_torch(torchs.eval())
    assert list(map(id, ours.parameters())) == list(map(id, torchs.parameters())) and not ours.training
    assert list(ours.state_dict()) == list(torchs.state_dict())


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_dense_self_attention(batch_first, bias, no_sdpa):
    x = randn(3, 7, WIDTH).requires_grad_()
    check_dense(modules(batch_first=batch_first, bias=bias), x, x, x)


def test_unbatched(no_sdpa):
    x = randn(9, WIDTH).requires_grad_()
    check_dense(modules(batch_first=False), x, x, x, key_padding_mask=padding(LENGTHS)[0])


@pytest.mark.parametrize("kind", ["right", "left", "holes", "float"])
def test_key_padding_mask(kind, no_sdpa):
    x, mask = randn(2, 70, WIDTH).requires_grad_(), padding([70, 3])
    masks = {
        "right": mask,
        "left": mask.flip(1),
        "holes": torch.rand_like(mask, dtype=torch.float32) < 0.5,
        "float": randn(2, 70).masked_fill(mask, -torch.inf),
    }
    check_dense(modules(), x, x, x, key_padding_mask=masks[kind])


@pytest.mark.parametrize("as_float", [False, True])
def test_key_padding_mask_in_float16(as_float, no_sdpa):
    (torchs, ours), x = modules(), randn(3, 150, WIDTH)
    mask = padding([150, 3, 70])
    mask[0, :80] = True
    expected = torchs(x, x, x, mask)[0]
    ours, x = copy.deepcopy(ours).half(), x.half()
    actual = ours(x, x, x, torch.where(mask, -torch.inf, 0.0).half() if as_float else mask)[0]
    torch.testing.assert_close(actual.float(), expected, atol=5e-3, rtol=5e-3)


def test_a_sequence_of_padding_alone_gives_the_output_bias(no_sdpa):
    (_, ours), x = modules(), randn(2, 4, WIDTH).requires_grad_()
    y = ours(x, x, x, padding([4, 0]))[0]
    torch.testing.assert_close(y[1], ours.out_proj.bias.expand(4, -1))
    assert not torch.autograd.grad(y.sum(), x)[0][1].any()


@pytest.mark.parametrize("widths", [(WIDTH, None), (WIDTH, WIDTH), (8, None), (8, 12)])
def test_dense_cross_attention(widths, no_sdpa):
    kdim, vdim = widths
    query, key = randn(4, 3, WIDTH).requires_grad_(), randn(9, 3, kdim).requires_grad_()
    value = randn(9, 3, vdim).requires_grad_() if vdim else key
    pair = modules(kdim=kdim, vdim=vdim or kdim, batch_first=False)
    check_dense(pair, query, key, value, key_padding_mask=padding(LENGTHS))


def test_is_causal_with_and_without_its_mask(no_sdpa):
    pair, x = modules(), randn(3, 9, WIDTH).requires_grad_()
    mask = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).triu(1)
    check_dense(pair, x, x, x, key_padding_mask=padding(LENGTHS), attn_mask=mask, is_causal=True)
    torch.testing.assert_close(pair[1](x, x, x, is_causal=True)[0], pair[0](x, x, x, attn_mask=mask)[0])


@pytest.mark.parametrize("shape", [(9, 9), (6, 9, 9)])
@pytest.mark.parametrize("boolean", [False, True])
def test_a_general_attn_mask(shape, boolean):
    x, mask = randn(3, 9, WIDTH).requires_grad_(), randn(*shape)
    if boolean:
        mask[..., 0] = -1
        check_dense(modules(), x, x, x, attn_mask=mask > 0, key_padding_mask=padding(LENGTHS))
    else:
        check_dense(modules(), x, x, x, attn_mask=mask)


def test_a_learned_key_padding_mask_gets_its_gradient():
    x, mask = randn(3, 9, WIDTH), randn(3, 9).requires_grad_()
    torchs, ours = modules()
    assert_same_step(ours(x, x, x, mask)[0], torchs(x, x, x, mask)[0], [mask])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0, 1e-12])
def test_nested_training(layout, causal, dropout):
    (torchs, ours), parts = modules(dropout=dropout), sequences()
    x = nested(parts, layout)
    y = ours(x, x, x, is_causal=causal)[0]
    assert y.is_nested and y.layout == layout
    expected = one_by_one(torchs, parts, causal=causal) + torch.cat(parts)
    assert_same_step(torch.cat((y + x).unbind()), expected, [*parts, *torchs.parameters()])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bias", [True, False])
def test_nested_inference_and_then_training(layout, bias, no_sdpa):
    (torchs, ours), parts = modules(bias=bias), sequences([6, 2, 3 + bias])
    with torch.inference_mode():
        x = nested(parts, layout)
        actual = torch.cat((ours(x, x, x)[0] + x).unbind())
    torch.testing.assert_close(actual, one_by_one(torchs, parts) + torch.cat(parts))
    x = nested(parts, layout)
    assert_same_step(torch.cat(ours(x, x, x)[0].unbind()), one_by_one(torchs, parts), parts)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropout", [0, 1e-12])
def test_nested_cross_attention(layout, dropout):
    torchs, ours = modules(kdim=8, vdim=8, dropout=dropout)
    queries, keys = sequences(), sequences([2, 4, 11], 8)
    memory = nested(keys, layout)
    actual = torch.cat(ours(nested(queries, layout), memory, memory)[0].unbind())
    assert_same_step(actual, one_by_one(torchs, queries, keys), [*queries, *keys])


@torch.no_grad()
def test_views_of_nested_tensors():
    torchs, ours = modules()
    wide = nested(sequences(width=2 * WIDTH), torch.strided).chunk(2, -1)[1]
    narrowed = nested(sequences(), torch.strided).narrow(0, 0, 2)
    for x in (wide, narrowed):
        torch.testing.assert_close(torch.cat(ours(x, x, x)[0].unbind()), one_by_one(torchs, x.unbind()))


@pytest.mark.parametrize("max_len", [None, 12])
@pytest.mark.parametrize("dropout", [0, 1e-12])
def test_packed(max_len, dropout):
    (torchs, ours), parts = modules(dropout=dropout), sequences()
    offsets = torch.tensor([0, 5, 5, 14, 15], device=DEVICE)
    actual, weights = ours.forward_packed(torch.cat(parts), offsets, max_len, is_causal=True)
    assert weights is None
    assert_same_step(actual, one_by_one(torchs, parts, causal=True), [*parts, *torchs.parameters()])
    with pytest.raises(ValueError, match=r"^offsets must not decrease"):
        ours.forward_packed(torch.cat(parts), torch.tensor([0, 9, 5, 15]), max_len)


def test_dropout_acts_only_in_training():
    (_, ours), x = modules(dropout=0.5), randn(2, 6, WIDTH)
    assert not torch.equal(ours(x, x, x)[0], ours(x, x, x)[0])
    assert torch.equal(ours.eval()(x, x, x)[0], ours(x, x, x)[0])


@pytest.mark.parametrize("shape", [(0, 4, WIDTH), (2, 0, WIDTH)])
def test_empty_batches(shape):
    x = randn(*shape)
    assert modules()[1](x, x, x)[0].shape == shape


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_autocast(layout):
    (torchs, ours), parts = modules(), sequences()
    x = nested(parts, layout)
    with torch.autocast(DEVICE, torch.float16):
        actual = torch.cat(ours(x, x, x)[0].unbind())
    torch.testing.assert_close(actual, one_by_one(torchs, parts).half(), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("form", ["dense", "packed", "jagged"])
def test_compile(form):
    (_, ours), x = modules(), randn(3, 9, WIDTH).requires_grad_()
    mask, offsets = padding(LENGTHS), torch.tensor([0, 5, 27], device=DEVICE)
    call, build = {
        "dense": (lambda x: ours(x, x, x, mask)[0], lambda: x),
        "packed": (lambda x: ours.forward_packed(x, offsets, 22)[0], lambda: x.flatten(0, 1)),
        "jagged": (
            lambda x: ours(x, x, x)[0].values(),
            lambda: torch.nested.nested_tensor_from_jagged(x.flatten(0, 1), offsets),
        ),
    }[form]
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend=COMPILE_BACKEND)
    assert_same_step(compiled(build()), call(build()), [x, *ours.parameters()])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_nested_input_never_waits_and_can_be_captured(layout):
    ours = modules()[1].eval()
    warm, x = nested(sequences([3, 4]), layout), nested(sequences([13, 2]), layout)
    ours(warm, warm, warm)
    torch.cuda._sleep(10**9)
    (done := torch.cuda.Event()).record()
    ours(x, x, x)
    assert not done.query()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = ours(x, x, x)[0]
    x.values().normal_()
    graph.replay()
    torch.testing.assert_close(captured.values(), ours(x, x, x)[0].values())


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [2, 4, 8, 16, 32])
@torch.no_grad()
def test_float16_agrees_with_torch_on_nested_tensors(heads):
    torchs = nn.MultiheadAttention(1024, heads, batch_first=True, device="cuda", dtype=torch.float16).eval()
    x = torch.nested.nested_tensor([randn(n, 1024).half() for n in (256, 127, 128, 129, 145, 64, 65, 33, 31)])
    actual, expected = CompositeMHA.from_torch(torchs)(x, x, x)[0], torchs(x, x, x, need_weights=False)[0]
    torch.testing.assert_close(actual.values(), expected.values(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_unsupported_modules_are_refused_by_name(option):
    with pytest.raises(ValueError, match=option):
        CompositeMHA.from_torch(nn.MultiheadAttention(8, 2, **{option: True}))
    with pytest.raises(ValueError, match=option):
        CompositeMHA(8, 2, **{option: True})


def test_bad_arguments_are_named():
    ours, x = modules()[1], randn(3, 9, WIDTH)
    strided, other = nested(sequences(), torch.strided), nested(sequences(LENGTHS[::-1]), torch.strided)
    holes = torch.nested.narrow(x, 1, 0, torch.tensor(LENGTHS, device=DEVICE), layout=torch.jagged)
    for change, error in [
        ({"need_weights": True}, ValueError),
        ({"query": None}, TypeError),
        ({"query": x.half()}, TypeError),
        ({"query": x[None]}, ValueError),
        ({"query": x[..., :8]}, ValueError),
        ({"query": x.to("meta")}, ValueError),
        ({"query": holes}, ValueError),
        ({"query": nested([x[0], x[1, :, :8]], torch.strided)}, ValueError),
        ({"key": x[:2]}, ValueError),
        ({"value": x[:, :4]}, ValueError),
        ({"value": other, "key": strided}, ValueError),
        ({"key_padding_mask": padding(LENGTHS).t()}, ValueError),
        ({"key_padding_mask": padding(LENGTHS).long()}, TypeError),
        ({"key_padding_mask": padding(LENGTHS), "key": strided, "value": strided}, ValueError),
        ({"attn_mask": randn(3, 9, 9)}, ValueError),
    ]:
        with pytest.raises(error, match=f"^{next(iter(change))}[ =]"):
            ours(**{"query": x, "key": x, "value": x} | change)
    with pytest.raises(TypeError, match=r"^mha "):
        CompositeMHA.from_torch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="head size of 1024"):
        CompositeMHA(1024, 1, device="meta")
