"""Turns facts about a machine into findings. These functions are pure."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from perftrack.commands.doctor.finding import Finding
from perftrack.judge.kinds import timing_threshold
from perftrack.measure.nvml import BUSY_PERCENT, CardState, CardUser, Driver
from perftrack.text import quantity

SUPPORTED = {"torch": ">=2.11", "triton": ">=3.6", "asv": ">=0.6.6,<0.7", "asv_runner": ">=0.3.2,<0.4"}
TESTED_TRITON = ">=3.6,<3.10"
_OLDEST_CAPABILITY = (8, 0)  # the oldest that Triton supports


@dataclass(frozen=True)
class TorchView:
    """The device as torch sees it. Without a `uuid` it is a CPU or an AMD card."""

    model: str
    cuda: str | None
    """The version that torch was built for."""
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    triton_error: str | None = None
    is_amd: bool = False


def check_card(view: TorchView, driver: Driver, visible_devices: str | None) -> Finding:
    if view.is_amd:
        advice = "Use an NVIDIA card, or set HIP_VISIBLE_DEVICES=-1 to measure small shapes on the CPU."
        return Finding("problem", "card", f"{view.model} is an AMD card, which perftrack cannot time", advice)
    if view.capability is not None:
        text = f"{view.model}, compute capability {view.capability[0]}.{view.capability[1]}"
        if view.capability < _OLDEST_CAPABILITY:
            return Finding("warning", "card", text, "Triton supports Ampere and later. Use a newer card.")
        if len(driver.cards) > 1:
            text += f", one of {len(driver.cards)}. CUDA_VISIBLE_DEVICES picks another"
        return Finding("ok", "card", text)
    if not driver.cards:
        advice = "Only small shapes will run, on the CPU. For device times, use a machine with an NVIDIA GPU."
        return Finding("warning", "card", f"no GPU; the CPU is {view.model}", advice)
    if view.cuda is None:
        advice = "This torch is built for CPUs. Install a CUDA build."
    elif visible_devices is not None:
        advice = f"CUDA_VISIBLE_DEVICES is '{visible_devices}'. Unset it, or name a card that exists."
    else:
        advice = "Run `python -c 'import torch; torch.cuda.init()'` to see why."
    return Finding("problem", "card", f"torch cannot use the {driver.cards[0]}", advice)


def check_driver(view: TorchView, driver: Driver) -> Finding:
    if driver.version is None:
        if driver.absent and view.uuid is None:
            return Finding("ok", "driver", "none, and a CPU needs none")
        advice = "Reboot if the driver was updated. Start a container with `--gpus all`. Try nvidia-smi."
        return Finding("warning" if view.uuid else "problem", "driver", f"NVML says: {driver.error}", advice)
    text = f"{driver.version}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    # If torch can use the card despite an older driver, NVIDIA's compatibility package is installed.
    if view.cuda and view.uuid is None and int(view.cuda.partition(".")[0]) > driver.cuda[0]:
        advice = f"Update the driver, or install a torch built for CUDA {driver.cuda[0]}."
        return Finding("problem", "driver", f"{text}, but torch is built for CUDA {view.cuda}", advice)
    return Finding("ok", "driver", text)


def check_versions(installed: Mapping[str, str | None], triton_error: str | None) -> Iterator[Finding]:
    yield Finding(
        "ok", "versions", ", ".join(f"{name} {found}" for name, found in installed.items() if found)
    )
    for name, wanted in SUPPORTED.items():
        found = installed[name]
        if found is None or not SpecifierSet(wanted).contains(found, prereleases=True):
            text = f"{name} {found} is not supported" if found else f"{name} is not installed"
            # A project of CUDA extensions needs no Triton.
            yield Finding(
                "warning" if name == "triton" else "problem",
                "versions",
                text,
                f"pip install '{name}{wanted}'",
            )
    if (triton := installed["triton"]) and _is_untested(triton):
        advice = f"If a kernel fails to compile or a trace is empty: pip install 'triton{TESTED_TRITON}'"
        yield Finding("warning", "versions", f"triton {triton} is newer than any tested", advice)
    if triton_error and installed["triton"]:
        advice = "Triton needs a C compiler, Python's headers and libcuda.so. Install what is missing."
        yield Finding("problem", "versions", f"Triton cannot reach the card: {triton_error}", advice)


def _is_untested(triton: str) -> bool:
    release = Version(triton).base_version
    return release in SpecifierSet(SUPPORTED["triton"]) and release not in SpecifierSet(TESTED_TRITON)


def check_processes(users: Sequence[CardUser] | None, state: CardState | None) -> Finding:
    if users is None or state is None or "utilization" in state.unchecked:
        advice = "Make sure yourself that nothing else uses the card. The timer's noise is a sign."
        return Finding("warning", "processes", "NVML cannot tell who uses the card", advice)
    listed = ", ".join(
        f"pid {user.pid}" + (f" ({quantity(user.bytes_held, 'bytes')})" if user.bytes_held else "")
        for user in users
    )
    advice = "Stop that work, or pick an idle card with CUDA_VISIBLE_DEVICES."
    if state.utilization_percent > BUSY_PERCENT:
        text = f"the card is {state.utilization_percent}% busy with {listed or 'work that NVML cannot name'}"
        return Finding("problem", "processes", text, advice)
    if users:
        return Finding("warning", "processes", f"the card is idle now, but held by {listed}", advice)
    return Finding("ok", "processes", "nothing else uses the card")


def check_throttling(states: Sequence[CardState | None], power_limits: tuple[float, float] | None) -> Finding:
    """`power_limits` are the enforced and the default one, in watts."""
    if not any(state and "throttling" not in state.unchecked for state in states):
        advice = "Watch `nvidia-smi -q -d PERFORMANCE` during a run."
        return Finding("warning", "throttling", "NVML cannot tell whether the card is throttled", advice)
    if reasons := sorted({reason for state in states if state for reason in state.throttled_by}):
        advice = (
            "Let the card cool, and check its airflow and power supply. Until then the gate will not judge."
        )
        return Finding("problem", "throttling", ", ".join(reasons), advice)
    if power_limits and power_limits[0] < power_limits[1]:
        text = f"power is limited to {power_limits[0]:.0f} W of {power_limits[1]:.0f} W"
        advice = "Have the limit raised, or keep this card's history apart with `asv run --machine NAME`."
        return Finding("warning", "throttling", text, advice)
    return Finding("ok", "throttling", "none")


def check_noise(seconds: Sequence[float], on_gpu: bool) -> Finding:
    """From one time for each of several fresh processes, since that is what the gate compares."""
    typical, threshold = statistics.median(seconds), timing_threshold(on_gpu)
    spread = statistics.stdev(seconds) / statistics.mean(seconds)
    text = (
        f"a copy of {quantity(typical, 'seconds')} varies by {spread:.2%} between {len(seconds)} processes; "
        f"the gate's threshold is {threshold:.0%}"
    )
    if spread <= threshold / 2:
        return Finding("ok", "timer noise", text)
    advice = (
        f"Stop other work on the {'card' if on_gpu else 'machine'}, or give the gate a larger --threshold."
    )
    return Finding("problem" if on_gpu and spread > threshold else "warning", "timer noise", text, advice)
