"""What torch does not offer safely or quickly, from NVIDIA's driver. Without that driver, copies go slower."""

import contextlib
import ctypes
import functools
import queue
import threading

import torch

from gpupool._common import copying, launch, machine
from gpupool._common.channel import Stream, postage
from gpupool._common.errors import GPUPoolError
from gpupool._common.layout import Span
from gpupool._common.memory import Segment

_DEVICE_MAP = 2
_SCRATCH = 4 << 20


@functools.cache
def _driver() -> ctypes.CDLL | None:
    if torch.version.cuda is None:
        return None
    driver = ctypes.CDLL(launch.CUDA_DRIVER)
    driver.cuMemHostRegister_v2.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]
    driver.cuMemHostUnregister.argtypes = [ctypes.c_void_p]
    driver.cuLaunchHostFunc.argtypes = [ctypes.c_void_p] * 3
    driver.cuMemcpyHtoDAsync_v2.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    driver.cuMemcpyDtoHAsync_v2.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    driver.cuMemHostGetDevicePointer_v2.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint]
    driver.cuMemcpyDtoH_v2.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    driver.cuStreamSynchronize.argtypes = [ctypes.c_void_p]
    return driver


class SmallCopies:
    """Copies of a few kilobytes, where making torch's tensors for them would cost more than they do."""

    def __init__(self) -> None:
        self._driver = _driver()
        self._scratch: torch.Tensor | None = None
        with contextlib.suppress(RuntimeError):  # no memory can be locked
            self._scratch = torch.empty(_SCRATCH, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._address = 0 if self._scratch is None else self._scratch.data_ptr()

    def upload(self, address: int, data: bytes | int, nbytes: int) -> bool:
        """On the current stream. The driver has read `data`, which is not page-locked, when it returns."""
        stream = torch._C._cuda_getCurrentRawStream(0)
        return self._driver is not None and self._driver.cuMemcpyHtoDAsync_v2(address, data, nbytes, stream) == 0

    def synchronize(self) -> bool:
        """Whether the whole device is now idle and well."""
        return self._driver is not None and self._driver.cuCtxSynchronize() == 0

    def read(self, address: int, nbytes: int) -> bytes | None:
        """The device must be idle."""
        if self._driver is None or not self._address or nbytes > _SCRATCH:
            return None
        if self._driver.cuMemcpyDtoH_v2(self._address, address, nbytes):
            return None
        return ctypes.string_at(self._address, nbytes)

    def download(self, spans: list[Span]) -> list[bytes] | None:
        """The device must be idle. Returns None if torch has to do it."""
        if len(spans) == 1:
            return None if (data := self.read(spans[0].address, spans[0].nbytes)) is None else [data]
        driver, stream = self._driver, torch._C._cuda_getCurrentRawStream(0)
        if driver is None or not self._address or sum(span.nbytes for span in spans) > _SCRATCH:
            return None
        failed, at, places = 0, self._address, []
        for span in spans:
            failed |= driver.cuMemcpyDtoHAsync_v2(at, span.address, span.nbytes, stream)
            places.append((at, span.nbytes))
            at += span.nbytes
        failed |= driver.cuStreamSynchronize(stream)
        return None if failed else [ctypes.string_at(*place) for place in places]


class PageLocks:
    """The segments that this worker has page-locked, up to a cap.

    It keeps each one mapped until it is unlocked. Otherwise the driver would go on copying the old
    pages for whatever is next mapped at that address. A failure of the driver's own call, unlike
    the runtime's, leaves no error for the next kernel to raise.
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
        driver, address = _driver(), ctypes.c_void_p()
        code = 0 if segment in self._locked else self._register(segment, flags=_DEVICE_MAP)
        if (
            driver is None
            or code
            or (code := driver.cuMemHostGetDevicePointer_v2(ctypes.byref(address), segment.address, 0))
        ):
            raise GPUPoolError(
                f"share(..., writable=True) needs its {machine.size_in_words(segment.size)} page-locked and mapped "
                f"into the GPU, and the driver will not (error {code}). Share less, or use a snapshot."
            )
        return address.value or 0

    def _register(self, segment: Segment, flags: int) -> int:
        if (driver := _driver()) is None:
            return -1
        copying.in_pieces(segment.populate, segment.size)
        self._locked.add(segment)  # first, in case the task is interrupted just here
        self._room -= segment.size
        code: int = driver.cuMemHostRegister_v2(segment.address, segment.size, flags)
        if code:
            self._forget(segment)
            self._refused.add(segment)
        return code

    def unlock(self, segment: Segment) -> None:
        self._refused.discard(segment)
        driver = _driver()
        if driver and segment in self._locked and driver.cuMemHostUnregister(segment.address) == 0:
            self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        self._locked.remove(segment)
        self._room += segment.size


class Courier:
    """Sends a byte when a CUDA stream gets to it.

    Where the system allows, the driver does so itself, even while a task holds the GIL. Elsewhere a thread does.
    """

    def __init__(self, landings: Stream) -> None:
        self._landings, self._driver = landings, _driver()
        self._letter = postage.letter_for(landings) if self._driver else None
        self._events: queue.SimpleQueue[torch.cuda.Event] = queue.SimpleQueue()
        if self._letter is None:
            threading.Thread(target=self._wait_and_send, name="gpupool-courier", daemon=True).start()

    def send_after(self, stream: torch.cuda.Stream) -> None:
        """The last one's stream must have got there."""
        if self._letter is None or self._driver is None:
            self._events.put(_recorded_on(stream))
            return
        self._letter.write()
        if self._driver.cuLaunchHostFunc(stream.cuda_stream, self._letter.function, self._letter.argument) != 0:
            stream.synchronize()
            self._letter.send()

    def _wait_and_send(self) -> None:
        # After a fault the result is not whole, and the worker is about to end.
        with contextlib.suppress(RuntimeError, OSError):
            while True:
                self._events.get().synchronize()
                self._landings.send(b"\0", wait=True)


def _recorded_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event
