"""The Ray session that pools use. The last of them closes it, if the first opened it."""

import threading

import ray

from gpupool._parent import notices

_lock = threading.RLock()
# What we gave `ray.init`, the session that it made, and the pools that use that.
_opened: tuple[str | None, object] | None = None
_users: set["Session"] = set()


def _identity() -> object:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


class Session:
    def __init__(self, address: str | None) -> None:
        global _opened
        if address is not None and not isinstance(address, str):
            raise TypeError(f"address must be a cluster's, such as 'auto', not {address!r}. Give max_workers by name")
        if address is not None and address.startswith("ray://"):
            raise ValueError("Ray Client cannot carry a pool: run the caller on a node of the cluster, with 'auto'")
        with _lock:
            if not ray.is_initialized():
                ray.init(address, include_dashboard=False)
                _opened = address, _identity()
                _users.clear()
            elif address not in (None, "auto", in_use := ray.get_runtime_context().gcs_address, _opened and _opened[0]):
                notices.warn(f"a Ray session is open already, at {in_use}, so this pool uses it and not {address}.")
            self._identity = _identity()
            if _opened is not None and _opened[1] == self._identity:
                _users.add(self)

    def check(self) -> None:
        """Before each call of Ray's, which would otherwise start a new cluster in silence."""
        if not ray.is_initialized():
            raise ConnectionError("its Ray session has been shut down")

    def is_current(self) -> bool:
        return _identity() == self._identity

    def close(self) -> None:
        with _lock:
            if self in _users:
                _users.remove(self)
                if not _users and self.is_current():
                    ray.shutdown()
