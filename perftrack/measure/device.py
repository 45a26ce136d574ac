"""The device that measurements run on, and its identity."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from perftrack.errors import PerftrackError
from perftrack.files import locked
from perftrack.measure import nvml
from perftrack.measure.records import Identity, installed_version

_holding_card = False


@functools.cache
def current_device() -> torch.device:
    if torch.version.hip and torch.cuda.is_available():
        raise PerftrackError(
            f"perftrack cannot time the {torch.cuda.get_device_name()}: its timers and its checks of a card "
            "are written for NVIDIA's. Set HIP_VISIBLE_DEVICES=-1 to measure small shapes on the CPU"
        )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def on_gpu() -> bool:
    return current_device().type == "cuda"


def synchronize() -> None:
    if on_gpu():
        torch.cuda.synchronize()


@functools.cache
def gpu_uuid() -> str | None:
    """NVML's name for the current card. Its index differs under CUDA_VISIBLE_DEVICES."""
    return f"GPU-{torch.cuda.get_device_properties().uuid}" if on_gpu() else None


def identify() -> Identity:
    uuid = gpu_uuid()
    return Identity(
        kind="gpu" if uuid else "cpu",
        model=torch.cuda.get_device_name() if uuid else _cpu_model(),
        card=hashlib.sha256(uuid.encode()).hexdigest()[:8] if uuid else None,
        driver=nvml.driver_version() if uuid else None,
        torch=str(torch.__version__),
        triton=installed_version("triton"),
        python=platform.python_version(),
    )


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Make this user's concurrent runs take turns on the card, so that neither times the other."""
    global _holding_card
    if _holding_card or not on_gpu():
        yield
        return
    with locked(Path(tempfile.gettempdir(), f"perftrack-{os.getuid()}-{gpu_uuid()}")):
        _holding_card = True
        try:
            yield
        finally:
            _holding_card = False


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.machine()
