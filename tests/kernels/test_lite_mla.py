import copy
import functools

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from perfkernels._runtime import backend
from perfkernels.nn import LiteMLA
from perftrack.measure.memory import peak_bytes
from perftrack.measure.timers import Call
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES, assert_as_accurate_as_torch, huge, randn
from tests.kernels.test_linear_attention import formula, on_gpu

# On Hopper, a length near a multiple of 256 runs the attention in the projections' epilogues.
TOKENS = 250 if DEVICE == "cuda" else 20


def make(dim=64, heads=2, dtype=torch.float16, **options):
    layer = LiteMLA(dim, heads, **options)
    for name, parameter in layer.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.2)
    return layer.to(DEVICE, dtype)


def in_torch(layer, x):
    def normed(part, norm):
        if isinstance(norm, torch.nn.Identity):
            return part
        wide = part.to(torch.promote_types(part.dtype, torch.float32))
        return (norm.weight * wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(part.dtype)

    q, k, v = linear(x, layer.qkv.weight, layer.qkv.bias).chunk(3, -1)
    parts = normed(q, layer.q_norm), normed(k, layer.k_norm), v
    mixed = formula(*(part.unflatten(-1, (layer.num_heads, -1)) for part in parts), layer.eps)
    y = linear(mixed.flatten(-2), layer.proj.weight, layer.proj.bias)
    return y.clamp(-65504, 65504) if y.dtype == torch.float16 else y


def results(function, layer, x, dy):
    """The output in inference and in training, and every gradient."""
    x = x.detach().requires_grad_()
    with torch.no_grad():
        inferred = function(layer, x)
    y = function(layer, x)
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return inferred, y.detach(), *torch.autograd.grad(y, leaves, dy.to(y.dtype))


def call(layer, x):
    return layer(x)


def check(layer, x, function=call, dy=None):
    dy = torch.randn_like(x) if dy is None else dy
    before = x.clone(), dy.clone()
    exact = results(in_torch, copy.deepcopy(layer).double(), x.double(), dy)
    for found in zip(results(function, layer, x, dy), results(in_torch, layer, x, dy), exact, strict=True):
        assert_as_accurate_as_torch(*found)
    assert all(map(torch.equal, before, (x, dy)))


def coarse(layer, x):
    """Makes the input projection exact in fp32, so that no order of summing can flip a ReLU."""
    with torch.no_grad():
        for parameter in layer.qkv.parameters():
            parameter.copy_((parameter * 1024).round() / 1024)
    return layer, (x * 16).round() / 16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"use_bias": True}, {"use_bias": True, "qk_norm": True}], ids=str)
def test_matches_float64(dtype, options, each_path):
    check(*coarse(make(192, 6, dtype, **options), randn(2, TOKENS, 192, dtype=dtype)))


@pytest.mark.parametrize(
    "batch, tokens, dim, heads",
    [
        (1, 150, 40, 2),
        (5, 3, 64, 2),
        on_gpu(3, 256, 64, 2),
        on_gpu(2, 1000, 128, 8),
        on_gpu(2, 1000, 320, 5),
        on_gpu(2, 512, 256, 2),
        on_gpu(1, 16384, 1152, 36),
        on_gpu(7, 2100, 1152, 36),
        on_gpu(2, 1024, 2240, 70),
    ],
)
def test_other_sizes(batch, tokens, dim, heads):
    check(*coarse(make(dim, heads), randn(batch, tokens, dim, dtype=torch.float16)))


@pytest.mark.parametrize(
    "view",
    [
        lambda make: make(TOKENS, 64),
        lambda make: make(2, 1, TOKENS, 64),
        lambda make: make(2, 64, TOKENS).transpose(1, 2),
        lambda make: make(TOKENS * 64 + 1)[1:].view(1, TOKENS, 64),
        lambda make: make(1, TOKENS, 64).expand(2, -1, -1),
    ],
    ids=["no batch", "two batches", "channels first", "unaligned", "stride 0"],
)
def test_any_leading_dimensions_and_strides(view):
    x, dy = (view(functools.partial(randn, dtype=torch.float16)) for _ in range(2))
    check(make(), x, dy=dy)


def test_gradient_of_a_sum_has_stride_zero():
    x = randn(2, TOKENS, 64, dtype=torch.float16)
    check(make(), x, dy=x.new_ones(()).expand_as(x))


@pytest.mark.parametrize("shape", [(0, 5, 64), (2, 0, 64)])
def test_empty(shape):
    x = randn(*shape, dtype=torch.float16)
    inferred, y, dx, *gradients = results(call, make(), x, x)
    assert inferred.shape == y.shape == dx.shape == shape and not any(g.any() for g in gradients)


