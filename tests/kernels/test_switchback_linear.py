import copy
import math

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.nn import SwitchBackLinear
from tests.kernels import support
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES

forms = pytest.mark.parametrize(
    "form",
    [{"vector_wise_quantization": v, "mem_efficient": m} for v in (False, True) for m in (False, True)],
    ids=["global", "global-saving", "vectorwise", "vectorwise-saving"],
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


# Weights and inputs have at most fp16's digits. With fp32's, a value can miss a tie by less than the kernel
# resolves, and its code then differs by one from the emulation's.
def make(inputs=48, outputs=40, dtype=torch.float32, **options):
    return SwitchBackLinear(inputs, outputs, device=DEVICE, **options).half().to(dtype)


def randn(*shape, dtype=torch.float32):
    return support.randn(*shape, dtype=torch.float16).to(dtype)


def rounded(x, axes):
    absmax = x.abs().amax(axes, keepdim=True)
    return (127 * x / absmax).round() * absmax / 127


def emulate(layer, x, dy):
    x, dy, w = x.double().flatten(0, -2), dy.double().flatten(0, -2), layer.weight.detach().double()
    forward_axes, backward_axes = (1, 0) if layer.vector_wise_quantization else ((0, 1), (0, 1))
    y = rounded(x, 1) @ rounded(w, forward_axes).t() + layer.bias.detach()
    dw = dy.t() @ (rounded(x, 1) if layer.mem_efficient else x)
    return y, rounded(dy, 1) @ rounded(w, backward_axes), dw, dy.sum(0)


def run(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def distance(actual, expected):
    return ((actual.reshape(expected.shape) - expected).norm() / expected.norm()).item()


def check(layer, x, dy, under_test=None):
    under_test = layer if under_test is None else under_test
    results = run(under_test, x, dy)
    for actual, expected in zip(results, emulate(layer, x.to(dy.dtype), dy), strict=True):
        assert distance(actual, expected) < max(torch.finfo(dy.dtype).eps, 1e-4)
    assert all(map(torch.equal, results, run(under_test, x, dy)))
    return results


@forms
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [((2, 9), 48, 40), ((37,), 50, 21)])
def test_matches_the_emulation_and_stays_near_float64(form, dtype, sizes, each_path):
    rows, inputs, outputs = sizes
    layer, x = make(inputs, outputs, dtype=dtype, **form), randn(*rows, inputs, dtype=dtype)
    y, *_ = check(layer, x, randn(*rows, outputs, dtype=dtype))
    assert y.shape == (*rows, outputs)
    assert distance(y, nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())) < 0.015


@pytest.mark.gpu
@forms
def test_full_size(form):
    dtype = torch.bfloat16
    check(
        make(1280, 5120, dtype=dtype, **form), randn(9001, 1280, dtype=dtype), randn(9001, 5120, dtype=dtype)
    )


@forms
def test_autocast_keeps_fp32_parameters_and_gradients(form):
    with torch.autocast(DEVICE, torch.float16):
        results = check(make(**form), randn(7, 48), randn(7, 40, dtype=torch.float16))
    assert [result.dtype for result in results] == [torch.float16, *[torch.float32] * 3]


def test_a_zero_row_gives_the_bias():
    layer, x = make(13, 8), randn(3, 13)
    x[0], x[1] = 0, -0.001
    assert torch.equal(layer(x)[0], layer.bias)


@forms
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_reaches_the_loss_scaler(form, value):
    dy = randn(5, 40, dtype=torch.float16)
    dy[3, 7] = value
    _, dx, dw, db = run(make(dtype=torch.float16, **form), randn(5, 48, dtype=torch.float16), dy)
    assert not dx[3].isfinite().any() and dx[:3].isfinite().all()
    assert not dw.isfinite().all() and not db.isfinite().all()


