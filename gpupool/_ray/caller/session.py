"""The Ray session that pools use. The last of them closes it, if the first opened it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
import ray.util.client
from ray.exceptions import GetTimeoutError

from gpupool._os import forks
from gpupool._warnings import warn

_SHUT_DOWN = "the pool's Ray session has been shut down"
_NO_CLIENT = "Ray Client cannot carry a pool: run the caller on a node of the cluster, with 'auto'"
_SECONDS_TO_LET_GO = 30.0


class _OpenedSession(NamedTuple):
    """A session that a pool opened, as opposed to the user."""

    # What `ray.init` was given.
    address: str | None
    identity: object


_lock = threading.RLock()
# The last one, and the pools that use it.
_opened: _OpenedSession | None = None
_users: set["Session"] = set()


class _ShutdownDelay:
    """Holds up a `ray.shutdown()` until a pool has noticed it and ended.

    Ray ends the process if another thread so much as drops a reference during a shutdown, and has no hook for one.
    But early on it empties its map of serialization contexts, so that is where this is kept.
    """

    def __init__(self, closed: threading.Event) -> None:
        self._closed = closed
        self._pid = forks.pid

    def __del__(self) -> None:
        if self._pid == forks.pid:
            self._closed.wait(_SECONDS_TO_LET_GO)


class Session:
    """One pool's use of this process's Ray session, which it opens if there is none."""

    def __init__(self, address: str | None) -> None:
        global _opened
        if address is not None and not isinstance(address, str):
            raise TypeError(f"address must be a cluster's, such as 'auto', not {address!r}. Give max_workers by name")
        if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://") or ray.util.client.ray.is_connected():
            raise ValueError(_NO_CLIENT)
        with _lock:
            is_new = not ray.is_initialized()
            if is_new:
                ray.init(address, include_dashboard=False)
            context = ray.get_runtime_context()
            # Ray makes a new node object for each session, and drops it early in a shutdown. Job and node ids would
            # do, but asking for them is slow, and starts a cluster if there is none.
            self._worker: Any = context.worker
            self._identity = self._worker.node
            if is_new:
                _opened = _OpenedSession(address, self._identity)
                _users.clear()
            ours = _opened if _opened is not None and _opened.identity is self._identity else None
            its_addresses = [None, "auto", context.gcs_address]
            if ours is not None:
                its_addresses.append(ours.address)
            if address not in its_addresses:
                warn(
                    f"a Ray session is open already, at {context.gcs_address}, so this pool uses it and not {address}."
                )
            if ours is not None:
                _users.add(self)
            self._closed = threading.Event()
            self._worker.serialization_context_map[self._closed] = _ShutdownDelay(self._closed)

    def is_current(self) -> bool:
        """False once the session has been shut down, even if another has been opened since."""
        return self._worker.node is self._identity

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around each call of Ray's, which after a shutdown would start a new cluster in silence."""
        if not self.is_current():
            raise ConnectionError(_SHUT_DOWN)
        try:
            yield
        except (SystemExit, Exception):  # a shutdown ends a wait with the first, and other calls with anything
            if self.is_current():
                raise
            raise ConnectionError(_SHUT_DOWN) from None

    def is_ready(self, reference: Any, timeout: float | None = 0) -> bool:
        """Whether the object is on this node, or arrives within `timeout` seconds."""
        with self.in_use():
            ready, _ = ray.wait([reference], timeout=timeout)
        return bool(ready)

    def get(self, reference: Any, timeout: float | None = None) -> Any:
        """Like `ray.get`, but it asks for the value only once that is on this node.

        While `ray.get` waits for an object from another node, it holds this process's one connection to the store.
        The thread of Ray's that tells where the object is may need that too, and both then stand still for a second.
        """
        if not self.is_ready(reference, timeout):
            raise GetTimeoutError(f"an object did not arrive in {timeout} s")
        with self.in_use():
            return ray.get(reference)

    def close(self) -> None:
        self._closed.set()
        self._worker.serialization_context_map.pop(self._closed, None)
        with _lock:
            if self in _users:
                _users.remove(self)
                if not _users and self.is_current():
                    ray.shutdown()
