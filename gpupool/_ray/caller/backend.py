"""A Ray cluster as a pool's site."""

import contextlib
import math
import socket
import sys
import weakref
from typing import Any

import ray
import torch

from gpupool._launch.backend import Backend
from gpupool._launch.process import Notify
from gpupool._options import Options
from gpupool._protocol.messages import Setup
from gpupool._ray.caller.object_store import Store
from gpupool._ray.caller.process import RemoteProcess
from gpupool._ray.caller.reservation import Reservation
from gpupool._ray.caller.session import Session
from gpupool._serialize import encode
from gpupool._serialize.layout import ByReference

_SECONDS_TO_CLOSE = 5.0


def _count(nodes: list[dict[str, float]], resource: str) -> int:
    return sum(int(node.get(resource, 0)) for node in nodes)


class RayBackend(Backend):
    by_reference = ByReference.READ_ONLY

    def __init__(self, address: str | None, devices: Any, options: Options) -> None:
        if devices is not None and (not isinstance(devices, str | torch.device) or str(devices) not in ("cuda", "cpu")):
            raise ValueError(f"Ray chooses the GPUs, so devices is 'cuda' or 'cpu', not {devices!r}. Use max_workers")
        self._session = Session(address)
        self._store = Store(self._session)
        self._processes: weakref.WeakSet[RemoteProcess] = weakref.WeakSet()
        try:
            self._hosts = self._reserve(None if devices is None else str(devices), options)
        except BaseException:
            self._session.close()
            raise

    def _reserve(self, kind: str | None, options: Options) -> list[Reservation]:
        """By rank. The host fills in the rest of each setup, for its own machine."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus, cpus, free = _count(nodes, "GPU"), _count(nodes, "CPU"), ray.available_resources()
        if kind == "cuda" and not gpus:
            raise ValueError("devices asks for cuda, but the Ray cluster has no GPU. See `ray status`")
        indices: list[int | None]
        if gpus and kind != "cpu":
            count = options.max_workers or gpus * (options.workers_per_device or 1)
            indices = [rank % gpus for rank in range(count)]
            each = [
                Reservation(self._session, "GPU", indices.count(index), 0, fits=index + 1 <= free.get("GPU", 0))
                for index in range(min(gpus, count))
            ]
            hosts = [each[rank % gpus] for rank in range(count)]
        else:
            machines = max(1, sum(node.get("CPU", 0) >= 1 for node in nodes))
            count = options.max_workers or machines * (options.workers_per_device or 1)
            if count > cpus:
                raise ValueError(
                    f"{count} CPU workers need a CPU each, and the Ray cluster has {cpus}. Ask for fewer, or add nodes"
                )
            indices = [None] * count
            hosts = [
                Reservation(self._session, "CPU", 1, math.ceil(count / machines), fits=rank + 1 <= free.get("CPU", 0))
                for rank in range(count)
            ]
        self.devices = ["cpu" if index is None else f"cuda:{index}" for index in indices]
        self.setups = [Setup({}, list(sys.argv), rank, count, index, None, 0) for rank, index in enumerate(indices)]
        return hosts

    def launch(self, rank: int, notify: Notify) -> RemoteProcess:
        self._processes.add(process := RemoteProcess(self._hosts[rank], self.setups[rank], self._store, notify))
        return process

    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        return self._store.pack(value)

    def rendezvous(self, until: contextlib.ExitStack) -> tuple[str, int]:
        """On the one address that Ray uses. Left to itself, a `TCPStore` listens on all."""
        with self._session.in_use():
            host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, stores = listener.getsockname()[1], torch.distributed
        kept = [stores.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())]  # type: ignore[attr-defined]
        until.callback(kept.clear)
        return host, port

    def tidy(self) -> float | None:
        return min(filter(None, [process.channel.arena.tidy() for process in self._processes]), default=None)

    def close(self) -> None:
        for host in self._hosts:
            host.close()
        for process in list(self._processes):
            process.listener.join(_SECONDS_TO_CLOSE)
        self._store.close()
        self._session.close()
