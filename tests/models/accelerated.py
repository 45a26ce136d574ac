"""The tiny models under `accelerate`. Tests that use these need the fixture `small_layers_gain`."""

import copy

import torch

import perfkernels
from perfkernels._runtime import backend, replay
from perfkernels._runtime.recorder import record
from tests.kernels.support import DEVICE
from tests.models.families import CASES, make, noise

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
# A GPU's convolutions and linear attention round to TF32.
TIGHT = 2e-3 if DEVICE == "cuda" else 1e-5
INT8 = 0.05


def accelerate(model, **options):
    return perfkernels.accelerate(model, verbose=False, **options)


def pair(name, **options):
    plain = make(name)
    report = accelerate(fast := copy.deepcopy(plain), **options)
    assert (len(report.fused), report.unfused) == (2, {})
    return plain, fast


def infer(model, name):
    with torch.no_grad():
        return CASES[name].run(model)


def step(model, name, autocast=False):
    """The output, and the gradient of each parameter that has one."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(DEVICE, HALF, autocast):
        y = CASES[name].run(model)
    y.backward(noise(model, *y.shape).to(y.dtype))
    return y.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def in_the_interpreter(monkeypatch):
    """Where there is no GPU. Returns the list of recordings, and a call is recorded the second time."""
    monkeypatch.setattr(backend, "TRITON_ON_CPU", backend.INTERPRETER_IS_ON)
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)
    recordings = []
    monkeypatch.setattr(replay, "record", lambda *call: recordings.append(record(*call)) or recordings[-1])
    return recordings
