import pytest
import torch

from perfkernels._runtime import backend
from perfkernels._runtime.plans import clear_plans
from perfkernels.models import acceleration, fusing, packing
from tests.models.families import WIDTH


@pytest.fixture(autouse=True)
def seeded_and_outside_the_interpreter(monkeypatch):
    """Whole models would take minutes in it. On a GPU these tests run the kernels."""
    torch.manual_seed(0)
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    clear_plans()
    yield
    clear_plans()


@pytest.fixture
def small_layers_gain(monkeypatch):
    for limit in ("MIN_FEATURES", "MIN_FUSED_FEATURES"):
        monkeypatch.setattr(acceleration, limit, WIDTH)
    for limit in ("FEWEST_ROWS", "FEWEST_PRODUCTS", "FEWEST_VALUES"):
        monkeypatch.setattr(acceleration, limit, 2)
    monkeypatch.setattr(packing, "_SIZE_BITS", 2)


@pytest.fixture
def fused_calls(monkeypatch):
    """What each fused block was called with."""
    calls, run = [], fusing.run_block
    monkeypatch.setattr(fusing, "run_block", lambda block, call: calls.append(call) or run(block, call))
    return calls
