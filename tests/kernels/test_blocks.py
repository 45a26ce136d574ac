"""The MLP and the attention block, against float64 and against an emulation of their quantization."""

import contextlib
import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.emulation import emulated_linear
from perfkernels import ragged_attention
from perfkernels._runtime import backend
from perfkernels._runtime.plans import clear_plans
from perfkernels._runtime.target import HOPPER, force_portable, target_of
from perfkernels.nn import AttentionBlock, SwitchBackLinear, SwitchBackMLP, attention_block
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES, randn, run_python, step

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*deterministic:UserWarning")
DIM, SDPA = 32, functional.scaled_dot_product_attention


def make(kind, *arguments, **options):
    module = kind(*arguments, **options).to(DEVICE)
    for name, parameter in module.named_parameters():
        if name.startswith("ln.") or name.endswith("scale"):
            parameter.detach().add_(0.3 * torch.randn_like(parameter))
    return module


mlp, attention = partial(make, SwitchBackMLP, DIM, 80), partial(make, AttentionBlock, DIM, 2)
both = pytest.mark.parametrize("build", [mlp, attention], ids=["mlp", "attention"])


def maths(module, quantized, x, mask=None):
    def linear(layer, x):
        bias = 0 if layer.bias is None else layer.bias
        if not (quantized and isinstance(layer, SwitchBackLinear)):
            return x @ layer.weight.t() + bias
        saves_codes = layer.mem_efficient and layer is getattr(module, "linear1", None)
        y = emulated_linear(x.flatten(0, 1), layer.weight, bias, layer.vector_wise_quantization, saves_codes)
        return y.unflatten(0, x.shape[:2])

    if isinstance(module, SwitchBackMLP):
        return linear(
            module.linear2, functional.gelu(linear(module.linear1, x), approximate=module.approximate)
        )
    qkv = linear(module.in_proj_linear, functional.layer_norm(x, x.shape[-1:], *module.ln.parameters()))
    q, k, v = qkv.unflatten(-1, (3, module.num_heads, -1)).permute(2, 0, 3, 1, 4)
    logits = q @ k.mT / q.shape[-1] ** 0.5
    if module.logit_scale is not None:
        cosines = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).mT
        logits = cosines * module.logit_scale.exp().clamp(max=100)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    attended = logits.softmax(-1) @ v * (1 if module.head_scale is None else module.head_scale)
    return linear(module.out_proj, attended.transpose(1, 2).flatten(2))


def run(module, x, dy, *extra, call=None):
    return step(lambda x: (module if call is None else call)(x, *extra), [x], dy, module)


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def check(module, x, *extra, call=None, autocast=None, dy=None, most=0.04):
    """The output and every gradient are near float64, and about as near as the emulation is."""
    dy = torch.randn_like(x) if dy is None else dy
    with torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext():
        results = run(module, x, dy, *extra, call=call)
    double = copy.deepcopy(module).double()
    exact, emulated = (
        run(double, x.double(), dy, *extra, call=partial(maths, double, q)) for q in (False, True)
    )
    rounding = 4 * torch.finfo(autocast or x.dtype).eps + 1e-5
    for actual, truth, emulation in zip(results, exact, emulated, strict=True):
        noise = distance(emulation, truth)
        # A gradient for each head is a few sums that nearly cancel, so its noise is larger and varies more.
        bound = min(1.5 * noise, most) if actual.numel() >= DIM else max(4 * noise, most)
        assert distance(actual, truth) < bound + rounding
    if x.dtype == torch.float32 and not autocast:
        assert distance(results[0], emulated[0]) < 1e-3
    return results


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_output_and_every_gradient(build, dtype, each_path):
    results = check(build().to(dtype), randn(2, 7, DIM, dtype=dtype))
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [1024, 1408])
@pytest.mark.parametrize("kind", [SwitchBackMLP, AttentionBlock])
def test_full_size(kind, dim):
    check(
        make(kind, dim, 4 * dim if kind is SwitchBackMLP else 8), randn(20, 256, dim), autocast=torch.float16
    )


