"""Device time and wall time of a call."""

import contextlib
import functools
import gc
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

import torch

from perftrack.errors import PerftrackError, ToleranceError
from perftrack.measure.device import exclusive, on_gpu, synchronize
from perftrack.measure.records import midmean
from perftrack.measure.state import keep_freed_memory

# A rough clock rate, for the length of the spin kernel. Each sample checks that the spin was long enough.
_CYCLES_PER_SECOND = 2e9
_LONGEST_HOLD = 1.0
# The card rests this many times the call's length before each sample, which fixes the duty cycle.
_REST_FACTOR = 2.0
_WALL_SAMPLE_SECONDS = 1e-3
# After a long wait the host is slower to see that the device is idle: by 110 µs after 12 ms, on an H200.
_UNJOINED_SECONDS, _UNJOINED_SHARE, _UNJOINED_TRIES = 50e-6, 0.015, 10
# Bound before the project is imported, as `perf_counter` is, so that patching the clocks changes no time.
_elapsed_time = torch.cuda.Event.elapsed_time

WAITS_FOR_DEVICE = "the call waits for the device, so it has no device time of its own; track its wall time"


@dataclass(frozen=True)
class Call:
    """What to measure. `prepare` runs unmeasured before every `run`, as a forward does before a backward."""

    run: Callable[[], object]
    prepare: Callable[[], object] | None = None

    def __call__(self) -> object:
        if self.prepare:
            self.prepare()
        return self.run()


class Timer(Protocol):
    number: int
    """Calls in one sample."""

    def sample(self) -> float:
        """Seconds per call."""

    def once(self) -> float:
        """The seconds of exactly one call."""


class DeviceTimer:
    """Time on the GPU, from a cold L2, with no host time in it.

    A spin kernel holds the stream while the host queues the whole call, so its kernels run back to back.
    """

    number = 1

    def __init__(self, call: Call) -> None:
        self._call = call
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # compiles
        synchronize()
        began = perf_counter()
        call()
        self._hold = 1.5 * (perf_counter() - began) + 100e-6
        self._hold = max(self._hold, _REST_FACTOR * self.between_events())

    def sample(self) -> float:
        return max(self.between_events() - event_overhead(), 0.0)

    once = sample

    def between_events(self) -> float:
        hold = self._hold
        while True:
            if self._call.prepare:
                self._call.prepare()
            hold_stream_and_flush(hold)
            self._start.record()
            self._call.run()
            self._end.record()
            held = not self._start.query()
            self._end.synchronize()
            if held:
                return _elapsed_time(self._start, self._end) * 1e-3
            if hold > _LONGEST_HOLD:
                raise PerftrackError(WAITS_FOR_DEVICE)
            # Later holds grow less than this retry's, so that one host stall does not slow them all.
            self._hold *= 1.1
            hold *= 4


def back_to_back(run: Callable[[], object], calls: int) -> float:
    """Wall time per call, from an idle device until it is idle again."""
    synchronize()
    began = perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (perf_counter() - began) / calls


class WallTimer:
    """Time per call as the caller sees it, when calls follow each other without a pause."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.number = 1
        for _ in range(2):  # the first call compiles
            call()
        for _ in range(2):
            self.number = max(1, round(_WALL_SAMPLE_SECONDS / self.sample()))

    def sample(self) -> float:
        if self._call.prepare is None:
            return back_to_back(self._call.run, self.number)
        return statistics.fmean(self.once() for _ in range(self.number))

    def once(self) -> float:
        if self._call.prepare:
            self._call.prepare()
        return back_to_back(self._call.run, 1)


class BottleneckTimer:
    """The longer of a call's host time and its device time, which is what it costs back to back.

    Timed apart, a call that the device bounds has the device's noise and none of the host's.
    """

    number = 1

    def __init__(self, call: Call) -> None:
        self._call, self._device = call, DeviceTimer(call)
        self._device_seconds = self._device.sample()

    def sample(self) -> float:
        if self._call.prepare:
            self._call.prepare()
        synchronize()
        began = perf_counter()
        self._call.run()
        host = perf_counter() - began
        synchronize()
        if host < 2 * self._device_seconds:
            self._device_seconds = self._device.sample()
        return max(host, self._device_seconds)

    def once(self) -> float:
        return self._device.once()


def make_bottleneck_timer(call: Call) -> Timer:
    with exclusive():
        try:
            return BottleneckTimer(call)
        except PerftrackError:  # it waits for the device, so the two cannot be timed apart
            return WallTimer(call)


def make_timer(call: Call, wall: bool = False) -> Timer:
    """A warmed-up timer. On a CPU, device time is wall time."""
    if not on_gpu():
        keep_freed_memory()
    with exclusive():
        return DeviceTimer(call) if on_gpu() and not wall else WallTimer(call)


def take_samples(timer: Timer, count: int | None = None) -> list[float]:
    return alternate({"": timer}, count)[""]


def alternate(timers: Mapping[str, Timer], count: int | None = None) -> dict[str, list[float]]:
    """Sample the timers in turn, so that drift reaches all alike.

    Without a count it takes 25 samples each, or as few as 9 once a timer has had 0.1 s.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    with exclusive(), _collector_paused():
        deadline = perf_counter() + 0.1 * len(timers)
        for taken in range(count or 25):
            if count is None and taken >= 9 and perf_counter() > deadline:
                break
            for name in order:
                samples[name].append(timers[name].sample())
            order.reverse()
    return samples


def median_time(call: Call, wall: bool = False) -> float:
    return statistics.median(take_samples(make_timer(call, wall)))


def refuse_unjoined_work(call: Call) -> None:
    """Raises if the device still works for the call after the caller's stream has ended."""
    if not on_gpu():
        return
    # With a hold, a stream that waits for ours starts late. Without, so does one that does not wait.
    for hold in (0.0, 2e-4):
        for _ in range(_UNJOINED_TRIES):
            # Measured each time, since the time of a wait for an idle device drifts.
            idle = _wait_for_streams(Call(lambda: None), 1e-4)[1]
            ours, others = _wait_for_streams(call, hold)
            if (late := others - idle) < _UNJOINED_SECONDS + _UNJOINED_SHARE * ours:
                break
        else:
            raise ToleranceError(
                f"unjoined stream: the call leaves {late * 1e6:.0f} µs of work on another stream, "
                "and the caller's stream does not wait for it"
            )


def _wait_for_streams(call: Call, hold: float) -> tuple[float, float]:
    """The seconds until the caller's stream has ended, and from then until all others have."""
    if call.prepare:
        call.prepare()
    stream = torch.cuda.current_stream()
    synchronize()
    called = perf_counter()
    hold_stream(hold)
    result = call.run()
    stream.synchronize()
    began = perf_counter()
    synchronize()
    ended = perf_counter()
    del result
    return began - called, ended - began


def hold_stream(seconds: float) -> None:
    if on_gpu():
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def hold_stream_and_flush(seconds: float) -> None:
    """Queue two kernels: one that spins, and one that overwrites the L2 cache."""
    hold_stream(seconds)
    _flush_buffer().fill_(0)


@functools.cache
def event_overhead() -> float:
    """What a pair of events reads with nothing between them."""
    empty = DeviceTimer(Call(lambda: None))
    return midmean([empty.between_events() for _ in range(200)])


@functools.cache
def _flush_buffer() -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.empty(3 * cache_bytes // 4, dtype=torch.int32, device="cuda")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