@pytest.mark.parametrize("frozen", ["qkv", "proj"])
def test_frozen_weights(frozen):
    layer = make(use_bias=True)
    getattr(layer, frozen).requires_grad_(False)
    check(layer, randn(1, TOKENS, 64, dtype=torch.float16))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("eps", [1e-8, 0])
def test_no_active_query_gives_the_bias(eps, autocast):
    layer, x = make(use_bias=True, eps=eps), randn(1, TOKENS, 64, dtype=torch.float16)
    layer.qkv.weight.data[:64], layer.qkv.bias.data[:64] = 0, -1
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        inferred, y, *gradients = results(call, layer, x, x)
    assert torch.equal(y, layer.proj.bias.expand_as(y)) and torch.equal(inferred, y)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_rarely_active_key_channel_keeps_its_output():
    layer, x = make(), randn(1, TOKENS, 64, dtype=torch.float16)
    weight = layer.qkv.weight.data
    weight[:32] = 0
    weight[0] = weight[32]  # the first head's queries read one channel alone
    weight[64] /= 256
    weight[65:96] *= 256
    check(layer, x)


def overflowing(dtype):
    """The first sequence's output is about 5e5 in one block of columns, with either sign."""
    layer, x = make(192, 6, dtype), randn(2, TOKENS, 192, dtype=dtype)
    x[0] += 4
    layer.qkv.weight.data[384:] *= 64
    layer.proj.weight.data[70:90] *= 8192
    return layer, x


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[2]])
def test_wide_dtypes_are_not_clipped(dtype):
    layer, x = coarse(*overflowing(dtype))
    assert layer(x).abs().max() > 5e5
    check(layer, x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp16_is_clipped_and_what_was_clipped_has_no_gradient(each_path):
    layer, x = coarse(*overflowing(torch.float16))
    exact_layer, dy = copy.deepcopy(layer).double(), torch.randn_like(x) / 256
    unclipped = in_torch(exact_layer, x.double()).detach()
    dy[(unclipped.abs() / 65504 - 1).abs() < 0.02] = 0  # rounding decides whether these are clipped
    ours, torchs = (results(function, layer, x, dy) for function in (call, in_torch))
    exact = results(lambda *both: in_torch(*both).clamp(-65504, 65504), exact_layer, x.double(), dy)
    assert all((y.min(), y.max()) == (-65504, 65504) for y in ours[:2])
    for found in zip(ours, torchs, exact, strict=True):
        assert_as_accurate_as_torch(*found)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_that_needs_the_bias_is_clipped():
    layer = make(use_bias=True)
    layer.qkv.bias.data[128:], layer.proj.weight.data[5], layer.proj.bias.data[5] = 16, 1, 65000
    assert (layer(randn(1, TOKENS, 64, dtype=torch.float16))[..., 5] == 65504).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_is_not_hidden_from_the_loss_scaler():
    layer, x = make(), randn(2, TOKENS, 64, dtype=torch.float16)
    dy = torch.randn_like(x)
    dy[0, 3, 5] = torch.inf
    assert not any(gradient.isfinite().all() for gradient in results(call, layer, x, dy)[2:])
    x[0, 3, 5] = torch.nan
    assert layer(x)[0].isnan().any() and layer(x)[1].isfinite().all()


@pytest.mark.parametrize("qk_norm", [False, True])
def test_autocast(qk_norm):
    layer, x = make(qk_norm=qk_norm), randn(1, TOKENS, 64, dtype=torch.float16)
    expected = results(call, layer, x, x)
    with torch.autocast(DEVICE, torch.float16, cache_enabled=False):
        found = results(call, layer.float(), x.float(), x)
    assert [value.dtype for value in found[:4]] == [torch.float16] * 2 + [torch.float32] * 2
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-3, rtol=1e-3)


def test_keys_are_sanas():
    keys = {"qkv.weight", "proj.weight", "proj.bias"}
    assert set(make().state_dict()) == keys
    extra = {"qkv.bias", "q_norm.weight", "k_norm.weight"}
    assert set(make(use_bias=True, qk_norm=True).state_dict()) == keys | extra


@pytest.mark.parametrize("name", ["qkv", "proj"])
@pytest.mark.parametrize("how", ["hook", "subclass"])
def test_changed_projections_are_called(name, how):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = make(), randn(2, TOKENS, 64, dtype=torch.float16)
    changed = copy.deepcopy(layer)
    if how == "hook":
        getattr(changed, name).register_forward_hook(lambda module, arguments, out: 2 * out)
    else:
        getattr(changed, name).__class__ = Doubled
    for parameter in getattr(layer, name).parameters():
        parameter.data *= 2
    found, expected = results(call, changed, x, x), results(in_torch, layer, x, x)
    torch.testing.assert_close(found[:3], expected[:3], atol=2e-3, rtol=1e-2)


