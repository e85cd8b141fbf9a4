"""Polling for a moment before going to sleep. Waking a sleeping core costs the waker more than a small message does.

Each module that polls decides for how long: `_features/batched/client.py` does for a batched call's answer.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from gpupool._os import machine, platform

_T = TypeVar("_T")
_MIN_CORES = 4
_SHORTEST_SELECT = 0.001


@functools.cache
def _has_cores_to_spare() -> bool:
    """Under a container's quota, polling would use up the time that it is meant to save."""
    if sys.platform != "linux" or platform.PORTABLE:
        return False
    return machine.cores() == len(os.sched_getaffinity(0)) >= _MIN_CORES


def busy_wait(poll: Callable[[float], _T], seconds: float) -> _T | None:
    """The first true value that `poll(0)` returns within `seconds`, or None. It yields the core between polls.

    Where there are no cores to spare it returns None at once.
    """
    if sys.platform == "linux" and _has_cores_to_spare():
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            if found := poll(0):
                return found
            os.sched_yield()
    return None


def select_precisely(select: Callable[[float], list[_T]], timeout: float) -> list[_T]:
    """`select(timeout)`, also for less than the whole milliseconds that systems wait in."""
    if not 0 < timeout < _SHORTEST_SELECT:
        return select(timeout)
    if ready := select(0):
        return ready
    time.sleep(timeout)
    return select(0)
