"""Launches through Triton's launcher and ours, with only the CUDA driver replaced.

Run as `python -m tests.kernels.fake_card SCENARIO`, in a process of its own.
"""

import contextlib
import ctypes
import re
import struct
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

import perfkernels
from perfkernels._runtime import backend, compat, target
from perfkernels._runtime.launch import Launch
from perfkernels._runtime.replay import PLAIN_CALLS
from scripts.compilation.calls import usual_calls

STREAM = 77
KNOBS = triton.knobs.runtime
launches = []
"""What the driver has been given: the function, the configuration and each parameter."""
parameter_sizes = {}


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))
def on_launch(config, function, parameters):
    *sizes, stream, attributes, count = struct.unpack("7I2PI", ctypes.string_at(config, 52))
    flags = [struct.unpack("I4xI", ctypes.string_at(attributes + 72 * i, 12)) for i in range(count)]
    values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(parameter_sizes[function])]
    launches.append((function, sizes, stream, flags, values))


def note_parameter_sizes(compiled):
    """From the PTX, so that the test does not depend on either launcher's idea of them."""
    header = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    declared = re.findall(r"\.param .*?\.[busf](\d+) [^\[\n]*(?:\[(\d+)\])?", header)
    parameter_sizes[compiled.function] = [int(bits) // 8 * int(count or 1) for bits, count in declared]


def install(folder):
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    fake = ctypes.CDLL(str(library))
    ctypes.c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    triton.knobs.nvidia.libcuda_path = folder
    card = mock.Mock(launcher_cls=driver.CudaLauncher, utils=driver.CudaUtils())
    card.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    card.get_current_device.return_value = 0
    card.get_current_stream.return_value = STREAM
    card.allocate_default_profile_scratch.return_value = None
    triton.runtime.driver.set_active(card)
    load = triton.compiler.CompiledKernel._init_handles
    triton.compiler.CompiledKernel._init_handles = lambda self: load(self) or note_parameter_sizes(self)
    compat.current_device, compat.current_stream = lambda: 0, lambda _: STREAM
    torch.Tensor.get_device = lambda _: 0
    backend.TRITON_ON_CPU = True
    return fake


def launches_of(call, inputs):
    """Each address is given as an offset into an input, or as "own" for what the call has allocated."""

    def place(word):
        for index, tensor in enumerate(inputs):
            if 0 <= word - tensor.data_ptr() < tensor.nbytes:
                return index, word - tensor.data_ptr()
        return "own" if word in addresses else word

    def words(value):
        if len(value) < 8:
            return value
        first, *rest = struct.unpack(f"{len(value) // 8}Q", value)
        if rest and compat.triton_version() == (3, 6):  # it does not yet correct the driver's maps
            rest[0] = 0
        return place(first), *rest

    def data_ptr(tensor):
        addresses.add(torch._C.TensorBase.data_ptr(tensor))
        return torch._C.TensorBase.data_ptr(tensor)

    addresses = set()
    launches.clear()
    with mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
        call()
    return [(*launch, [words(value) for value in values]) for *launch, values in launches]


@contextlib.contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def small_calls():
    """Pointers, a float and PDL; then TMA descriptors of a slice, with None for the bias."""
    x, weight = torch.empty(4, 64, requires_grad=True), torch.empty(64, requires_grad=True)
    dy, codes, state = torch.empty(4, 64), torch.empty(1280, 128, dtype=torch.int8), torch.empty(1280)
    a, b, state_x, state_w = codes[:1024], codes[1024:].t(), state[:1024], state[1024:]
    return [
        (lambda: torch.autograd.grad(perfkernels.layer_norm(x, weight), x, dy), [x, weight, dy]),
        (lambda: perfkernels.int8_matmul_rowwise_dequantize(a, b, state_x, state_w), [codes, state]),
    ]


def direct_launches(fake):
    chain, seen = KNOBS.launch_enter_hook, []
    for call, inputs in small_calls():
        KNOBS.launch_enter_hook = seen.append  # before the first call
        through_triton = launches_of(call, inputs)
        assert len(seen) == len(through_triton) > 0
        for count in range(1, PLAIN_CALLS + 3):
            KNOBS.launch_enter_hook = chain if count % 2 else None
            with counting(triton.JITFunction, "run") as public, counting(Launch, "__call__") as planned:
                assert launches_of(call, inputs) == through_triton
            assert not public.called and planned.called == (count <= PLAIN_CALLS)
        seen.clear()
        KNOBS.launch_enter_hook = seen.append
        call()
        KNOBS.launch_enter_hook = chain
        chain.add(seen.append)
        call()
        chain.remove(seen.append)
        assert len(seen) == 2 * len(through_triton)
        seen.clear()
    ctypes.c_int.in_dll(fake, "launch_result").value = 1
    with pytest.raises(RuntimeError, match="CUDA error: out of luck"):
        call()


def without_launcher(_):
    """The attempt to build it must not wait for the first kernel."""

    def build(*_):
        tried.set()
        raise OSError("no compiler")

    def run(*arguments, original=triton.JITFunction.run, **options):
        assert tried.wait(60)
        return original(*arguments, **options)

    tried, compat.build_extension, triton.JITFunction.run = threading.Event(), build, run
    call, inputs = small_calls()[1]
    with pytest.warns(RuntimeWarning, match=r"could not build its \w+\.c \(no compiler\)"):
        first = launches_of(call, inputs)
    assert all(launches_of(call, inputs) == first for _ in range(PLAIN_CALLS + 2))


def fallback(_):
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
    with tempfile.TemporaryDirectory() as folder:
        globals()[sys.argv[1]](install(folder))
