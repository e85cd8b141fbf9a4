"""What `batched` returns: a callable that any process can hold."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from gpupool._features.batched.client import Client
from gpupool._features.batched.directory import Directory, closed_error
from gpupool._os import ctrl_c, deadlocks, forks, platform


class LocalService(NamedTuple):
    """A batched function that this very process serves, as one of its workers."""

    rank: int
    # Runs a call of the current task at once, given its args and kwargs. Between tasks it returns None.
    call: Callable[[tuple[Any, ...], dict[str, Any]], "Future[Any] | None"]


# In a worker, by key.
served_here: dict[bytes, LocalService] = {}
# In the process that owns the pool, by key: what ends the service.
closers: dict[bytes, Callable[[], None]] = {}
# By key. They outlive their handles, since a task gets a new copy of its handle with every call.
_clients: dict[bytes, Client] = {}
_lock = threading.RLock()
forks.renew_lock_in_forks(globals(), "_lock")
platform.at_fork(after_in_child=_clients.clear)
platform.at_fork(after_in_child=closers.clear)


def _forget_client(key: bytes) -> None:
    with _lock:
        _clients.pop(key, None)


class Predictor:
    """Calls a function on a pool's workers, in batches with whatever other calls are waiting."""

    def __init__(self, directory: Directory, executor: object = None) -> None:
        """Holding `executor` keeps its pool open."""
        self._directory = directory
        self._executor = executor
        self._closed = False

    @property
    def _addresses(self) -> tuple[bytes, ...]:
        return self._directory.addresses

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        client = _clients.get(self._directory.key)
        if client is not None and client.thread is threading.current_thread():
            raise RuntimeError("a done-callback of a batched call cannot wait for another call: use .submit in it")
        deadlocks.check_thread()
        future = self._send(args, kwargs, will_wait=True)
        try:
            if (error := future.exception()) is not None:
                raise error
            return future.result()
        finally:
            del future  # the traceback would otherwise hold the future that holds the exception

    def submit(self, *args: Any, **kwargs: Any) -> "Future[Any]":
        """The arguments are copied before this returns."""
        return self._send(args, kwargs, will_wait=False)

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any], will_wait: bool) -> "Future[Any]":
        key = self._directory.key
        if self._closed:
            raise closed_error(self._directory.name)
        if not args and not kwargs:
            raise TypeError(f"a call of batched({self._directory.name}) needs an argument to stack")
        own_rank = None
        if local := served_here.get(key):
            if (future := local.call(args, kwargs)) is not None:
                return future
            own_rank = local.rank
        client = _clients.get(key) or self._start_client(own_rank)
        return client.submit(args, kwargs, will_wait)

    def _start_client(self, own_rank: int | None) -> Client:
        key = self._directory.key
        with _lock:
            client = _clients.get(key)
            if client is None:
                ctrl_c.survive_finalizers()
                client = Client(self._directory, own_rank, lambda: _forget_client(key))
                client.thread.start()  # first, so that Ctrl-C cannot leave later calls a client that has no thread
                _clients[key] = client
        return client

    def close(self) -> None:
        """In the process that owns the pool, end the service for everyone. Elsewhere, end this process's use."""
        self._closed = True
        self._executor = None
        if closer := closers.get(self._directory.key):
            closer()
        if client := _clients.get(self._directory.key):
            client.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self._directory,)

    def __repr__(self) -> str:
        return f"<gpupool batched({self._directory.name})>"
