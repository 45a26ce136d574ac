"""What the driver says about a card. Reads only, and answers None where NVML cannot tell."""

import time
from dataclasses import dataclass

import pynvml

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


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def card_state(uuid: str) -> CardState | None:
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
        return CardState(
            utilization_percent=pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
            processes=len(pynvml.nvmlDeviceGetComputeRunningProcesses(card)),
            throttled_by=tuple(name for bit, name in _THROTTLE_REASONS.items() if reasons & bit),
        )
    except pynvml.NVMLError:
        return None


def wait_until_idle(uuid: str, patience: float = 3.0) -> CardState | None:
    """None once the card is idle, or its state if it stays busy. NVML's utilization lags by up to 1 s."""
    deadline = time.monotonic() + patience
    while (state := card_state(uuid)) and state.utilization_percent > 10:
        if time.monotonic() > deadline:
            return state
        time.sleep(0.1)
    return None
