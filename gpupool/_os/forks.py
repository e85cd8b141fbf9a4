"""What a fork of this process (a `DataLoader`, say) must let go of, and what it must not disturb."""

import os
import threading
import weakref
from typing import Any, Protocol, TypeVar

from gpupool._os import platform


class Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=Closable)

# Held from opening a descriptor until `close_in_forks` has seen it, so that no fork falls in between.
lock = threading.RLock()
# Changes at every fork: memory that was alive under an earlier number may be mapped in a child.
generation = 0
pid = os.getpid()
_private: "weakref.WeakSet[Closable]" = weakref.WeakSet()


def close_in_forks(resource: _C) -> _C:
    """Have every fork close `resource`, so that none can keep its far end waiting."""
    _private.add(resource)
    return resource


def renew_lock_in_forks(holder: dict[str, Any], name: str) -> None:
    """Give every fork a fresh lock under `name`, since the thread that held the old one is not there."""
    kind = threading.Lock if isinstance(holder[name], type(threading.Lock())) else threading.RLock
    platform.at_fork(after_in_child=lambda: holder.update({name: kind()}))


def _before() -> None:
    global generation
    lock.acquire()
    generation += 1


def _in_parent() -> None:
    global generation
    generation += 1
    lock.release()


def _in_child() -> None:
    global lock, pid
    lock, pid = threading.RLock(), os.getpid()
    for resource in list(_private):
        resource.close()


platform.at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