@pytest.mark.parametrize(
    ("options", "saved"), [({}, 100 * 48 * 4), ({"mem_efficient": True}, 100 * (48 + 4))]
)
def test_what_is_saved_for_the_backward(options, saved):
    layer, sizes = make(**options), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        layer(randn(100, 48))
    assert sum(sizes) == saved + layer.weight.nbytes + 4


def test_only_the_wanted_gradients_no_bias_and_no_rows():
    layer = make()
    layer.weight.requires_grad_(False)
    layer(randn(6, 48)).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad.tolist() == [6] * 40
    y, dx, dw = run(make(bias=False), randn(0, 48), randn(0, 40))
    assert (y.shape, dx.shape) == ((0, 40), (0, 48)) and not dw.any()


@forms
def test_prepare_for_eval(form):
    layer, x, dy = make(**form).eval(), randn(6, 48), randn(6, 40)
    y, dx, _, db = run(layer, x, dy)
    for _ in range(2):
        layer.prepare_for_eval()
    assert set(layer.state_dict()) == {"bias", "W_int8", "state_W"} and layer.weight.shape == (40, 48)
    frozen = run(layer, x, dy)
    assert torch.equal(frozen[0], y) and distance(frozen[1], dx) < 0.015 and torch.equal(frozen[2], db)
    state = layer.state_W.clone()
    assert torch.equal(copy.deepcopy(layer).half().state_W, state)


@forms
@pytest.mark.filterwarnings("ignore:.*prepared for eval")
def test_state_dicts_exchange(form):
    plain, layer, x = nn.Linear(48, 40, device=DEVICE), make(**form), randn(6, 48)
    layer.load_state_dict(plain.state_dict())
    back = nn.Linear(48, 40, device=DEVICE)
    back.load_state_dict(layer.state_dict())
    assert torch.equal(back(x), plain(x))

    y, prepared, fresh = layer(x), make(**form), make(**form)
    prepared.prepare_for_eval()
    prepared.load_state_dict(plain.state_dict())
    fresh.load_state_dict(prepared.state_dict())
    assert torch.equal(prepared(x), y) and torch.equal(fresh(x), y) and fresh.is_prepared

    other = make(48, 41, **form)
    with pytest.raises(RuntimeError, match="W_int8"):
        other.load_state_dict(prepared.state_dict())
    assert other.weight.shape == (41, 48)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("Global", (False, False)), ("GlobalMemEfficient", (False, True)), ("Vectorwise", (True, False))],
)
def test_bitsandbytes_names(name, flags):
    kind = getattr(perfkernels.nn, f"SwitchBackLinear{name}")
    layer = kind(8, 4, bias=False)
    assert isinstance(layer, kind) and not isinstance(nn.Linear(8, 4), kind)
    assert not isinstance(SwitchBackLinear(8, 4, vector_wise_quantization=not flags[0]), kind)
    assert isinstance(SwitchBackLinear(8, 4), kind) == (name == "Global")
    assert (layer.vector_wise_quantization, layer.mem_efficient) == flags and isinstance(layer, nn.Linear)


@forms
def test_torch_compile(form):
    torch.compiler.reset()
    layer = make(**form)
    check(
        layer, randn(2, 9, 48), randn(2, 9, 40), torch.compile(layer, fullgraph=True, backend=COMPILE_BACKEND)
    )


@pytest.mark.gpu
@forms
def test_cuda_graph_replays_on_new_data(form):
    layer, x, dy = make(256, 512, **form), randn(300, 256), randn(300, 512)
    run(layer, x, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(layer, x, dy)
    for value in (x, dy, layer.weight.detach()):
        value.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(layer, x, dy)))


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (lambda: randn(4, 47), ValueError),
        (lambda: randn(4, 48).half(), TypeError),
        (lambda: randn(4, 48).long(), TypeError),
        (lambda: randn(4, 48).to("meta"), ValueError),
    ],
)
def test_a_bad_input_is_named(x, error):
    with pytest.raises(error, match=r"^x "):
        make()(x())
