"""Read-only queries of the NVIDIA driver. Each says where NVML cannot tell."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import pynvml

BUSY_PERCENT = 10
# The software power cap is left out: any large matmul reaches it, on both sides of a comparison alike.
_THROTTLE_REASONS = {
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


@dataclass(frozen=True)
class CardState:
    utilization_percent: int
    processes: int
    throttled_by: tuple[str, ...]
    unchecked: tuple[str, ...] = ()
    """Which of "utilization", "processes" and "throttling" NVML cannot tell. Those read as idle."""


@dataclass(frozen=True)
class CardUser:
    pid: int
    bytes_held: int | None


@dataclass(frozen=True)
class Driver:
    """Without a version, `error` says why NVML did not start."""

    version: str | None = None
    cuda: tuple[int, int] = (0, 0)
    """The latest CUDA version that it supports."""
    cards: tuple[str, ...] = ()
    error: str | None = None
    absent: bool = False
    """Whether no driver is installed, as opposed to a broken one."""


def driver() -> Driver:
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        cards = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # a card that this user may not open
                cards.append(str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index))))
        return Driver(driver_version(), (cuda // 1000, cuda % 1000 // 10), tuple(cards))
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return Driver(error=str(error), absent=absent)


def driver_version() -> str | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def card_state(uuid: str) -> CardState:
    unchecked = []

    def ask(topic: str, query: Callable[[object], int]) -> int:
        try:
            return query(_handle(uuid))
        except pynvml.NVMLError:
            unchecked.append(topic)
            return 0

    utilization = ask("utilization", lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu)
    processes = ask("processes", lambda card: len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)))
    reasons = ask("throttling", pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    throttled_by = tuple(name for bit, name in _THROTTLE_REASONS.items() if reasons & bit)
    return CardState(utilization, processes, throttled_by, tuple(unchecked))


def card_users(uuid: str) -> list[CardUser] | None:
    with contextlib.suppress(pynvml.NVMLError):
        card = _handle(uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        with contextlib.suppress(pynvml.NVMLError):  # a display counts too, on a card that can have one
            processes += pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)
        return list(dict.fromkeys(CardUser(process.pid, process.usedGpuMemory) for process in processes))
    return None


def power_limits(uuid: str) -> tuple[float, float] | None:
    """The enforced limit and the default one, in watts."""
    with contextlib.suppress(pynvml.NVMLError):
        card = _handle(uuid)
        default = pynvml.nvmlDeviceGetPowerManagementDefaultLimit(card)
        return pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000, default / 1000
    return None


def wait_until_idle(uuid: str, patience: float = 3.0) -> CardState | None:
    """None once the card is idle, or its state if it stays busy. NVML's utilization lags by up to 1 s."""
    deadline = time.monotonic() + patience
    while (state := card_state(uuid)) and state.utilization_percent > BUSY_PERCENT:
        if time.monotonic() > deadline:
            return state
        time.sleep(0.1)
    return None


def _handle(uuid: str) -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)
