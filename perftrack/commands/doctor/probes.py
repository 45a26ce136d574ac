"""Measurements that run in a worker, so that the doctor's own process never shows as a user of the card."""

import importlib

import torch

from perftrack.commands.doctor.machine import TorchView
from perftrack.errors import summarize
from perftrack.measure import nvml
from perftrack.measure.ceilings import copy_call
from perftrack.measure.device import gpu_uuid, identify, on_gpu
from perftrack.measure.timers import median_time


def torch_view() -> TorchView:
    if torch.version.hip and torch.cuda.is_available():
        return TorchView(torch.cuda.get_device_name(), None, is_amd=True)
    if not on_gpu():
        return TorchView(identify().model, torch.version.cuda)
    capability = torch.cuda.get_device_capability()
    return TorchView(identify().model, torch.version.cuda, gpu_uuid(), capability, _triton_error())


def time_copy() -> tuple[float, nvml.CardState | None]:
    """The time of a fixed copy, and the card's state just after it, while it is still under load."""
    seconds = median_time(copy_call(2**29 if on_gpu() else 2**23))
    uuid = gpu_uuid()
    return seconds, nvml.card_state(uuid) if uuid else None


def _triton_error() -> str | None:
    """Triton compiles a C module on its first contact with the driver."""
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        return summarize(error)
    return None
