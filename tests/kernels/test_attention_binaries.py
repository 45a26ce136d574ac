import pytest
import torch

import perfkernels
from scripts.compilation.calls import long_attention
from tests.kernels.offline import SHARED_BYTES, binaries_of, compiled_names


def leaves(*shape, dtype=torch.float16):
    return [torch.empty(shape, dtype=dtype, requires_grad=True) for _ in range(3)]


def run_both_ways(function, *inputs):
    with torch.no_grad():
        function(*inputs)
    y = function(*inputs)
    y.backward(torch.empty_like(y))


def linear(batch=1, tokens=256):
    layer = perfkernels.nn.LiteMLA(192, 6, dtype=torch.float16)
    run_both_ways(layer, leaves(batch, tokens, 192)[0])
    run_both_ways(perfkernels.relu_linear_attention, *leaves(batch, tokens, 6, 32))


def wide_linear():
    linear()
    for dtype in (torch.float16, torch.float32):
        run_both_ways(perfkernels.relu_linear_attention, *leaves(1, 8, 2, 128, dtype=dtype))


def ragged(lengths=(3,), dim=128):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    run_both_ways(perfkernels.ragged_attention, *leaves(sum(lengths), 2, dim), offsets)


def wide_ragged():
    for dim in (64, 128, 512):
        ragged(dim=dim)
    ragged([100], dim=64)  # a narrow head has another tile for all but the shortest


def long_ragged():
    with long_attention():
        for ordered in (False, True):
            y = perfkernels.ragged_attention(*leaves(3, 2, 128), torch.tensor([0, 3]), deterministic=ordered)
            y.backward(torch.empty_like(y))


def one_length():
    linear()
    linear(tokens=5)  # short sequences have kernels of their own
    ragged()
    ragged([512])  # and here long ones do


def many_lengths():
    for batch, tokens in ((1, 256), (2, 500), (16, 33), (3, 1)):
        linear(batch, tokens)
        ragged([tokens] * batch)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("calls", [wide_linear, wide_ragged])
def test_attention_fits_and_uses_the_cards_tensor_cores(calls, capability):
    binaries = binaries_of(calls, capability)
    # The widest heads' gradients spill a little; a bad setting spills tens of kilobytes.
    assert max(binary["stack_bytes"] for binary in binaries) <= 1024
    assert max(binary["shared_bytes"] for binary in binaries) <= SHARED_BYTES[capability]
    assert any(binary["wgmma"] for binary in binaries) == (capability == 90)


def test_the_kernels_for_long_sequences_fit_hardly_spill_and_keep_their_barriers():
    binaries = [binary for binary in binaries_of(long_ragged, 90) if binary["name"].startswith("long_")]
    assert len(binaries) == 3
    assert [binary for binary in binaries if binary["unkept_barrier"]] == []
    assert all(b["stack_bytes"] <= 64 and b["shared_bytes"] <= SHARED_BYTES[90] for b in binaries), binaries


@pytest.mark.parametrize("capability", [80, 90])
def test_a_new_batch_size_or_length_compiles_nothing(capability):
    assert len(compiled_names(many_lengths, capability)) == len(compiled_names(one_length, capability))
