"""The actor that holds one device of the cluster, and starts its workers. It never imports torch."""

import os
import socket
import traceback
from typing import Any

import ray

from gpupool._launch.launcher import Launcher
from gpupool._os import machine, platform, processes
from gpupool._protocol.messages import Setup
from gpupool._ray import wire
from gpupool._ray.node.module_server import ModuleServer
from gpupool._ray.node.relay import Relay
from gpupool._shm.lending import Bytes


def _interface_of(address: str) -> str | None:
    import psutil  # type: ignore[import-untyped,unused-ignore]  # Ray brings its own

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def _environment(has_gpu: bool) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop("OMP_NUM_THREADS", None)  # Ray has set it to the CPUs that we reserved
    if has_gpu:  # Ray can be told not to set it, and every actor would then take the node's first GPU
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(map(str, ray.get_gpu_ids())))
    else:
        environment["CUDA_VISIBLE_DEVICES"] = environment["HIP_VISIBLE_DEVICES"] = platform.NO_GPU
    # Gloo would go by the machine's name, which often stands for loopback.
    if interface := _interface_of(ray.util.get_node_ip_address()):
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    return environment


class DeviceActor:
    """It owns a launcher, a module server, and a `Relay` for each of the device's workers.

    Ray calls its methods on several threads at once.
    """

    def __init__(self, protocol: int, gpus: int, workers: int, per_node: int, preload: tuple[str, ...]) -> None:
        """`workers` are its own. Without a GPU, a node has about `per_node` in all."""
        if protocol != wire.PROTOCOL:
            raise RuntimeError(f"{socket.gethostname()} has another version of gpupool than the caller")
        self._node_id = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node_id)
        # The node's cores and pinned memory are divided among as many workers as it is likely to have.
        neighbours = workers * max(1, int(resources.get("GPU", 1)) // gpus) if gpus else per_node
        self._launcher = Launcher(_environment(has_gpu=gpus > 0))
        self._launcher.preload(preload, self._launcher.environment)
        self._threads = max(1, min(machine.cores(), int(resources.get("CPU", 1))) // neighbours)
        self._max_pinned = machine.max_pinned_bytes(self._launcher.environment, neighbours)
        self._relays: dict[int, Relay] = {}
        self._module_server = ModuleServer()

    def start(self, key: int, setup: Setup) -> str:
        """Start a worker. The other calls name the worker by `key`. Returns this node's address."""
        setup = setup._replace(
            environment=self._launcher.environment | setup.environment,
            threads=self._threads,
            max_pinned=self._max_pinned,
            module_server=(self._module_server.address, self._module_server.key, setup.rank),
        )
        relay = self._relays[key] = Relay(self._launcher, setup, self._node_id[:16], ray.get)
        self._module_server.by_rank[setup.rank] = relay.module_requests
        return str(ray.util.get_node_ip_address())

    def receive(self, key: int) -> tuple[wire.Report, list[Bytes]]:
        """Wait for the worker's next report."""
        report, arrays = self._relays[key].receive()
        if report.exit_status:
            del self._relays[key]
        return report, arrays

    def is_suspended(self, pid: int) -> bool:
        return processes.system.is_suspended(pid)

    def tell(self, key: int, method: str, *arguments: Any) -> Any:
        """Call one of a relay's other methods, unless its worker has ended."""
        relay = self._relays.get(key)
        if relay is None:
            return None
        try:
            return getattr(relay, method)(*arguments)
        except Exception:  # few answers are read, so this would leave the caller waiting for ever
            traceback.print_exc()
            relay.kill()
            return None
