"""Wall time on a card that is kept busy, as in a training loop."""

from perftrack.measure.device import exclusive, on_gpu
from perftrack.measure.state import keep_freed_memory
from perftrack.measure.timers import Call, back_to_back

# A CPU has no card to heat, and no queue to fill.
GPU_SECONDS, CPU_SECONDS = 0.25, 0.02


class SustainedTimer:
    """Time per call when calls follow each other for a quarter of a second, the host's cost included."""

    def __init__(self, call: Call) -> None:
        self._call = call
        if not on_gpu():
            keep_freed_memory()
        with exclusive():
            for _ in range(2):  # the first call compiles
                call()
            self.number = 2
            self.number = max(2, round((GPU_SECONDS if on_gpu() else CPU_SECONDS) / self.sample()))

    def sample(self) -> float:
        return back_to_back(self._call, self.number)

    def once(self) -> float:
        return back_to_back(self._call, 1)
