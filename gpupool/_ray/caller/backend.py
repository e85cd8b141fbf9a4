"""A Ray cluster as a pool's backend: which devices the pool gets, and how a worker is started on one."""

import collections
import contextlib
import math
import os
import socket
import sys
import uuid
import weakref
from pathlib import Path
from typing import Any

import ray
import torch

from gpupool import _ipython
from gpupool._code.introspect import script_file
from gpupool._distributed.store import serve_on
from gpupool._launch.backend import Backend
from gpupool._launch.devices import asks_for_free, label_of
from gpupool._launch.process import Notify
from gpupool._options import Options
from gpupool._protocol.messages import Setup
from gpupool._ray.caller.object_store import ObjectStore
from gpupool._ray.caller.process import RemoteProcess
from gpupool._ray.caller.reservation import Reservation
from gpupool._ray.caller.session import Session
from gpupool._serialize import encode
from gpupool._serialize.layout import ByReference

_SECONDS_TO_CLOSE = 5.0


def _count(nodes: list[dict[str, float]], resource: str) -> int:
    return sum(int(node.get(resource, 0)) for node in nodes)


class RayBackend(Backend):
    """It owns the pool's use of a Ray session, its reservations of devices, and its objects in Ray's store."""

    by_reference = ByReference.READ_ONLY

    def __init__(self, address: str | None, devices: Any, options: Options) -> None:
        if asks_for_free(devices):
            raise ValueError("devices='free' belongs to one machine. With 'cuda', Ray gives out GPUs that it has free")
        if devices is not None and (not isinstance(devices, str | torch.device) or str(devices) not in ("cuda", "cpu")):
            raise ValueError(f"Ray chooses the GPUs, so devices is 'cuda' or 'cpu', not {devices!r}. Use max_workers")
        # Workers have their node's variables, but Ray overwrites this one, there and here.
        self._environment = {name: os.environ[name] for name in ["PYTHONBREAKPOINT"] if name in os.environ}
        self._session = Session(address)
        self._preload = options.preload
        self._store = ObjectStore(self._session)
        self._folder_mark = f".gpupool-{uuid.uuid4().hex}"
        self._marks: set[Path] = set()
        self._processes: weakref.WeakSet[RemoteProcess] = weakref.WeakSet()
        try:
            self._reservations = self._reserve(None if devices is None else str(devices), options)
        except BaseException:
            self._session.close()
            raise

    def _reserve(self, kind: str | None, options: Options) -> list[Reservation]:
        """By rank. It also sets `devices` and `setups`, of which an actor fills in the rest for its own machine."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = _count(nodes, "GPU")
        size = options.gpus_per_worker
        if kind == "cuda" and not gpus:
            raise ValueError("devices asks for cuda, but the Ray cluster has no GPU. See `ray status`")
        # By rank, the pool's own numbers for the worker's GPUs.
        indices: list[range]
        if size > 1 or (gpus and kind != "cpu"):
            groups = gpus if size == 1 else sum(_count([node], "GPU") // size for node in nodes)
            if kind == "cpu" or not groups:
                where = "devices is 'cpu'" if kind == "cpu" else "no node of the Ray cluster has so many"
                raise ValueError(f"gpus_per_worker={size} needs {size} GPUs on one machine, and {where}")
            count = options.max_workers or groups * (options.workers_per_device or 1)
            indices = [range(rank % groups * size, (rank % groups + 1) * size) for rank in range(count)]
            reservations = self._reserve_gpus(indices)
        else:
            machines = max(1, len([node for node in nodes if node.get("CPU", 0) >= 1]))
            count = options.max_workers or machines * (options.workers_per_device or 1)
            indices = [range(0)] * count
            reservations = self._reserve_cpus(count, _count(nodes, "CPU"), machines)
        self.devices = list(map(label_of, indices))
        has_ipython = _ipython.shell() is not None
        self.setups = []
        for rank, own in enumerate(indices):
            first = own[0] if own else None
            setup = Setup(self._environment, list(sys.argv), rank, count, first, None, 0, script_file())
            self.setups.append(
                setup._replace(has_ipython=has_ipython, folder_mark=self._folder_mark, gpu_uuids=("",) * len(own))
            )
        return reservations

    def _reserve_gpus(self, indices: list[range]) -> list[Reservation]:
        """Ranks with the same GPUs share one reservation."""
        free = ray.available_resources().get("GPU", 0)
        by_indices = {
            own: Reservation(self._session, len(own), workers, per_node=0, fits=own.stop <= free, preload=self._preload)
            for own, workers in collections.Counter(indices).items()
        }
        return [by_indices[own] for own in indices]

    def _reserve_cpus(self, count: int, cpus: int, machines: int) -> list[Reservation]:
        if count > cpus:
            raise ValueError(
                f"{count} CPU workers need a CPU each, and the Ray cluster has {cpus}. Ask for fewer, or add nodes"
            )
        free = ray.available_resources().get("CPU", 0)
        per_node = math.ceil(count / machines)
        return [
            Reservation(self._session, 0, 1, per_node, fits=rank + 1 <= free, preload=self._preload)
            for rank in range(count)
        ]

    def launch(self, rank: int, notify: Notify) -> RemoteProcess:
        process = RemoteProcess(self._reservations[rank], self.setups[rank], self._store, notify)
        self._processes.add(process)
        return process

    def release(self, rank: int) -> None:
        """The next launch asks Ray for another."""
        self._reservations[rank].give_up()

    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        return self._store.pack(value)

    def mark_folder(self, folder: str) -> None:
        mark = Path(folder, self._folder_mark)
        self._marks.add(mark)
        mark.touch()

    def rendezvous(self, until: contextlib.ExitStack) -> tuple[str, int]:
        """On the one address that Ray uses."""
        with self._session.in_use():
            host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        kept = [serve_on(listener)]
        until.callback(kept.clear)
        return host, port

    def tidy(self) -> float | None:
        times = [process.channel.arena.tidy() for process in self._processes]
        return min(filter(None, times), default=None)

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()
        for process in list(self._processes):
            process.thread.join(_SECONDS_TO_CLOSE)
        for mark in list(self._marks):
            with contextlib.suppress(OSError):
                mark.unlink()
        self._store.close()
        self._session.close()
