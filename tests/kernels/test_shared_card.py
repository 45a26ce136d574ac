"""Another process on the card interrupts a kernel at any point, which must change no bit of its results."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import perfkernels
from tests.kernels.support import randn, step

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("shared card")]

_KEEP_BUSY = """
import torch
x = torch.randn(2048, 2048, device="cuda")
print(float((x @ x).sum()), flush=True)
while True:
    float((x @ x).sum())
"""


@pytest.fixture(scope="module", autouse=True)
def other_process():
    with subprocess.Popen([sys.executable, "-c", _KEEP_BUSY], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def attention(dim, length):
    offsets = torch.arange(0, 2**15 + 1, length, device="cuda")
    return partial(perfkernels.ragged_attention, offsets=offsets, max_len=length), [(2**15, 16, dim)] * 3


def layer(module, *shape):
    return module.to("cuda", torch.bfloat16), [shape]


CALLS = {
    "attention of 64": partial(attention, 64, 256),
    "attention of 80": partial(attention, 80, 256),
    "attention of 128": partial(attention, 128, 1024),
    "int8": lambda: layer(perfkernels.nn.SwitchBackLinear(1024, 4096, weight_gradient="8-bit"), 2**15, 1024),
    "LiteMLA": lambda: layer(perfkernels.nn.LiteMLA(1152, 36), 8, 4096, 1152),
}


@pytest.mark.parametrize("name", CALLS)
def test_kernels_with_barriers_repeat_their_bits(name):
    function, shapes = CALLS[name]()
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in shapes]
    dy = torch.randn_like(function(*inputs))
    results = partial(step, function, inputs, dy, function if isinstance(function, torch.nn.Module) else None)
    first, differing = results(), 0
    for _ in range(100):  # with no wait for the device, so that this process's turns end inside its kernels
        differing += torch.stack([(a != b).any() for a, b in zip(first, results(), strict=True)]).any()
    assert differing.item() == 0