def test_a_retained_graph_and_a_checkpoint_give_the_same_bits():
    layer, x = make(), randn(1, TOKENS, 64, dtype=torch.float16).requires_grad_()
    leaves, y = [x, *layer.parameters()], layer(x)
    first = torch.autograd.grad(y, leaves, x, retain_graph=True)
    for out in (y, checkpoint(layer, x, use_reentrant=False)):
        assert all(map(torch.equal, first, torch.autograd.grad(out, leaves, x)))


def test_the_output_may_be_changed_in_place():
    layer, x = make(), randn(1, TOKENS, 64, dtype=torch.float16)
    found, expected = results(lambda layer, x: layer(x).add_(0), layer, x, x), results(call, layer, x, x)
    assert all(map(torch.equal, found, expected))


@pytest.mark.gpu
def test_memory(each_path):
    layer, x = make(1152, 36), randn(16, 4096, 1152, dtype=torch.float16).requires_grad_()
    assert peak_bytes(Call(torch.no_grad()(lambda: layer(x)))) < 2.1 * x.nbytes
    leaves = [x, *layer.parameters()]
    assert peak_bytes(Call(lambda: torch.autograd.grad(layer(x), leaves, x))) < 6.3 * x.nbytes


def test_reference_path(monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    check(make(use_bias=True).cpu(), torch.randn(2, 20, 64).half())


def test_meta_tensors():
    assert LiteMLA(64, 2, device="meta")(torch.empty(2, 5, 64, device="meta")).shape == (2, 5, 64)


@pytest.mark.parametrize("variant", ["static", "dynamic", "hooked", "qk_norm"])
def test_torch_compile(variant):
    torch.compiler.reset()
    layer = make(use_bias=True, qk_norm=variant == "qk_norm")
    if variant == "hooked":
        layer.qkv.register_forward_hook(lambda *_: None)
    function = torch.compile(call, fullgraph=True, dynamic=variant == "dynamic", backend=COMPILE_BACKEND)
    check(layer, randn(2, TOKENS, 64, dtype=torch.float16), function)


def test_opcheck():
    ops, layer, x = torch.ops.perfkernels, make().requires_grad_(False), randn(1, 9, 64, dtype=torch.float16)
    arguments = x, layer.qkv.weight, None, layer.proj.weight, layer.proj.bias, 2, 1e-8
    _, q, kv, state, _, marks = ops.lite_mla(*arguments, True)
    for op, values in [
        (ops.lite_mla, (*arguments, False)),
        (ops.lite_mla, (*arguments, True)),
        (ops.lite_mla_unclip, (x[0], marks)),
        (ops.lite_mla_bias_gradient, (x[0],)),
        (ops.lite_mla_query_gradient, (x[0], layer.proj.weight, q, state, 1e-8)),
        (ops.lite_mla_key_value_gradient, (kv, state, state)),
    ]:
        torch.library.opcheck(op, values)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((64, 3), ValueError, "multiple"),
        ((512, 2), ValueError, "most is 128"),
        ((64, 2, -1), ValueError, "eps"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        LiteMLA(*arguments)


@pytest.mark.parametrize(
    "x, error, message",
    [
        ([1.0], TypeError, "x must be a tensor"),
        (randn(64).half(), ValueError, "x must have at least 2"),
        (randn(1, 4, 32).half(), ValueError, "takes 64 features"),
        (randn(1, 4, 64), TypeError, "autocast is off"),
    ],
)
def test_bad_input(x, error, message):
    with pytest.raises(error, match=message):
        make()(x)


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_data_that_overflows():
    layer, large = overflowing(torch.float16)
    x, dy = torch.randn_like(large) / 1024, torch.randn_like(large) / 256
    results(call, layer, x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(call, layer, x, dy)
    x.copy_(large)
    graph.replay()
    assert captured[0].max() == 65504 and all(map(torch.equal, captured, results(call, layer, x, dy)))


@pytest.mark.gpu
@huge
def test_more_than_2_to_the_31_elements():
    layer = make(1152, 36)
    x = torch.empty(29, 65536, 1152, dtype=torch.float16, device=DEVICE).normal_()
    last = [value[-1:].clone() for value in results(call, layer, x, x)[:3]]
    torch.testing.assert_close(last, results(in_torch, layer, x[-1:], x[-1:])[:3], atol=1e-3, rtol=0.01)
