"""`batched`, in the process that owns the pool: it makes listeners and tells the workers, and carries no request."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

from gpupool._code.caller.encoder import Call, MapEncoder
from gpupool._features.batched import handshake, predictor
from gpupool._features.batched.directory import Directory
from gpupool._features.batched.messages import EndService, Serve
from gpupool._features.batched.predictor import Predictor
from gpupool._os.ipc import Listener
from gpupool._pool.pool import Pool
from gpupool._pool.supervisor import Hooks, Supervisor
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.channel import Channel


class Service(Hooks):
    """One batched function, which every worker of the pool serves. Once it is made, only the supervisor uses it."""

    has_clients = True

    def __init__(self, supervisor: Supervisor, call: Call, max_size: int, timeout: float, to_device: bool) -> None:
        self.key = secrets.token_bytes(handshake.SIZE)
        self._supervisor = supervisor
        self._call = call
        self._settings = max_size, timeout, to_device
        # Where clients connect to each rank. They outlive its workers, so a replacement has the same address.
        self.listeners = {slot.rank: Listener() for slot in supervisor.scheduler.slots}
        # Nobody accepts here. Clients outside the pool keep a connection waiting, to learn when it closes.
        self.owner: Listener | None = Listener()

    def start(self) -> None:
        dispatcher = self._supervisor.dispatcher
        if dispatcher.closing or dispatcher.broken:
            self.release()
        else:
            self._supervisor.add_hooks(self)

    def stop(self) -> None:
        if self._supervisor.remove_hooks(self):
            self.on_close()

    def on_worker_start(self, worker: WorkerHandle) -> None:
        listener = self.listeners[worker.rank]
        run = worker.describe(self._call)
        serves_clients = not worker.lifecycle.slot.is_reserved
        message = Serve(-1, listener.address, self.key, self._call.origin.name, *self._settings, serves_clients, run)
        assert isinstance(worker.channel, Channel)
        worker.channel.put_with_descriptor(message, listener)

    def on_out_of_service(self, rank: int) -> None:
        if listener := self.listeners.pop(rank, None):
            listener.shut()

    def on_shutdown(self) -> None:
        """Refuse other clients. The pool's own tasks, which shutdown waits for, may go on calling."""
        self.owner = None

    def on_close(self) -> None:
        self._supervisor.broadcast(EndService(self.key))
        self.release()

    def release(self) -> None:
        predictor.closers.pop(self.key, None)
        for rank in list(self.listeners):
            self.on_out_of_service(rank)
        self.owner = None
        del self._call


def batched(executor: object, pool: Pool, function: Callable[..., Any], max_size: int, timeout: float) -> Predictor:
    pool.check_open()
    encoder = MapEncoder(pool.encoder, function, {})
    encoder.warn()
    supervisor = pool.supervisor
    devices = tuple(slot.device for slot in supervisor.scheduler.slots)
    service = Service(supervisor, encoder.call, max_size, timeout, pool.encoder.moves_arguments)
    addresses = tuple(listener.address for listener in service.listeners.values())
    assert service.owner is not None
    directory = Directory(
        encoder.call.origin.name, service.key, addresses, devices, service.owner.address, pool.retries, max_size
    )
    predictor.closers[service.key] = functools.partial(supervisor.mailbox.ask, service.stop)
    if not supervisor.mailbox.post(service.start):
        service.release()
    return Predictor(directory, executor)
