import json
from ctypes.util import find_library

import pytest
import torch

from scripts.compilation import tritons
from tests.kernels.support import run_python

# `python -m scripts.compilation` installs these.
OTHER_TRITONS = [version for version in tritons.VERSIONS if tritons.folder_of(version).exists()]
needs_fake_driver = pytest.mark.skipif(
    torch.cuda.is_available() or bool(find_library("cuda")),
    reason="importing torch loads the real driver, which the stand-in then cannot replace",
)


@needs_fake_driver
@pytest.mark.parametrize("version", ["installed", *OTHER_TRITONS])
def test_a_direct_launch_passes_what_tritons_own_does_and_any_hook_is_called(version):
    path = {"PYTHONPATH": tritons.search_path(version)} if version in OTHER_TRITONS else {}
    run_python("-m", "tests.kernels.fake_card", "direct_launches", **path)


@needs_fake_driver
def test_launches_take_tritons_path_where_the_launcher_cannot_be_built():
    run_python("-m", "tests.kernels.fake_card", "without_launcher")


def test_an_untested_triton_warns_once_and_falls_back_to_the_portable_kernels():
    run_python("-m", "tests.kernels.fake_card", "fallback")


def test_a_kernel_is_found_in_the_cache_whatever_was_launched_before_it():
    keys = json.loads(run_python("-m", "tests.kernels.cache_keys"))
    assert len(keys["norm._kernels:modulate_forward"]) == 3
    assert [kernel for kernel, found in keys.items() if len(set(found)) > 1] == []
