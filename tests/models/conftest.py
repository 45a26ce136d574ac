import pytest
import torch

from perfkernels._runtime import backend
from perfkernels._runtime.plans import clear_plans


@pytest.fixture(autouse=True)
def seeded_and_outside_the_interpreter(monkeypatch):
    """Whole models would take minutes in it. On a GPU these tests run the kernels."""
    torch.manual_seed(0)
    monkeypatch.setattr(backend, "TRITON_ON_CPU", False)
    clear_plans()
    yield
    clear_plans()
