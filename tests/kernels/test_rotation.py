"""`rotate=True` and the 8-bit weight gradient: kernels against their references, layers against float64."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import outliers
from benchmarks.emulation import emulated_linear
from perfkernels._runtime import backend
from perfkernels._runtime.plans import clear_plans
from perfkernels.activation import ops as gelu
from perfkernels.activation import reference as gelu_reference
from perfkernels.nn import AttentionBlock, SwitchBackLinear, SwitchBackMLP
from perfkernels.norm import ops as norm
from perfkernels.norm import reference as norm_reference
from perfkernels.quantize import ops, reference
from perfkernels.switchback import ops as matmuls
from perfkernels.switchback import reference as matmul_reference
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES, huge, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*deterministic:UserWarning")
RECIPES = {
    "rotate": {"rotate": True},
    "8-bit": {"weight_gradient": "8-bit"},
    "both": {"rotate": True, "weight_gradient": "8-bit"},
}
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def on_gpu(*values):
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


def factors(size):
    return torch.rand(size, device=DEVICE) + 0.5


def signed_factors(size):
    return factors(size) * randn(size).sign()


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def assert_same_codes(actual, expected):
    """A value within a rounding of a tie may go either way."""
    off = (actual[0].int() - expected[0]).abs()
    assert actual[0].shape == expected[0].shape and off.max() <= 1 and off.float().mean() < 0.005
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert ours is theirs is None or distance(ours, theirs) < max(torch.finfo(ours.dtype).eps, 1e-5)


def run(module, x, dy, call=None):
    x = x.detach().requires_grad_()
    y = (module if call is None else call)(x)
    return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))


@pytest.mark.parametrize("width", [1, 45, 64])
def test_rotating_both_operands_keeps_their_product(width):
    a, b, smoothing = randn(3, width), randn(5, width), signed_factors(width)
    rotated = reference.rotate(a, smoothing), reference.rotate(b, smoothing, True)
    assert distance(rotated[0] @ rotated[1].t(), a.double() @ b.double().t()) < 1e-5
    assert distance(ops.unrotate(rotated[0], None, smoothing, False, False, a.dtype), a) < 1e-5
    assert distance(ops.unrotate(rotated[1], None, smoothing, True, True, b.dtype), b.t()) < 1e-5


@pytest.mark.parametrize("shape", [(5, 7), (150, 70), *on_gpu((4100, 1408))])
def test_smoothing(shape):
    weight = randn(*shape) * factors(shape[1])
    weight[:, 2] = 0
    torch.testing.assert_close(ops.smoothing_of(weight), reference.smoothing(weight))
    assert ops.smoothing_of(weight)[2] == 1 / 16
    assert (
        ops.smoothing_of(weight * 0).abs().eq(1).all() and reference.smoothing(weight * 0).abs().eq(1).all()
    )


def test_a_mean_does_not_gather_in_one_value():
    ones = torch.ones(1, 64, device=DEVICE)
    assert reference.rotate(ones, ops.smoothing_of(ones)[:64]).abs().max() == 8  # and not 32


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(5, 7), (9, 600), *on_gpu((700, 1408), (700, 4096), (300, 16384), (70, 18950))]
)
def test_rotated_rows(shape, dtype):
    x, smoothing = randn(*shape, dtype=dtype), signed_factors(shape[1])
    for arguments in ((x, True, smoothing), (x.t().contiguous().t(), False, smoothing, True)):
        assert_same_codes(ops.quantize_rows(*arguments), reference.quantize_rows(*arguments))


def test_rotated_rows_that_are_read_twice(monkeypatch, each_path):
    monkeypatch.setattr("perfkernels.quantize._launch.WIDEST_QUANTIZED_ROW", 64)
    arguments = randn(5, 300), False, factors(300), True
    assert_same_codes(ops.quantize_rows(*arguments), reference.quantize_rows(*arguments))


@pytest.mark.parametrize("shape", [(3, 20), (3, 70), (3, 64), *on_gpu((700, 1152), (700, 4096))])
def test_rotation_inside_other_kernels(shape):
    (x, dy, z), smoothing = randn(3, *shape, dtype=torch.float16), factors(shape[1])
    for op, expected, arguments in [
        (ops.cast_and_quantize, reference.cast_and_quantize, (randn(*shape), x.dtype, smoothing)),
        (ops.quantize_joined, reference.quantize_joined, (x, dy, z, factors(3 * shape[1]))),
        (gelu.gelu_quantize, gelu_reference.gelu_quantize, (x, "tanh", True, smoothing)),
        (
            gelu.gelu_backward_quantize,
            gelu_reference.gelu_backward_quantize,
            (dy, x, "tanh", False, smoothing),
        ),
        (norm.layer_norm_quantize, norm_reference.layer_norm_quantize, (x, z[0], z[1], 1e-5, smoothing)),
    ]:
        assert_same_codes(op(*arguments), expected(*arguments))


@pytest.mark.parametrize(
    "sizes", [(37, 45, 20), (2600, 16, 3), *on_gpu((5003, 1408, 520), (140000, 130, 64))]
)
def test_the_weight_gradients_matmul_is_exact(sizes, each_path):
    tokens, wide, narrow = sizes
    x, weights = randn(tokens, narrow, dtype=torch.float16), factors(tokens)
    codes, state = ops.quantize_weighted_columns(x, weights)
    assert_same_codes((codes, state), reference.quantize_weighted_columns(x, weights))
    a = torch.randint(-127, 128, (tokens, wide), dtype=torch.int8, device=DEVICE)
    a[:, 0], codes[0, :tokens] = 127, 127  # over all tokens of the longest case, this sum overflows int32
    for transpose in (False, True):
        arguments = a, codes, state, transpose, torch.float32
        expected = matmul_reference.matmul_transposed(*arguments)
        torch.testing.assert_close(matmuls.matmul_transposed(*arguments), expected, rtol=1e-5, atol=1e-3)


@recipes
@pytest.mark.parametrize("mem_efficient", [False, True])
@pytest.mark.parametrize(
    "sizes", [(19, 40, 70), (19, 64, 33), *on_gpu((3000, 1152, 4608), (3000, 4608, 1152))]
)
def test_the_layer_rounds_as_the_emulation_does(sizes, mem_efficient, recipe):
    rows, inputs, outputs = sizes
    layer = SwitchBackLinear(inputs, outputs, device=DEVICE, mem_efficient=mem_efficient, **recipe)
    x, dy = randn(rows, inputs), randn(rows, outputs)
    results = run(layer, x, dy)
    assert all(map(torch.equal, results, run(layer, x, dy)))
    options = False, mem_efficient, "rotate" in recipe, "weight_gradient" in recipe
    emulated = run(
        layer.double(), x.double(), dy, lambda x: emulated_linear(x, *layer.parameters(), *options)
    )
    exact = run(layer, x.double(), dy, partial(nn.Linear.forward, layer))
    for ours, emulation, truth in zip(results, emulated, exact, strict=True):
        assert distance(ours, emulation) < 2e-3 and distance(ours, truth) < 0.02


def int8_and_float(kind, dim, recipe):
    if kind == "attention":
        ours = AttentionBlock(dim, 2, linear_module=partial(SwitchBackLinear, **recipe))
        plain = AttentionBlock(dim, 2, linear_module=nn.Linear)
        plain.load_state_dict(ours.state_dict())
        return ours.to(DEVICE), plain.to(DEVICE)
    ours = SwitchBackMLP(
        dim, dim // 2 if kind == "narrow" else 3 * dim, mem_efficient=kind == "saving", **recipe
    )
    plain = nn.Sequential(
        nn.Linear(*ours.linear1.weight.t().shape), nn.GELU("tanh"), nn.Linear(*ours.linear2.weight.t().shape)
    )
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ours.parameters()), plain.parameters())
    return ours.to(DEVICE), plain.to(DEVICE)


@recipes
@pytest.mark.parametrize("kind", ["mlp", "narrow", "saving", "attention"])
@pytest.mark.parametrize("size", [(7, 32), *on_gpu((2000, 1024))])
def test_blocks_under_autocast(size, kind, recipe):
    (ours, plain), (x, dy) = int8_and_float(kind, size[1], recipe), randn(2, 2, *size)
    with torch.autocast(DEVICE, torch.float16):
        results = run(ours, x, dy)
    for actual, expected in zip(results, run(plain, x, dy), strict=True):
        assert distance(actual, expected) < 0.04


def test_the_rotated_mlp_in_halves_gives_the_same_bits(monkeypatch):
    mlp, (x, dy) = int8_and_float("mlp", 32, RECIPES["rotate"])[0], randn(2, 37, 32)
    whole = run(mlp, x, dy)
    monkeypatch.setattr("perfkernels.switchback.mlp.FEWEST_ELEMENTS_TO_HALVE", 1)
    assert all(map(torch.equal, run(mlp, x, dy), whole))


@pytest.mark.parametrize("kind", ["mlp", "attention"])
def test_torch_compile(kind):
    torch.compiler.reset()
    block, (x, dy) = int8_and_float(kind, 32, RECIPES["both"])[0], randn(2, 1, 7, 32)
    compiled = torch.compile(block, fullgraph=True, backend=COMPILE_BACKEND)
    torch.testing.assert_close(run(block, x, dy, compiled), run(block, x, dy), atol=2e-3, rtol=2e-2)


def test_opcheck():
    x, smoothing, registered = randn(3, 40), factors(40), torch.ops.perfkernels
    codes, state = ops.quantize_weighted_columns(x, factors(3))
    for op, arguments in [
        (registered.smoothing, (x,)),
        (registered.quantize_rows, (x, True, smoothing, True)),
        (registered.unrotate, (randn(3, 64), None, smoothing, False, True, torch.float16)),
        (registered.quantize_weighted_columns, (x, factors(3))),
        (registered.int8_matmul_transposed, (x.to(torch.int8), codes, state, True, torch.float16)),
    ]:
        torch.library.opcheck(op, arguments)


@recipes
def test_no_rows_a_zero_weight_and_an_overflow(recipe):
    layer, x, dy = SwitchBackLinear(40, 70, device=DEVICE, **recipe), randn(9, 40), randn(9, 70)
    y, dx, dweight, _ = run(layer, x[:0], dy[:0])
    assert (y.shape, dx.shape) == ((0, 70), (0, 40)) and not dweight.any()
    nn.init.zeros_(layer.weight)  # as adapters and gates start
    y, dx, dweight, _ = run(layer, x, dy)
    assert torch.equal(y, layer.bias.expand_as(y)) and not dx.any() and distance(dweight, dy.t() @ x) < 0.02
    dy[3, 5] = math.inf
    assert not run(layer, x, dy)[2].isfinite().all()


@pytest.mark.parametrize(("case", "today", "most"), [("weight", 0.2, 0.012), ("channels", 0.25, 0.015)])
def test_outliers_ruin_the_default_recipe_and_not_the_rotated_one(case, today, most, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    clear_plans()
    errors, benchmark = [], outliers.Linear()
    for form in ("global", "rotate"):
        benchmark.setup(case, form)
        errors.append(benchmark.track_output_error())
    assert errors[0] > today and errors[1] < most


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_data_and_weights():
    layer, (x, dy) = SwitchBackLinear(256, 256, device=DEVICE, **RECIPES["both"]), randn(2, 300, 256)
    run(layer, x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(layer, x, dy)
    x.normal_()
    layer.weight.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(layer, x, dy)))


@pytest.mark.gpu
@huge
def test_more_than_2_to_the_31_elements():
    layer = SwitchBackLinear(64, 4096, device=DEVICE, dtype=torch.bfloat16, **RECIPES["both"])
    x, dy = (torch.randn(530000, width, device=DEVICE, dtype=torch.bfloat16) for width in (64, 4096))
    y, dx, dweight, _ = run(layer, x, dy)
    assert all(map(torch.equal, (y[-1:], dx[-1:]), run(layer, x[-1:], dy[-1:])))
    assert distance(dweight, dy.t() @ x) < 0.02


@pytest.mark.parametrize(
    "sizes", [(130, 7, 64, 40), (1, 33, 96), *on_gpu((4096, 1024, 1024, 4096), (8, 8, 16416))]
)
@pytest.mark.parametrize("layouts", ["alike", "unlike"])
def test_stacked_weights_give_the_bits_of_their_copy(sizes, layouts):
    *heights, width = sizes
    parts = [randn(rows, width, dtype=torch.float16) for rows in heights]
    whole = torch.cat(parts)
    if layouts == "unlike":
        parts[-1] = parts[-1].repeat(1, 2)[:, :width]
    parts = (*parts, None)[:3]
    smoothing = ops.smoothing_of(whole)
    expected = *ops.quantize_rows(whole, False, smoothing[:width], True)[:2], smoothing
    torch.testing.assert_close(ops.quantize_stacked(*parts), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sizes",
    [(130, 7, 64, 40), (64, 96, 135, 70), (1, 3), *on_gpu((4096, 1024, 1024, 4096), (14336, 14336, 520))],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_columns_of_stacked_weights_get_the_references_codes(sizes, dtype):
    *heights, width = sizes
    parts = [randn(rows, width + 8, dtype=dtype)[:, :width] for rows in heights]
    parts[-1][-1, 0], parts[0][0, 1] = float("nan"), 50
    smoothing = randn(sum(heights), dtype=torch.float32).abs() + 0.1
    arguments = *(*parts, None, None)[:3], smoothing
    (codes, state), (wanted, absmax) = (
        ops.quantize_transposed(*arguments),
        reference.quantize_transposed(*arguments),
    )
    torch.testing.assert_close(state, absmax, rtol=1e-5, atol=0, equal_nan=True)
    assert codes.shape == wanted.shape and state[0].isnan()
    errors = (codes[1:].int() - wanted[1:]).abs()
    assert errors.max() <= 1 and errors.float().mean() < 1e-3
