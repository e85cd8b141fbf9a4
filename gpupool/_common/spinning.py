"""Looking for a moment before going to sleep. Waking a sleeping core costs the waker more than a small message does."""

import functools
import os
import time
from collections.abc import Callable
from typing import TypeVar

from gpupool._common import machine

_T = TypeVar("_T")
_FEWEST_CORES = 4


@functools.cache
def _has_cores_to_spare() -> bool:
    """Under a container's quota, looking would use up the time that it is meant to save."""
    return machine.cores() == len(os.sched_getaffinity(0)) >= _FEWEST_CORES


def spin(look: Callable[[int], list[_T]], seconds: float) -> list[_T]:
    """The first thing that `look(0)` finds within `seconds`, or nothing. Any process that wants the core gets it."""
    if _has_cores_to_spare():
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            if found := look(0):
                return found
            os.sched_yield()
    return []
