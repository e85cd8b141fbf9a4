"""A stream for each direction beside the task's own, and the order of work on them.

A fence stands for all work so far, on every stream. The next copies are queued behind it while the task's kernels
still run, so the GPU starts them by itself, and waiting for the fence does not wait for them.
"""

import ctypes
import time
from typing import Any

import torch

from gpupool._device.nvidia import driver
from gpupool._device.nvidia.driver import check
from gpupool._device.nvidia.pinning import PageLocks
from gpupool._protocol.messages import DOWNLOAD, UPLOAD
from gpupool._protocol.status_page import DOWNLOADS_OFFSET, StatusPage

_APART_FROM_THE_DEFAULT_STREAM, _UNTIMED = 1, 2

# The addresses of a target and a source, and a size.
Copy = tuple[int, int, int]


def _stamp(stream: Any = None) -> Any:
    event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


class _Traffic:
    """Copies that end together. Torch's allocator does not know of them, so their memory is held here."""

    def __init__(self) -> None:
        self.held: dict[int, object] = {}
        self.timed: list[tuple[int, Any, Any]] = []


class Lanes:
    def __init__(self, status_page: StatusPage) -> None:
        self._driver, self._count = driver.load(), 0
        self._counter = PageLocks(0).map_to_device(status_page.segment) + DOWNLOADS_OFFSET
        self._context = driver.new("cuCtxGetCurrent")
        # Not from torch's pool: that hands the same streams to tasks, and makes every wait for the device slower.
        self._up, self._down = (driver.new("cuStreamCreate", _APART_FROM_THE_DEFAULT_STREAM) for _ in range(2))
        self._streams = {
            lane: torch.cuda.ExternalStream(stream)  # type: ignore[no-untyped-call]
            for lane, stream in ((UPLOAD, self._up), (DOWNLOAD, self._down))
        }
        # The fence, and the moment at which a download's values are fixed. Uploads wait for the later.
        self._fence, self._fixed = (driver.new("cuEventCreate", _UNTIMED) for _ in range(2))
        self._gate = self._fence
        # The originals, while they are being copied aside.
        self._fixing: object = None
        # The time of the fence on an idle stream, and the end of the task's kernels.
        self._idle = driver.new("cuStreamCreate", _APART_FROM_THE_DEFAULT_STREAM)
        self._marks = [driver.new("cuEventCreate", 0) for _ in range(2)]
        self._has_fences = hasattr(self._driver, "cuCtxRecordEvent")  # since CUDA 12.5
        self.is_fenced = self.is_timed = False
        # What the next fence will cover, and what waits behind the present one.
        self._before, self._behind = _Traffic(), _Traffic()
        # Lane, start and end, for whoever set `is_timed` to take.
        self.spans: list[tuple[int, float, float]] = []

    @property
    def are_busy(self) -> bool:
        return bool(self._before.held or self._behind.held)

    @property
    def _traffic(self) -> _Traffic:
        return self._behind if self.is_fenced else self._before

    def fence(self) -> None:
        self._driver.cuEventRecord(self._marks[0], self._idle)
        self._driver.cuEventRecord(self._marks[1], torch._C._cuda_getCurrentRawStream(0))
        if not self._has_fences or self._driver.cuCtxRecordEvent(self._context, self._fence):
            check(self._driver.cuCtxSynchronize())
            check(self._driver.cuEventRecord(self._fence, self._down))
        self.is_fenced, self._gate = True, self._fence

    def wait_for_task(self) -> float:
        if self._driver.cuEventQuery(self._marks[1]):
            check(self._driver.cuEventSynchronize(self._marks[1]))
            return float("inf")
        self._driver.cuEventElapsedTime(ctypes.byref(milliseconds := ctypes.c_float()), *self._marks)
        return max(0.0, milliseconds.value / 1000)

    def upload(self, copy: Copy, target: object, source: object) -> None:
        """Without a fence, no kernel may be running: one could still be using the memory of `target`."""
        traffic = self._traffic
        traffic.held[id(target)] = target, source
        if self.is_fenced:
            check(self._driver.cuStreamWaitEvent(self._up, self._gate, 0))
        start = self.is_timed and _stamp(self._streams[UPLOAD])
        check(self._driver.cuMemcpyHtoDAsync_v2(*copy, self._up))
        if start:
            traffic.timed.append((UPLOAD, start, _stamp(self._streams[UPLOAD])))

    def wait_for_upload(self, target: object) -> None:
        if id(target) in self._before.held:
            check(self._driver.cuStreamSynchronize(self._up))

    def download(self, copies: list[Copy]) -> None:
        """They have ended after `wait_for_fence`, or without a fence, at once."""
        stream = self._down if self.is_fenced else torch._C._cuda_getCurrentRawStream(0)
        if self.is_fenced:
            check(self._driver.cuStreamWaitEvent(stream, self._fence, 0))
        for copy in copies:
            check(self._driver.cuMemcpyDtoHAsync_v2(*copy, stream))
        check(
            self._driver.cuEventRecord(self._fence, stream)
            if self.is_fenced
            else self._driver.cuStreamSynchronize(stream)
        )

    def send_off(self, aside: list[Copy], originals: object, leaving: list[Copy], owners: object) -> None:
        """Copy values aside on the device, and from there to the host. The caller is told when that has ended."""
        traffic, down = self._traffic, self._down
        traffic.held[id(owners)], self._fixing = owners, originals
        if not self.is_fenced:
            check(self._driver.cuEventRecord(self._fence, torch._C._cuda_getCurrentRawStream(0)))
        check(self._driver.cuStreamWaitEvent(down, self._fence, 0))
        start = self.is_timed and _stamp(self._streams[DOWNLOAD])
        for copy in aside:
            check(self._driver.cuMemcpyDtoDAsync_v2(*copy, down))
        check(self._driver.cuEventRecord(self._fixed, down))
        self._gate = self._fixed
        for copy in leaving:
            check(self._driver.cuMemcpyDtoHAsync_v2(*copy, down))
        if start:
            traffic.timed.append((DOWNLOAD, start, _stamp(self._streams[DOWNLOAD])))
        self._count += 1
        check(self._driver.cuStreamWriteValue32_v2(down, self._counter, self._count, 0))

    def wait_until_fixed(self) -> None:
        """A fault is left for the next wait to find."""
        if self._fixing is not None:
            self._driver.cuEventSynchronize(self._fixed)
            self._fixing = None

    def wait_for_fence(self) -> None:
        check(self._driver.cuEventSynchronize(self._fence))
        self.is_fenced = False
        self._end(self._before)
        self._before, self._behind = self._behind, self._before

    def all_have_ended(self) -> None:
        self._end(self._before)
        self._end(self._behind)

    def _end(self, traffic: _Traffic) -> None:
        traffic.held.clear()
        if traffic.timed:
            (anchor := _stamp()).synchronize()
            now = time.perf_counter()
            for lane, start, end in traffic.timed:
                self.spans.append(
                    (lane, now - start.elapsed_time(anchor) / 1000, now - end.elapsed_time(anchor) / 1000)
                )
            traffic.timed.clear()
