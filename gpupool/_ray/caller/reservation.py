"""One device of the cluster, held by an actor. Ray chooses which."""

import contextlib
import threading
from typing import Any

import ray

from gpupool._ray import wire
from gpupool._ray.caller.session import Session
from gpupool._ray.node.actor import DeviceActor

# For each worker, one thread waits for the next report. The others fetch arguments side by side, and carry requests.
_THREADS_PER_WORKER = 8
# How long an actor gets to start before we ask whether there is room. Ray does not say who holds what, so an actor
# that is slow to start on the last free device looks like one that has none.
_SECONDS_UNTIL_ASKING = 5.0
_SECONDS_IF_IT_FITS = 30.0


class Reservation:
    """A pool's claim to one CPU, or to the GPUs of one worker.

    It owns the actor that holds it, and replaces one that has been given up. The device's workers all share it, from
    any thread.
    """

    def __init__(
        self, session: Session, gpus: int, workers: int, per_node: int, fits: bool, preload: tuple[str, ...]
    ) -> None:
        """Without `gpus` it claims a CPU. `fits` says whether there seems to be room. `DeviceActor` has the rest."""
        self.session = session
        self._gpus = gpus
        self._arguments = wire.PROTOCOL, gpus, workers, per_node, preload
        self._threads = workers * _THREADS_PER_WORKER
        self.seconds_until_asking = _SECONDS_IF_IT_FITS if fits else _SECONDS_UNTIL_ASKING
        self._actor: Any = None
        # The last actor known to have started.
        self.started_actor: Any = None
        self._lock = threading.Lock()

    def actor(self) -> Any:
        """A new one, if the last has been given up. It may wait in Ray's queue."""
        with self._lock, self.session.in_use():
            if self._actor is None:
                self._actor = self._create()
            return self._actor

    def _create(self) -> Any:
        options: dict[str, Any] = {"num_gpus": self._gpus, "num_cpus": 0} if self._gpus else {"num_cpus": 1}
        options |= {"scheduling_strategy": "SPREAD", "max_concurrency": self._threads, "max_restarts": 0}
        return ray.remote(DeviceActor).options(**options).remote(*self._arguments)

    def give_up(self, actor: Any = None) -> None:
        """End `actor`, or whichever there is, and with it its workers."""
        with self._lock:
            if self._actor is not None and (actor is None or actor is self._actor):
                actor = self._actor
                self._actor = None
                self.started_actor = None
                self.seconds_until_asking = _SECONDS_UNTIL_ASKING
                with contextlib.suppress(Exception), self.session.in_use():  # the cluster may have gone
                    ray.kill(actor)

    def close(self) -> None:
        self.give_up()

    def shortage(self) -> str | None:
        """If no such device is free: the end of a sentence that begins "The worker is waiting for"."""
        resource = "GPU" if self._gpus else "CPU"
        with self.session.in_use():
            free = ray.available_resources().get(resource, 0)
            total = ray.cluster_resources().get(resource, 0)
        if self._gpus > 1:  # even where enough are free, they may be on different nodes
            shortage = f"{self._gpus} GPUs on one node: the Ray cluster has {total:g}, with {free:g} free"
        elif free < 1:
            shortage = f"a {resource}: the Ray cluster has {total:g}, and none is free"
        else:
            return None
        return f"{shortage}. It will start when there is room, and meanwhile any other workers go on. See `ray status`."