@both
def test_autocast_with_a_loss_scaled_by_65536(build):
    module, x = build(), randn(2, 7, DIM)
    with torch.autocast(DEVICE, torch.float16):
        y = module(x)
    (dy,) = torch.autograd.grad((65536 * y.float()).abs().mean(), y)
    results = check(module, x, autocast=torch.float16, dy=dy)
    assert [result.dtype for result in results[:3]] == [torch.float16, torch.float32, torch.float32]


@both
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_reaches_the_loss_scaler(build, value):
    dy = randn(2, 5, DIM)
    dy[1, 3, 7] = value
    dx = run(build().half(), randn(2, 5, DIM, dtype=torch.float16), dy)[1]
    assert dx[0].isfinite().all() and not dx[1, 3].isfinite().any()


@pytest.mark.parametrize("options", [{"approximate": "none"}, {"mem_efficient": True}], ids=str)
def test_forms_of_the_mlp(options):
    check(mlp(**options), randn(2, 7, DIM))
    check(mlp(**options), randn(2, 7, DIM), autocast=torch.float16)


@pytest.mark.parametrize("rows", [5, 37])
def test_the_mlp_in_halves_gives_the_same_bits(rows, monkeypatch):
    module, x, dy = mlp().half(), randn(rows, DIM).half(), randn(rows, DIM)
    whole = run(module, x, dy)
    monkeypatch.setattr("perfkernels.switchback.mlp.FEWEST_ELEMENTS_TO_HALVE", 1)
    assert all(map(torch.equal, run(module, x, dy), whole))


@pytest.mark.parametrize(("mem_efficient", "row_bytes"), [(False, 4 * (DIM + 160)), (True, DIM + 4 + 4 * 80)])
def test_what_the_mlp_saves(mem_efficient, row_bytes):
    module, sizes = mlp(mem_efficient=mem_efficient), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        module(randn(10, DIM))
    assert sum(sizes) == 10 * row_bytes + 2 * (module.linear1.weight.nbytes + 4)


@pytest.mark.parametrize(
    "options",
    [
        {"num_heads": 1},
        {"qkv_bias": False},
        {"scaled_cosine": True, "scale_heads": True},
        {"use_sdpa": False},
        {"use_sdpa": False, "scaled_cosine": True},
        {"linear_module": nn.Linear},
        {"linear_module": partial(SwitchBackLinear, vector_wise_quantization=True)},
    ],
    ids=["one-head", "no-bias", "scaled", "own", "own-scaled", "16-bit", "vectorwise"],
)
def test_forms_of_the_attention_block(options):
    check(make(AttentionBlock, DIM, **{"num_heads": 2} | options), randn(2, 7, DIM), most=0.08)


def test_without_sdpa_only_a_mask_or_dropout_needs_it(monkeypatch):
    block, x = attention(use_sdpa=False, attn_drop=0.5), randn(2, 7, DIM)
    check(block.eval(), x, randn(7, 7))
    assert distance(block.train()(x), block.eval()(x)) > 0.2
    monkeypatch.setattr(functional, "scaled_dot_product_attention", None)
    check(block, x, autocast=torch.float16)
    assert block(x[:0]).shape == (0, 7, DIM)


@pytest.fixture
def own_attention(monkeypatch):
    """Counts the block's calls of `ragged_attention`."""
    if target_of(torch.device(DEVICE)).arch != HOPPER:
        pytest.skip("only on Hopper does the block replace SDPA")
    monkeypatch.setattr(attention_block, "ragged_attention", mock.Mock(wraps=ragged_attention))
    return attention_block.ragged_attention


@pytest.fixture
def any_size_is_large(monkeypatch):
    monkeypatch.setattr(attention_block, "FEWEST_ELEMENTS_TO_REPLACE_SDPA", 0)


