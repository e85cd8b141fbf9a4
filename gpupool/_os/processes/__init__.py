"""Finding the processes that descend from a worker, telling when each started, and ending them.

`system` is the module that lists them here: `linux` or `others`. Both have the same functions:

    clock, PRECISION        the clock of `Listed.birth`, and how far a birth may be from the truth
    keep_track              in a new worker, so that its orphans can be found
    may_have_descendants    False spares a listing
    recent_ids              has the id of each descendant that has just started, and of none that is about to
    list_all, command       the processes, and one's command line
    is_suspended            as by SIGSTOP, which tells a frozen worker from one that is only slow
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from gpupool._os.processes.base import Listed

if sys.platform == "linux":
    from gpupool._os.processes import linux as system
else:
    from gpupool._os.processes import others as system

__all__ = ["Listed", "system"]

# A killed process may be stuck in a driver, or on a lost disk.
_SECONDS_TO_DIE = 1.0
_SECONDS_BETWEEN_LOOKS = 0.002

# By id: the workers and fork servers that this process has started. Each has an owner that ends it.
launched: "weakref.WeakValueDictionary[int, subprocess.Popen[bytes]]" = weakref.WeakValueDictionary()


class Moment(NamedTuple):
    """A time of `time.perf_counter`, with the `recent_ids` by which to place the births that are too close to it."""

    time: float
    earlier_ids: Container[int]

    @classmethod
    def now(cls) -> "Moment":
        return cls(time.perf_counter(), system.recent_ids())

    def is_before(self, process: Listed) -> bool:
        gap = process.birth - system.clock() + time.perf_counter() - self.time
        return gap > 0 if abs(gap) > system.PRECISION else process.pid not in self.earlier_ids


def with_descendants(roots: Iterable[Listed], among: Iterable[Listed]) -> list[Listed]:
    """Parents come before their children."""
    children: dict[int, list[Listed]] = {}
    for process in among:
        children.setdefault(process.parent, []).append(process)
    found = list(roots)
    for process in found:
        found += children.pop(process.pid, ())
    return list(dict.fromkeys(found))


def family(worker: int) -> list[Listed]:
    """A worker's descendants, with the orphans that are still in its session, and theirs."""
    others = [process for process in system.list_all() if process.pid != worker]
    return with_descendants((process for process in others if worker in (process.parent, process.session)), others)


def terminate(found: Iterable[Listed]) -> None:
    """Ask them to end. Windows has no way to ask, and kills them."""
    for process in found:
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGTERM)


def kill_all(find: Callable[[], list[Listed]]) -> list[Listed]:
    """Kill what `find` gives, until all that it gives is dead, since a process may start another as it is killed.

    Returns what it gave last.
    """
    deadline = time.perf_counter() + _SECONDS_TO_DIE
    while True:
        found = find()
        killed = [process for process in found if not process.is_zombie and kill(process)]
        if not killed or time.perf_counter() > deadline:
            return found
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def kill(process: Listed) -> bool:
    """Returns False if it has gone, or is another user's."""
    try:
        os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    except OSError:
        return False
    return True


def collect(found: Iterable[Listed]) -> None:
    """Remove the zombies among them that are this process's children."""
    if sys.platform != "win32":
        for process in found:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


@contextlib.contextmanager
def deaths_unheard() -> Iterator[None]:
    """For the main thread. A handler of SIGCHLD may raise when a child is killed, as a `DataLoader`'s does."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and callable(signal.getsignal(signal.SIGCHLD)):
            stack.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        yield
