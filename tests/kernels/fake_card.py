"""Launches through Triton's real Python code, with only its C functions and the card replaced.

Run as `python -m tests.kernels.fake_card SCENARIO`, in a process of its own.
"""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from perfkernels._device.host import _sums_launch
from perfkernels._runtime import backend, compat, target
from perfkernels.switchback._launch import matmul_into
from scripts.compilation.calls import usual_calls

STREAM = 77
entries = []
"""The arguments of each call of the C entry point."""
names = []


def enter(*arguments):
    entries.append(arguments)
    position = 11 if compat.triton_version() == (3, 6) else 9
    if arguments[position] is not None:
        arguments[position](arguments[position - 1])


def load_binary(name, *_):
    names.append(name)
    return 1, 1000 + len(names), 0, 0, 1024


def install():
    card = mock.Mock(launcher_cls=driver.CudaLauncher)
    card.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    card.get_current_device.return_value = 0
    card.get_current_stream.return_value = STREAM
    card.utils.get_device_properties.return_value = {"max_shared_mem": 227 * 1024}
    card.utils.load_binary, card.utils.launch = load_binary, enter
    card.utils.fill_tma_descriptor = card.utils.fill_tma_descriptor_tiled = lambda *fields: repr(fields)
    triton.runtime.driver.set_active(card)
    driver.compile_module_from_src = lambda **_: SimpleNamespace(launch=enter)
    driver.library_dirs, driver.PyKernelArg = list, SimpleNamespace
    compat.current_device, compat.current_stream = lambda: 0, lambda _: STREAM
    torch.Tensor.get_device = lambda _: 0
    backend.TRITON_ON_CPU = True


def as_c_reads(arguments):
    """A tensor stands for its address, and the hooks and their metadata for nothing."""
    if isinstance(arguments, list | tuple):
        return [as_c_reads(argument) for argument in arguments]
    if isinstance(arguments, torch.Tensor):
        return arguments.data_ptr()
    return None if type(arguments).__name__ in ("HookChain", "LazyDict") else arguments


def goes_through_triton(call):
    with mock.patch.object(triton.JITFunction, "run") as run:
        call()
    return run.called


def direct_launches():
    """Sums take pointers and PDL. The matmul takes TMA descriptors, and None for its bias."""
    partials, sums = torch.empty(4, 64), torch.empty(64)
    a, w = torch.empty(2, 256, 128, dtype=torch.int8)
    out, state = torch.empty(256, 256, dtype=torch.float16), torch.empty(256)
    plan = _sums_launch(partials.device, 4, 64)
    one_signature = plan.for_one_signature()
    calls = [
        lambda: plan(partials, sums),
        lambda: one_signature(partials, sums),
        lambda: matmul_into(out, a, w, state, state, None),
    ]
    knobs, seen = triton.knobs.runtime, []
    chain = knobs.launch_enter_hook
    for call in calls:
        knobs.launch_enter_hook = seen.append  # before the first call, and after it
        call()
        call()
        knobs.launch_enter_hook = chain
        assert len(seen) == 2
        chain.add(seen.append)
        call()
        chain.remove(seen.append)
        assert len(seen) == 3
        through_triton = entries[-1]
        for no_hook in (None, chain):
            knobs.launch_enter_hook = no_hook
            assert not goes_through_triton(call)
            assert as_c_reads(entries[-1]) == as_c_reads(through_triton)
        knobs.launch_enter_hook = seen.append
        call()
        assert [metadata.get()["name"] for metadata in seen] == [names[-1]] * 4
        seen.clear()
    assert names == ["column_sums", "int8_matmul_hopper"]


def fallback():
    """Each tuned kernel in turn fails, under a Triton that is too new. No kernel is really compiled."""

    def run(kernel, *_, **__):
        if kernel.__name__ == broken:
            raise RuntimeError("no such builtin")
        launched.add(kernel.__name__)

    replacements = {
        "int8_matmul_hopper": "int8_matmul",
        "int8_matmul_transposed_hopper": "int8_matmul_transposed",
        "quantize_columns": "absmax_tiles",
        "project_and_reduce": "state_partials",
        "project_and_mix": "mix",
        "attention_forward_hopper": "attention_forward",
    }
    triton.JITFunction.run, triton.__version__ = run, "3.99.0"
    features, messages = dict(target._FEATURES), []
    for broken, portable in replacements.items():
        launched = set()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            usual_calls()
        messages += [str(warning.message) for warning in caught]
        assert portable in launched and f"{broken} does not compile" in messages[-1], broken
        target._FEATURES.update(features)
        target.clear_plans()
    assert len(messages) == 1 + len(replacements) and "this is 3.99" in messages[0], messages

    triton.__version__ = "3.9.0"
    with pytest.raises(RuntimeError, match="no such builtin"):
        usual_calls()


if __name__ == "__main__":
    install()
    globals()[sys.argv[1]]()