def test_sdpa_keeps_small_steps_long_sequences_odd_heads_and_fp32(own_attention, monkeypatch):
    block, x = attention().half(), randn(2, 7, DIM).half()
    block(x)
    monkeypatch.setattr(attention_block, "FEWEST_ELEMENTS_TO_REPLACE_SDPA", x.numel())
    block(randn(1, 1025, DIM).half())
    block.float()(x.float())
    make(AttentionBlock, 160, 1).half()(randn(2, 7, 160).half())
    assert not own_attention.called
    check(block, x.float(), autocast=torch.float16)
    assert own_attention.called


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        force_portable,
        partial(sdpa_kernel, SDPBackend.MATH),
        partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
        partial(mock.patch.object, functional, SDPA.__name__, partial(SDPA)),
        torch.overrides.BaseTorchFunctionMode,
        partial(FlopCounterMode, display=False),
        torch.autograd.graph.save_on_cpu,
    ],
    ids=["inference", "portable", "math", "two-backends", "replaced", "function-mode", "counted", "hooks"],
)
def test_sdpa_stays_where_a_program_could_miss_it(context, own_attention, any_size_is_large):
    block, x = attention().half(), randn(2, 7, DIM).half()
    with context():
        by_sdpa = block(x)
    assert not own_attention.called
    assert distance(block(x), by_sdpa) < 0.02 and own_attention.called


def test_a_checkpoint_may_leave_its_context_before_the_backward(own_attention, any_size_is_large):
    block, x = attention().half(), randn(2, 7, DIM).half().requires_grad_()
    with torch.overrides.BaseTorchFunctionMode():
        y = checkpoint(block, x, use_reentrant=False)
    dy = torch.randn_like(y)
    assert distance(torch.autograd.grad(y, x, dy)[0], run(block, x, dy)[1]) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "tokens"), [(1024, 256), (2048, 256), (640, 257)])
def test_a_large_step_without_sdpa_matches_one_with_it(dim, tokens, own_attention):
    block = make(AttentionBlock, dim).bfloat16()
    x, dy = randn(2, 128, tokens, dim).bfloat16()
    ours = run(block, x, dy)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert max(map(distance, ours, run(block, x, dy))) < 0.03
    assert own_attention.call_count == 1


def test_the_logit_scale_stops_at_100():
    block, x = attention(scaled_cosine=True), randn(1, 5, DIM)
    outputs = []
    for scale in (100, 1000):
        nn.init.constant_(block.logit_scale, math.log(scale))
        outputs.append(block(x))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("name", ["attn_drop", "proj_drop"])
def test_dropout_acts_in_training_only(name):
    plain, dropping, x = attention(), attention(**{name: 0.5}), randn(2, 7, DIM)
    dropping.load_state_dict(plain.state_dict())
    y, dropped = plain(x), dropping(x)
    assert distance(dropped, y) > 0.2 and (0.3 < dropped.eq(0).float().mean() < 0.7) == (name == "proj_drop")
    assert torch.equal(dropping.eval()(x), y)


