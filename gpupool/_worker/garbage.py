"""Freeing what a worker's tasks have left behind: reference cycles, and the device's cache.

Python collects cycles by the number of objects, and one tensor of a gigabyte counts as one.
"""

import gc
import time

from gpupool._device.device import Device
from gpupool._os.memory import system
from gpupool._shm.arena import IDLE_SECONDS

# Asking how much memory is in use costs as much as a small task.
_SECONDS_BETWEEN_LOOKS = 0.1
_GROWTH_WORTH_COLLECTING = 64 << 20
# Collecting takes at most one part in this many of the time.
_SHARE_FOR_COLLECTING = 10


class Garbage:
    """Collects between tasks once memory has grown, and gives back the cache once the worker has long been idle."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # When `collect_if_grown` is next worth calling.
        self.next_look = 0.0
        self._used_after_collecting = self._used()
        # How much work the worker had done when it was last seen idle, and when to give back the cache, if at all.
        self._work_done = 0
        self._release_at: float | None = None

    def collect_if_grown(self) -> None:
        self.next_look = time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        if self._used() > self._used_after_collecting + _GROWTH_WORTH_COLLECTING:
            self._collect()

    def while_idle(self, now: float, work_done: int) -> float | None:
        """`work_done` grows with each task and batch. Returns when to call again, if ever."""
        if work_done != self._work_done:
            self._work_done = work_done
            self._release_at = max(now + IDLE_SECONDS, self.next_look)
        elif self._release_at is not None and now >= self._release_at:
            self._release_at = None
            self._collect()
            self._device.release_cache()
        return self._release_at

    def expect_more(self) -> None:
        """Something has been let go of outside any task."""
        self._release_at = self._release_at or max(time.perf_counter() + IDLE_SECONDS, self.next_look)

    def _collect(self) -> None:
        began = time.perf_counter()
        if gc.isenabled():  # or else the user has taken charge of it
            gc.collect()
        self._used_after_collecting = self._used()
        seconds = time.perf_counter() - began
        self.next_look = began + max(_SECONDS_BETWEEN_LOOKS, seconds * _SHARE_FOR_COLLECTING)

    def _used(self) -> int:
        return self._device.allocated_memory() + system.private_memory()
