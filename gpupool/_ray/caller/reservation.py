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
    """A pool's claim to one GPU or CPU. It owns the actor that holds it, and replaces one that has been given up.

    The device's workers all share it, from any thread.
    """

    def __init__(
        self, session: Session, resource: str, workers: int, per_node: int, fits: bool, preload: tuple[str, ...]
    ) -> None:
        """`resource` is "GPU" or "CPU", and `fits` says whether one seems to be free. `DeviceActor` has the rest."""
        self.session = session
        self._resource = resource
        has_gpu = resource == "GPU"
        self._arguments = wire.PROTOCOL, has_gpu, workers, per_node, preload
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
        options: dict[str, Any] = {"num_gpus": 1, "num_cpus": 0} if self._resource == "GPU" else {"num_cpus": 1}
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
        with self.session.in_use():
            if ray.available_resources().get(self._resource, 0) >= 1:
                return None
            total = ray.cluster_resources().get(self._resource, 0)
        return (
            f"a {self._resource}: the Ray cluster has {total:g}, and none is free. It will start when there is room, "
            "and meanwhile any other workers go on. See `ray status`."
        )