@pytest.mark.parametrize("shape", [(7, 7), (2, 1, 1, 7), (7,)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks(shape, additive):
    mask = randn(*shape)
    mask[..., 0] = 1
    check(attention(), randn(2, 7, DIM), mask if additive else mask > 0, autocast=torch.float16)


@both
def test_hooked_and_prepared_layers_and_frozen_weights(build):
    module, x, dy, calls = build(), randn(1, 5, DIM), randn(1, 5, DIM), []
    y, dx, *_ = run(module, x, dy)
    layers = [layer for layer in module.modules() if isinstance(layer, SwitchBackLinear)]
    with layers[0].register_forward_hook(lambda *_: calls.append(1)):
        assert distance(module(x), y) < 1e-3 and calls == [1]
    module.requires_grad_(False)
    assert all(map(torch.equal, run(module, x, dy), (y, dx)))
    for layer in layers:
        layer.prepare_for_eval()
    assert all(map(torch.equal, run(module, x, dy), (y, dx)))


@both
def test_no_rows_and_strided_input(build):
    module = build()
    y, dx, *rest = run(module, randn(0, 3, DIM), randn(0, 3, DIM))
    assert y.shape == dx.shape == (0, 3, DIM) and not any(gradient.any() for gradient in rest)
    x = randn(3, 2, 2 * DIM)[..., ::2].transpose(0, 1)
    assert torch.equal(module(x), module(x.contiguous()))


@both
def test_a_retained_graph_gives_the_same_gradient_again(build):
    x = randn(1, 5, DIM).requires_grad_()
    y, dy = build()(x), randn(1, 5, DIM)
    assert torch.equal(*(torch.autograd.grad(y, x, dy, retain_graph=keep)[0] for keep in (True, False)))


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(build, reentrant):
    module, x, dy = build(), randn(1, 5, DIM).requires_grad_(), randn(1, 5, DIM)
    checkpoint(module, x, use_reentrant=reentrant).backward(dy)
    assert all(map(torch.equal, (leaf.grad for leaf in (x, *module.parameters())), run(module, x, dy)[1:]))


@both
def test_reference_path(build, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    clear_plans()
    check(build().cpu(), torch.randn(2, 7, DIM))


@both
def test_torch_compile(build):
    torch.compiler.reset()
    module = build()
    compiled = torch.compile(module, fullgraph=True, backend=COMPILE_BACKEND)
    check(module, randn(2, 7, DIM), call=compiled, autocast=torch.float16)


def test_opcheck():
    x = randn(3, 40)
    torch.library.opcheck(torch.ops.perfkernels.cast_and_quantize, (x, torch.float16))
    torch.library.opcheck(torch.ops.perfkernels.quantize_joined, (x, x + 1, -x))


@pytest.mark.gpu
@both
def test_cuda_graph_replays_on_new_data(build):
    module, x, dy = build().half(), randn(4, 16, DIM).half(), randn(4, 16, DIM).half()
    run(module, x, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(module, x, dy)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(module, x, dy)))


def train_in_two_processes(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.manual_seed(0)
    model = nn.Sequential(AttentionBlock(DIM, 2, scaled_cosine=True), SwitchBackMLP(DIM, 80))
    x, alone = torch.randn(2, 3, 5, DIM), copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(x[rank]).square().mean().backward()
    alone(x.flatten(0, 1)).square().mean().backward()
    for shared, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert distance(shared.grad, expected.grad) < 1e-3
    distributed.destroy_process_group()


def test_a_ddp_step_averages_the_gradients(tmp_path):
    code = (
        "import sys, torch; from tests.kernels.test_blocks import train_in_two_processes as train;"
        "torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method='fork'); print('done')"
    )
    assert (
        run_python("-c", code, tmp_path / "store", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        == "done\n"
    )


@pytest.mark.parametrize(
    ("name", "call", "error"),
    [
        ("x", lambda: mlp()(randn(2, DIM + 1)), ValueError),
        ("x", lambda: attention()(randn(1, 2, DIM + 1)), ValueError),
        ("x", lambda: attention()(randn(DIM)), ValueError),
        ("x", lambda: attention()(randn(1, 2, DIM).half()), TypeError),
        ("attn_mask", lambda: attention()(randn(1, 2, DIM), randn(3, 2)), ValueError),
        ("attn_mask", lambda: attention()(randn(1, 2, DIM), randn(2, 2).long()), TypeError),
        ("num_heads", lambda: AttentionBlock(30, 4), ValueError),
        ("proj_drop", lambda: attention(proj_drop=1.5), ValueError),
        ("approximate", lambda: mlp(approximate="erf"), ValueError),
    ],
)
def test_bad_arguments_are_named(name, call, error):
    with pytest.raises(error, match=f"^{name} "):
        call()
