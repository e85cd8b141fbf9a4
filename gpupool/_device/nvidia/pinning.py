"""Pinning (page-locking) shared memory, which lets the GPU copy it without the host's help."""

import ctypes

from gpupool._device.nvidia import driver
from gpupool._errors import GPUPoolError
from gpupool._os import machine
from gpupool._os.memory import Segment
from gpupool._shm import parallel_copy

_REGISTER_DEVICE_MAP = 2


class PinnedSegments:
    """The segments that this worker has pinned, up to a cap on their bytes.

    It keeps each one mapped until it is unpinned. Otherwise the driver would go on copying the old
    pages for whatever is next mapped at that address.
    """

    def __init__(self, cap: int, workers: int = 1) -> None:
        """That many `workers` divide the cost of each common segment."""
        self._room = cap
        self._workers = workers
        self._pinned: set[Segment] = set()
        self._refused: set[Segment] = set()

    def __contains__(self, segment: Segment) -> bool:
        return segment in self._pinned

    def _cost(self, segment: Segment) -> int:
        return segment.size // self._workers if segment.is_common else segment.size

    def pin(self, segment: Segment) -> bool:
        """Returns whether it is pinned."""
        if segment not in self._pinned and self._cost(segment) <= self._room and segment not in self._refused:
            self._register(segment, flags=0)
        return segment in self._pinned

    def map_to_device(self, segment: Segment) -> int:
        """The address at which kernels see `segment`. There is no slower way, so the cap does not apply."""
        address = ctypes.c_void_p()
        code = 0 if segment in self._pinned else self._register(segment, flags=_REGISTER_DEVICE_MAP)
        if not code:
            code = driver.load().cuMemHostGetDevicePointer_v2(ctypes.byref(address), segment.address, 0)
        if code:
            raise GPUPoolError(
                f"share(..., writable=True) needs its {machine.size_in_words(segment.size)} pinned and mapped "
                f"into the GPU, and the driver will not (error {code}). Share less, or share it read-only."
            )
        return address.value or 0

    def _register(self, segment: Segment, flags: int) -> int:
        """Returns the driver's error code."""
        parallel_copy.finish([(segment.populate, segment.size)])
        self._pinned.add(segment)  # first, in case the task is interrupted just here
        self._room -= self._cost(segment)
        code: int = driver.load().cuMemHostRegister_v2(segment.address, segment.size, flags)
        if code:
            self._forget(segment)
            self._refused.add(segment)
        return code

    def unpin(self, segment: Segment) -> None:
        self._refused.discard(segment)
        if segment in self._pinned and driver.load().cuMemHostUnregister(segment.address) == 0:
            self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        self._pinned.remove(segment)
        self._room += self._cost(segment)
