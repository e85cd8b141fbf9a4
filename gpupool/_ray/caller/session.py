"""The Ray session that pools use. The last of them closes it, if the first opened it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import ray
import ray.util.client

from gpupool._os import forks
from gpupool._warnings import warn

_SHUT_DOWN = "the pool's Ray session has been shut down"
_NO_CLIENT = "Ray Client cannot carry a pool: run the caller on a node of the cluster, with 'auto'"
_SECONDS_TO_LET_GO = 30.0

_lock = threading.RLock()
# What we gave `ray.init`, what stands for the session that it made, and the pools that use that.
_opened: tuple[str | None, object] | None = None
_users: set["Session"] = set()


class _Brake:
    """Holds up a `ray.shutdown()` until a pool has noticed it and ended.

    Ray ends the process if another thread so much as drops a reference during a shutdown, and has no hook for one.
    But early on it empties its map of serialization contexts, so that is where this is kept.
    """

    def __init__(self, closed: threading.Event) -> None:
        self._closed, self._pid = closed, forks.pid

    def __del__(self) -> None:
        if self._pid == forks.pid:
            self._closed.wait(_SECONDS_TO_LET_GO)


class Session:
    def __init__(self, address: str | None) -> None:
        global _opened
        if address is not None and not isinstance(address, str):
            raise TypeError(f"address must be a cluster's, such as 'auto', not {address!r}. Give max_workers by name")
        if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://") or ray.util.client.ray.is_connected():
            raise ValueError(_NO_CLIENT)
        with _lock:
            if is_new := not ray.is_initialized():
                ray.init(address, include_dashboard=False)
            context = ray.get_runtime_context()
            # Ray makes a new node object for each session, and drops it early in a shutdown. Job and node ids would
            # do, but asking for them is slow, and starts a cluster if there is none.
            self._worker: Any = context.worker
            self._identity = self._worker.node
            if is_new:
                _opened = address, self._identity
                _users.clear()
            is_ours = _opened is not None and _opened[1] is self._identity
            if address not in (None, "auto", context.gcs_address, _opened[0] if _opened and is_ours else None):
                warn(
                    f"a Ray session is open already, at {context.gcs_address}, so this pool uses it and not {address}."
                )
            if is_ours:
                _users.add(self)
            self._closed = threading.Event()
            self._worker.serialization_context_map[self._closed] = _Brake(self._closed)

    def is_current(self) -> bool:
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

    def close(self) -> None:
        self._closed.set()
        self._worker.serialization_context_map.pop(self._closed, None)
        with _lock:
            if self in _users:
                _users.remove(self)
                if not _users and self.is_current():
                    ray.shutdown()
