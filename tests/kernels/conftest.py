import pytest
import torch

import perfkernels


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """In this mode torch fills new tensors with NaN, so an element that no kernel wrote fails its test."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()


@pytest.fixture(params=["hopper", "portable"])
def each_path(request):
    if request.param == "hopper":
        yield
    else:
        with perfkernels.force_portable():
            yield
