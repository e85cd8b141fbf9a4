"""Where a pool's workers run. This is all that a pool on one machine and a pool on a cluster do not have in common."""

import abc
import contextlib
import functools
import os
import sys
import tempfile
from typing import Any

import torch

from gpupool import _ipython
from gpupool._code.introspect import script_file
from gpupool._launch import discovery
from gpupool._launch.cores import choose_cores
from gpupool._launch.devices import CPU, asks_for_free, place_workers, take_free
from gpupool._launch.free.reservations import Reservations
from gpupool._launch.launcher import Launcher
from gpupool._launch.process import Notify, Process
from gpupool._options import Options
from gpupool._os import machine
from gpupool._os.memory import Segment
from gpupool._protocol.messages import Setup
from gpupool._serialize import encode
from gpupool._serialize.layout import ByReference
from gpupool._shm import common_pages
from gpupool._shm.arena import Arena
from gpupool._warnings import warn


class Backend(abc.ABC):
    """What a pool needs from the place where its workers run: this machine, or a Ray cluster."""

    # By rank: each worker's first message, and the name of its device.
    setups: list[Setup]
    devices: list[str]
    by_reference: ByReference

    @abc.abstractmethod
    def launch(self, rank: int, notify: Notify) -> Process:
        """Start the worker of this rank, without waiting for it. Raises `OSError` if no worker can ever be started."""

    def check_ranks(self, count: int) -> None:
        """Raise unless `options(ranks=count)` can work here."""
        raise NotImplementedError(
            f"ranks={count} belongs to one machine, and this pool is on a cluster. For a group across nodes, use "
            "run_all(fn, process_group=True)."
        )

    def launch_in_group(self, setup: Setup, notify: Notify) -> Process:
        """As `launch`, for a process that takes a worker's place as a rank of a group."""
        raise NotImplementedError

    def release(self, rank: int) -> None:  # noqa: B027
        """No worker is on this rank's device for now, so let go of whatever keeps others off it."""

    def take_again(self, rank: int) -> str | None:
        """Before each launch: undo any `release`. Returns why that cannot be done yet, if it cannot."""
        return None

    @abc.abstractmethod
    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        """Copy the value's bytes to a place that the workers can reach. Any thread may ask."""

    def pack_later(self, value: encode.Unpacked, on_copied: Notify) -> encode.OutgoingPayload:
        """See `encode.pack_later`."""
        return self.pack(value)

    def mark_folder(self, folder: str) -> None:  # noqa: B027
        """Let workers on other machines tell whether they see this folder. Any thread may ask."""

    @abc.abstractmethod
    def rendezvous(self, until: contextlib.ExitStack) -> str | tuple[str, int]:
        """A fresh store for a `torch.distributed` group: a file's path, or a host and port. `until` removes it."""

    @abc.abstractmethod
    def tidy(self) -> float | None:
        """Give back idle memory. Returns when to call again, if ever."""

    @abc.abstractmethod
    def close(self) -> None: ...


class LocalBackend(Backend):
    """Workers on this machine. It owns their launcher, the shared memory for their arguments, and any reservations."""

    by_reference = ByReference.ALL

    def __init__(self, launcher: Launcher, devices: Any, options: Options) -> None:
        self._launcher = launcher
        self._arena = Arena(create=lambda size: common_pages.add(Segment.create(size)))
        self._reservations = Reservations() if asks_for_free(devices) else None
        try:
            self._place(devices, options)
        except BaseException:
            self.close()
            raise

    def _place(self, devices: Any, options: Options) -> None:
        """It sets `places`, `devices` and `setups`."""
        environment = self._launcher.environment
        find_gpus = functools.cache(functools.partial(discovery.find_gpus, self._launcher))
        if self._reservations is not None:
            devices = take_free(self._reservations, options, find_gpus)
        places = place_workers(devices, options, find_gpus)
        if devices is None and places[0] is CPU and discovery.has_unused_gpu(environment):
            warn(
                f"this machine has a GPU that torch cannot use ({find_gpus().why_none}), so gpupool will "
                "run on the CPU. Install a build of torch that suits the driver, or pass devices='cpu'."
            )
        count = len(places)
        pool_cores = machine.cores()
        share = max(1, pool_cores // count)
        threads = None if "OMP_NUM_THREADS" in environment else share
        max_pinned = machine.max_pinned_bytes(environment, count)
        self.places = places
        self.devices = [place.label for place in places]
        self.setups = [
            Setup(
                discovery.with_gpu_assigned(environment, place.entry),
                list(sys.argv),
                rank,
                count,
                place.gpu_index,
                threads,
                max_pinned,
                script_file(),
                has_ipython=_ipython.shell() is not None,
                gpu_uuids=tuple(gpu.identity.uuid for gpu in place.gpus),
                cores=cores,
                pool_cores=pool_cores,
                pinning_with=machine.workers_under_one_cap(environment, count),
            )
            for rank, (place, cores) in enumerate(zip(places, choose_cores(places, share), strict=True))
        ]

    def launch(self, rank: int, notify: Notify) -> Process:
        return self._launcher.launch(self.setups[rank].environment, notify)

    def check_ranks(self, count: int) -> None:
        if count > len(self.setups):
            raise ValueError(
                f"ranks={count} needs {count} workers at once, and this pool has {len(self.setups)}. "
                f"Ask for fewer, or make the pool with max_workers={count}: ranks can share a GPU, or the CPU."
            )
        if sys.platform == "win32":  # torch's builds for it lack libuv, without which a rank cannot join our store
            raise NotImplementedError(
                f"ranks={count} does not work on Windows. Use WSL2, or run_all(fn, process_group=True)."
            )
        if not torch.distributed.is_available():
            raise NotImplementedError(f"ranks={count} needs torch.distributed, which torch {torch.__version__} lacks")

    def launch_in_group(self, setup: Setup, notify: Notify) -> Process:
        return self._launcher.launch(setup.environment, notify)

    def release(self, rank: int) -> None:
        if self._reservations is not None:
            self._reservations.release(self.places[rank].gpus)

    def take_again(self, rank: int) -> str | None:
        return None if self._reservations is None else self._reservations.take_again(self.places[rank].gpus)

    def pack(self, value: encode.Unpacked) -> encode.OutgoingPayload:
        return encode.pack(value, self._arena)

    def pack_later(self, value: encode.Unpacked, on_copied: Notify) -> encode.OutgoingPayload:
        return encode.pack_later(value, self._arena, on_copied)

    def rendezvous(self, until: contextlib.ExitStack) -> str:
        """A file, because a `TCPStore` would listen on the network."""
        folder = until.enter_context(tempfile.TemporaryDirectory(prefix="gpupool-", ignore_cleanup_errors=True))
        return os.path.join(folder, "store")

    def tidy(self) -> float | None:
        return self._arena.tidy()

    def close(self) -> None:
        self._arena.close()
        self._launcher.close()
        if self._reservations is not None:
            self._reservations.close()
