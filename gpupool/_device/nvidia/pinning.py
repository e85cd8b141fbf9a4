"""Page-locking shared memory."""

import ctypes

from gpupool._device.nvidia import driver
from gpupool._errors import GPUPoolError
from gpupool._os import machine
from gpupool._os.memory import Segment
from gpupool._shm import parallel_copy

_DEVICE_MAP = 2


class PageLocks:
    """The segments that this worker has page-locked, up to a cap.

    It keeps each one mapped until it is unlocked. Otherwise the driver would go on copying the old
    pages for whatever is next mapped at that address.
    """

    def __init__(self, cap: int) -> None:
        self._room = cap
        self._locked: set[Segment] = set()
        self._refused: set[Segment] = set()

    def lock(self, segment: Segment) -> bool:
        if segment not in self._locked and segment.size <= self._room and segment not in self._refused:
            self._register(segment, flags=0)
        return segment in self._locked

    def map_to_device(self, segment: Segment) -> int:
        """The address at which kernels see `segment`. There is no slower way, so the cap does not apply."""
        address = ctypes.c_void_p()
        code = 0 if segment in self._locked else self._register(segment, flags=_DEVICE_MAP)
        if code or (code := driver.load().cuMemHostGetDevicePointer_v2(ctypes.byref(address), segment.address, 0)):
            raise GPUPoolError(
                f"share(..., writable=True) needs its {machine.size_in_words(segment.size)} page-locked and mapped "
                f"into the GPU, and the driver will not (error {code}). Share less, or use a snapshot."
            )
        return address.value or 0

    def _register(self, segment: Segment, flags: int) -> int:
        parallel_copy.finish([(segment.populate, segment.size)])
        self._locked.add(segment)  # first, in case the task is interrupted just here
        self._room -= segment.size
        code: int = driver.load().cuMemHostRegister_v2(segment.address, segment.size, flags)
        if code:
            self._forget(segment)
            self._refused.add(segment)
        return code

    def unlock(self, segment: Segment) -> None:
        self._refused.discard(segment)
        if segment in self._locked and driver.load().cuMemHostUnregister(segment.address) == 0:
            self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        self._locked.remove(segment)
        self._room += segment.size
