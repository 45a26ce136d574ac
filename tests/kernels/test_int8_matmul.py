import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perfkernels import int8_matmul_mixed_dequantize as mixed
from perfkernels import int8_matmul_rowwise_dequantize as rowwise
from perfkernels._runtime import backend
from perfkernels.switchback import _launch
from tests.kernels.support import COMPILE_BACKEND, DEVICE, DTYPES, huge, randn

both = pytest.mark.parametrize("matmul", [rowwise, mixed])


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)


def operands(matmul, m, n, k):
    state_w = randn(n if matmul is rowwise else 1).abs() + 0.1
    return [codes(m, k), codes(n, k).t(), randn(m).abs() + 0.1, state_w / k**0.5, randn(n)]


def check(matmul, a, b, state_x, state_w, bias, dtype=torch.float32):
    scaled = (a.double() @ b.double()) * state_x.double()[..., None] * state_w.double() / 127**2
    expected = scaled if bias is None else scaled + bias
    actual = matmul(a, b, state_x, state_w, bias, dtype)
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    # One rounding to the output's dtype, after a few in fp32.
    bound = torch.finfo(dtype).eps / 2 * expected.abs() + 5e-7 * (scaled.abs() + expected.abs()) + 1e-7
    assert ((actual - expected).abs() <= bound).all()
    assert torch.equal(actual, matmul(a, b, state_x, state_w, bias, dtype))


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (130, 264, 144), (37, 51, 77)])
def test_matches_float64(matmul, dtype, sizes, each_path):
    check(matmul, *operands(matmul, *sizes), dtype)


@pytest.mark.gpu
@both
@pytest.mark.parametrize("sizes", [(9000, 4104, 1040), (20000, 1408, 96), (5000, 1024, 5632)])
def test_many_tiles_to_a_program(matmul, sizes, each_path):
    check(matmul, *operands(matmul, *sizes), torch.float16)


@given(m=st.integers(1, 300), n=st.integers(1, 40), k=st.integers(1, 300))
def test_any_sizes(m, n, k):
    torch.manual_seed(0)
    check(rowwise, *operands(rowwise, m, 8 * n, k)[:4], None, torch.float16)


@both
def test_any_strides_leading_dimensions_and_16_bit_states(matmul):
    a, b, state_x, state_w, bias = operands(matmul, 12, 32, 64)
    for view in (a.t().contiguous().t(), codes(12, 80)[:, 1:65], codes(12, 80)[:, :64], a[:1].expand(12, -1)):
        check(matmul, view, b, state_x, state_w, bias)
    check(matmul, a, b.contiguous(), state_x.half(), state_w.half(), randn(64).half()[::2])
    check(matmul, a.view(3, 4, 64), b, state_x.view(3, 4), state_w, bias)


@both
@pytest.mark.parametrize("sizes", [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
def test_empty(matmul, sizes):
    a, b, state_x, state_w, bias = operands(matmul, *sizes)
    check(matmul, a, b, state_x, state_w.nan_to_num(posinf=1), bias)


@both
def test_the_bias_is_added_once_however_deep_the_sum(matmul):
    a, b, state_x, state_w, _ = operands(matmul, 16, 16, 16384 if DEVICE == "cuda" else 2048)
    assert matmul(a * 0, b, state_x, state_w, torch.ones(16, device=DEVICE)).eq(1).all()


def test_a_deep_sum_is_split(monkeypatch):
    monkeypatch.setattr(_launch, "_DEEPEST", 32)
    a, b, state_x, state_w, bias = operands(rowwise, 5, 16, 100)
    check(rowwise, a.clamp(min=0), b.clamp(min=0), state_x, state_w, bias.abs(), torch.float16)


@pytest.mark.gpu
def test_a_sum_that_would_overflow_int32():
    a, one = torch.full((16, 300_000), -128, dtype=torch.int8, device="cuda"), torch.ones(16, device="cuda")
    check(rowwise, a, a.t(), one, one, one)


@pytest.mark.gpu
@huge
@pytest.mark.parametrize("sizes", [(58300, 36864, 64), (58300, 64, 36864)])
def test_more_than_2_to_the_31_elements(sizes, each_path):
    a, b, state_x, state_w, bias = operands(rowwise, *sizes)
    out = rowwise(a, b, state_x, state_w, bias)
    check(lambda *_: out[-1:], a[-1:], b, state_x[-1:], state_w, bias, torch.float16)


@both
def test_reference_path(matmul, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    check(matmul, *(operand.cpu() for operand in operands(matmul, 5, 7, 9)), torch.bfloat16)


@both
def test_torch_compile_and_opcheck(matmul):
    a, b, *scales = operands(matmul, 9, 16, 32)
    check(torch.compile(matmul, fullgraph=True, dynamic=True, backend=COMPILE_BACKEND), a, b, *scales)
    torch.library.opcheck(torch.ops.perfkernels.int8_matmul_dequantize, (a, b.t(), *scales, torch.float16))


@both
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("a", lambda: randn(4, 16), TypeError),
        ("b", lambda: codes(8, 16), ValueError),
        ("b", lambda: codes(16, 8).to("meta"), ValueError),
        ("state_x", lambda: randn(5), ValueError),
        ("state_w", lambda: randn(2), ValueError),
        ("state_w", lambda: 1.0, TypeError),
        ("bias", lambda: randn(4), ValueError),
        ("out_dtype", lambda: torch.int32, TypeError),
    ],
)
def test_bad_arguments_are_named(matmul, name, value, error):
    arguments = dict(zip(("a", "b", "state_x", "state_w", "bias"), operands(matmul, 4, 8, 16), strict=True))
    with pytest.raises(error, match=f"^{name} "):
        matmul(**arguments | {name: value()})
