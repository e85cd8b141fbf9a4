"""Fork safety: what happens to gpupool's descriptors and locks when user code forks, as a `DataLoader` does.

A child closes its copies of the descriptors, gets fresh locks, and leaves alone all that its parent still owns.
"""

import os
import threading
import weakref
from typing import Any, Protocol, TypeVar

from gpupool._os import finalizers, fork_marks, platform


class Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=Closable)

# Held from opening a descriptor until `close_in_forks` has seen it, so that no fork falls in between.
lock = threading.RLock()
# Changes at every fork: memory that was alive under an earlier number may be mapped in a child.
generation = 0
# The generation of the latest fork whose end cannot be seen.
last_unmarked = -1
# By generation, the mark of each other fork that has not been seen to end.
_marks: dict[int, fork_marks.Mark] = {}
# This process's id, without a system call. An object that remembers another one was inherited through a fork.
pid = os.getpid()
# For `on_death`: finalizers that would take memory from under a fork, and so are cancelled by one.
until_next_fork: finalizers.Pending = {}
_closed_in_forks: "weakref.WeakSet[Closable]" = weakref.WeakSet()


def close_in_forks(resource: _C) -> _C:
    """Have every fork close `resource`, so that none can keep its far end waiting."""
    _closed_in_forks.add(resource)
    return resource


def renew_lock_in_forks(namespace: dict[str, Any], name: str) -> None:
    """Give every fork a fresh lock as `namespace[name]`, since the thread that held the old one is not there."""
    kind = threading.Lock if isinstance(namespace[name], type(threading.Lock())) else threading.RLock
    platform.at_fork(after_in_child=lambda: namespace.update({name: kind()}))


def alive() -> list[int]:
    """The generations of the marked forks that may still read what they inherited, in order. Any thread may ask."""
    for fork, mark in _marks.copy().items():
        if mark.is_gone():
            _marks.pop(fork, None)
    return list(_marks)


def _before_fork() -> None:
    global generation, last_unmarked
    lock.acquire()
    mark = None
    try:
        alive()  # or the list would grow where nobody asks
        mark = fork_marks.attach()
    finally:
        if mark is None:
            last_unmarked = generation + 1
        else:
            _marks[generation + 1] = mark
        generation += 1
        until_next_fork.clear()


def _after_fork_in_parent() -> None:
    global generation
    try:
        if generation in _marks:  # within the lock, or another thread's fork would inherit it
            _marks[generation].leave_to_fork()
    finally:
        generation += 1
        lock.release()


def _after_fork_in_child() -> None:
    global generation, last_unmarked, lock, pid
    last_unmarked = generation  # what this process has inherited stays its parent's
    generation += 1
    _marks.clear()
    lock = threading.RLock()
    pid = os.getpid()
    for resource in list(_closed_in_forks):
        resource.close()


platform.at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
