"""`batched`, in the process that owns the pool: it opens the doors and tells the workers, and carries no request."""

import functools
import secrets
from collections.abc import Callable
from typing import Any

from gpupool._code.caller.encoder import Call, MapEncoder
from gpupool._features.batched import handshake, predictor
from gpupool._features.batched.client import Directory
from gpupool._features.batched.predictor import Predictor
from gpupool._os.ipc import Listener
from gpupool._pool.pool import Pool
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Serve


class Service:
    """The supervisor's, once it has been handed over."""

    def __init__(self, call: Call, workers: int, max_size: int, timeout: float, to_device: bool) -> None:
        self.key = secrets.token_bytes(handshake.SIZE)
        self._call, self._settings = call, (max_size, timeout, to_device)
        self.doors = {rank: Listener() for rank in range(workers)}
        self.owner: Listener | None = Listener()

    def introduce_to(self, link: WorkerHandle) -> None:
        door = self.doors[link.rank]
        run = link.describe(self._call)
        message = Serve(-1, door.address, self.key, self._call.origin.name, *self._settings, run)
        assert isinstance(link.channel, Channel)
        link.channel.put_with_descriptor(message, door)

    def withdraw_from(self, rank: int) -> None:
        if door := self.doors.pop(rank, None):
            door.shut()

    def close_to_others(self) -> None:
        """The pool's own tasks, which shutdown waits for, may go on calling."""
        self.owner = None

    def end(self) -> None:
        predictor.closers.pop(self.key, None)
        for rank in list(self.doors):
            self.withdraw_from(rank)
        self.close_to_others()
        del self._call


def batched(executor: object, pool: Pool, function: Callable[..., Any], max_size: int, timeout: float) -> Predictor:
    pool.check_open()
    encoder = MapEncoder(pool.encoder, function, {})
    encoder.warn()
    supervisor = pool.supervisor
    devices = tuple(slot.device for slot in supervisor.scheduler.slots)
    service = Service(encoder.call, len(devices), max_size, timeout, pool.encoder.to_device)
    addresses = tuple(door.address for door in service.doors.values())
    assert service.owner is not None
    directory = Directory(
        encoder.call.origin.name, service.key, addresses, devices, service.owner.address, pool.retries, max_size
    )
    predictor.closers[service.key] = functools.partial(
        supervisor.mailbox.ask, functools.partial(supervisor.end_service, service.key)
    )
    if not supervisor.mailbox.post(functools.partial(supervisor.start_service, service)):
        service.end()
    return Predictor(directory, executor)
