"""Starts or joins a Ray cluster, and starts an actor on each of its cards."""

import contextlib
import importlib
import logging
import os
import secrets
import socket
import tempfile
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from perftrack.commands.sweep import card
from perftrack.errors import PerftrackError
from perftrack.project import archive

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@dataclass(frozen=True)
class Place:
    """One card of a node, or a whole node of a cluster that has no cards."""

    node: str
    host: str
    card: int | None
    cpus: float

    def __str__(self) -> str:
        return f"{self.host} ({self.node[:6]})" + ("" if self.card is None else f", card {self.card}")


class Cluster:
    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.has_gpus = bool(ray.cluster_resources().get("GPU"))
        for module in (archive, card):
            ray.cloudpickle.register_pickle_by_value(module)
        self._actor_class = ray.remote(card.Card)

    def places(self) -> list[Place]:
        """Those that exist now. Nodes may join and leave during a sweep."""
        found = []
        for node in filter(lambda node: node["Alive"], self.ray.nodes()):
            name, resources = (node["NodeID"], node["NodeManagerHostname"]), node["Resources"]
            if self.has_gpus:
                found += [Place(*name, index, 0) for index in range(int(resources.get("GPU", 0)))]
            elif resources.get("CPU"):
                # All of its CPUs: two measurements on one node would time each other.
                found.append(Place(*name, None, resources["CPU"]))
        return found

    def start_actor(self, place: Place) -> Any:
        strategies = importlib.import_module("ray.util.scheduling_strategies")
        return self._actor_class.options(
            num_gpus=int(self.has_gpus),
            num_cpus=place.cpus,
            scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(place.node, soft=False),
        ).remote()


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    """Without an address, a Ray of our own that ends with the context."""
    ray = import_ray(
        loopback=address is None or address.rpartition(":")[0].removeprefix("ray://") in _LOOPBACK_HOSTS
    )
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True))
        stack.callback(ray.shutdown)
        try:
            if address:
                _check_reachable(address)
                ray.init(address, **_QUIET)
            else:
                _start_local(ray, folder)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            action = f"join the Ray cluster at {address}" if address else "start Ray"
            raise PerftrackError(f"Cannot {action}: {error}") from error
        yield Cluster(ray)


def import_ray(loopback: bool) -> Any:
    """Ray reads these switches as it is imported, and its processes inherit them."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if loopback:
        # Despite its name this applies on Linux too. With it on, Ray finds the node's address by
        # routing to a public DNS server, and then listens on every interface.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise PerftrackError("A sweep needs Ray: install the package with its [sweep] extra.") from error


def disable_api_server() -> None:
    """Keep a Ray that this process starts from starting its API server, which has no switch.

    That server runs even with the dashboard and usage statistics off, and queries cloud metadata services.
    """
    importlib.import_module("ray._private.node").Node.start_api_server = lambda *args, **kwargs: None


def _check_reachable(address: str) -> None:
    """Raises if nothing listens there. Ray would keep trying for many minutes."""
    if address != "auto":
        parts = urllib.parse.urlsplit(address if "//" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("write the address as HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


def _start_local(ray: Any, folder: str) -> None:
    # A token, because other users of this machine can reach loopback too.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_enable_worker_prestart="0")  # otherwise Ray starts an idle process for every core
    disable_api_server()
    ray.init(
        "local",  # whatever RAY_ADDRESS says
        include_dashboard=False,
        resources={"TPU": 0},  # Ray would ask a metadata service about any that it found
        object_store_memory=2**30,
        _temp_dir=folder,
        **_QUIET,
    )
