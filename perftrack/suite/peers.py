"""The peers' values that `asv run` stores beside each series."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perftrack.measure.memory import peak_bytes
from perftrack.measure.records import rounded
from perftrack.suite.benchmark import KernelBenchmark
from perftrack.suite.timing import FLOOR, time_workloads, try_each
from perftrack.suite.workload import Mode, Workload

_BESIDE_PEERS = "<ours>"


@dataclass(frozen=True)
class PeerRequest:
    """A series whose peers are wanted: its benchmark method, and that method's mode if it has one."""

    method: str
    mode: Mode | None


def measure_peers(benchmark: KernelBenchmark, requests: Sequence[PeerRequest]) -> list[dict[str, Any]]:
    """The side-file fields for each request. The benchmark must have made its inputs."""
    peers = benchmark.workloads(benchmark.peers())
    return [_measure(benchmark, peers, request.method, request.mode) for request in requests]


def _measure(
    benchmark: KernelBenchmark, peers: dict[str, Workload], method: str, mode: Mode | None
) -> dict[str, Any]:
    unsupported: dict[str, str] = {}

    def times(workloads: dict[str, Workload], **options: Any) -> dict[str, float]:
        assert mode is not None
        seconds = time_workloads(benchmark, workloads, mode, unsupported, **options).seconds
        return {name: rounded(value) for name, value in seconds.items()}

    def times_alone(workloads: dict[str, Workload]) -> dict[str, float]:
        """One at a time, which is how the series itself is timed."""
        return {name: value for item in workloads.items() for name, value in times(dict([item])).items()}

    fields: dict[str, Any] = {"unsupported_peers": unsupported}
    if mode is None:
        if method != "track_error":
            return {}  # written by hand, so there is no telling what a peer would run
        fields["peers"] = try_each(peers, lambda _, peer: benchmark.distance_from_exact(peer), unsupported)
    elif method.startswith("peakmem_"):
        fields["peers"] = try_each(peers, lambda _, peer: peak_bytes(peer.call(mode)), unsupported)
    elif method.startswith("time_wall_"):
        # In turn with ours, since a shared host's speed can halve from one second to the next.
        with contextlib.suppress(Exception):  # the kernel's own series reports its failure
            peers = peers | benchmark.workloads({_BESIDE_PEERS: benchmark.kernel()})
        fields["peers"] = times(peers, wall=True)
        fields["beside_peers"] = fields["peers"].pop(_BESIDE_PEERS, None)
        unsupported.pop(_BESIDE_PEERS, None)
    else:
        fields["peers"] = times_alone(peers)
        fields["limits"] = times_alone(benchmark.workloads(benchmark.limits()))
        fields["floor_seconds"] = times({}, floor=True)[FLOOR]
    return fields
