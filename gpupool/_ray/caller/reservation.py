"""One device of the cluster, held by a host actor. Ray says where."""

import contextlib
import threading
from typing import Any

import ray

from gpupool._ray import wire
from gpupool._ray.caller.session import Session
from gpupool._ray.node.actor import DeviceActor

# For each worker, one thread waits for news. The others fetch arguments side by side, and carry requests.
_THREADS_PER_WORKER = 8
# How long a host gets to start before we ask whether there is room. Ray does not say who holds what, so a host
# that is slow to start on the last free device looks like one that has none.
_SECONDS_UNTIL_ASKING, _SECONDS_IF_IT_FITS = 5.0, 30.0


class Reservation:
    def __init__(self, session: Session, resource: str, workers: int, per_node: int, fits: bool) -> None:
        """`resource` is "GPU" or "CPU", and `fits` says whether one seems to be free."""
        self.session, self._resource = session, resource
        self._arguments = wire.PROTOCOL, resource == "GPU", workers, per_node
        self._threads = workers * _THREADS_PER_WORKER
        self.patience = _SECONDS_IF_IT_FITS if fits else _SECONDS_UNTIL_ASKING
        # The last actor known to have started.
        self.placed: Any = None
        self._actor: Any = None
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
                actor, self._actor, self.placed = self._actor, None, None
                self.patience = _SECONDS_UNTIL_ASKING
                with contextlib.suppress(Exception), self.session.in_use():  # the cluster may have gone
                    ray.kill(actor)

    def close(self) -> None:
        self.give_up()

    def shortage(self) -> str | None:
        with self.session.in_use():
            if ray.available_resources().get(self._resource, 0) >= 1:
                return None
            total = ray.cluster_resources().get(self._resource, 0)
        return (
            f"a {self._resource}: the Ray cluster has {total:g}, and none is free. It will start when there is room, "
            "and meanwhile any other workers go on. See `ray status`."
        )
