"""Gathers the facts about this machine, and runs the checks on them."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perftrack.commands.doctor import machine
from perftrack.commands.doctor.finding import Finding
from perftrack.commands.doctor.project import check_project
from perftrack.errors import PerftrackError
from perftrack.measure import nvml
from perftrack.measure.records import installed_version
from perftrack.worker.client import Worker

_NOISE_PROCESSES = 5
_PROBE_TIMEOUT = 300


def examine(config: Path | None) -> Iterator[Finding]:
    yield from check_project(config)
    try:
        yield from _examine_machine()
    except PerftrackError as error:
        advice = (
            "Check that this Python can import torch and make a tensor, and that the card has memory free."
        )
        yield Finding("problem", "card", f"a trial measurement failed: {error}", advice)


def _examine_machine() -> Iterator[Finding]:
    installed = {"Python": platform.python_version()} | {
        name: installed_version(name) for name in (*machine.SUPPORTED, "ray")
    }
    if installed["torch"] is None:
        yield from machine.check_versions(installed, None)
        return
    view, driver = _probe("torch_view"), nvml.driver()
    yield machine.check_card(view, driver, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if view.is_amd:
        yield from machine.check_versions(installed, None)
        return
    yield machine.check_driver(view, driver)
    yield from machine.check_versions(installed, view.triton_error)
    if view.uuid:
        state = nvml.wait_until_idle(view.uuid) or nvml.card_state(view.uuid)
        yield machine.check_processes(nvml.card_users(view.uuid), state)
    else:
        yield Finding("ok", "processes", "not checked without a card")
    seconds, states = zip(*(_probe("time_copy") for _ in range(_NOISE_PROCESSES)), strict=True)
    if view.uuid:
        yield machine.check_throttling(states, nvml.power_limits(view.uuid))
    else:
        yield Finding("ok", "throttling", "not checked without a card")
    yield machine.check_noise(seconds, on_gpu=view.uuid is not None)


def _probe(name: str) -> Any:
    with Worker() as worker:
        return worker.call(f"perftrack.commands.doctor.probes:{name}", _PROBE_TIMEOUT)
