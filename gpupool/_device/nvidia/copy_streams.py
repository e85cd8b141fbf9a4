"""A CUDA stream for each direction of copying, beside the task's own, and the order of work on them.

A fence is an event after all work so far, on every stream. The next copies are queued behind it while the task's
kernels still run, so the GPU starts them by itself, and waiting for the fence does not wait for them.
"""

import contextlib
import ctypes
import functools
import time
from typing import Any

import torch

from gpupool._device.device import Event
from gpupool._device.nvidia import driver
from gpupool._device.nvidia.driver import check
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._errors import GPUPoolError
from gpupool._internals.of_torch import current_stream
from gpupool._protocol.messages import DOWNLOAD, UPLOAD
from gpupool._protocol.status_page import DOWNLOADS_OFFSET, StatusPage

_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2

# The addresses of a target and a source, and a size.
Copy = tuple[int, int, int]
# See `Device.timeline`.
Timeline = list[tuple[int, float, float]] | None


def _timestamp(stream: Any = None) -> Any:
    event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


class _CopyGroup:
    """Copies that one fence covers. Torch's allocator does not know of them, so their memory is held here."""

    def __init__(self) -> None:
        self.held: dict[int, object] = {}
        # For a timeline: each copy's lane, and its timestamps.
        self.timed: list[tuple[int, Any, Any]] = []

    def release(self, timeline: Timeline) -> None:
        """They have all ended."""
        self.held.clear()
        if self.timed and timeline is not None:
            reference = _timestamp()
            reference.synchronize()
            now = time.perf_counter()
            for lane, start, end in self.timed:
                began = now - start.elapsed_time(reference) / 1000
                ended = now - end.elapsed_time(reference) / 1000
                timeline.append((lane, began, ended))
        self.timed.clear()


class CopyStreams:
    """One worker's streams and events. They last as long as its process."""

    def __init__(self, status_page: StatusPage) -> None:
        self._driver = driver.load()
        self._context = driver.new("cuCtxGetCurrent")
        # Not from torch's pool: that hands the same streams to tasks, and makes every wait for the device slower.
        self._up = driver.new("cuStreamCreate", _STREAM_NON_BLOCKING)
        self._down = driver.new("cuStreamCreate", _STREAM_NON_BLOCKING)
        self._torch_up = torch.cuda.ExternalStream(self._up)  # type: ignore[no-untyped-call]
        self._torch_down = torch.cuda.ExternalStream(self._down)  # type: ignore[no-untyped-call]

        self._can_record_all_streams = hasattr(self._driver, "cuCtxRecordEvent")  # since CUDA 12.5
        self._fence = driver.new("cuEventCreate", _EVENT_DISABLE_TIMING)
        # From recording the fence until waiting for it.
        self._is_fenced = False
        # The copies that the next fence will cover, and those that are queued behind the present one.
        self._before = _CopyGroup()
        self._behind = _CopyGroup()

        # After the latest result has been staged on the device. Its originals are held until then.
        self._staged = driver.new("cuEventCreate", _EVENT_DISABLE_TIMING)
        self._originals: object = None
        # The later of that and the fence.
        self._uploads_wait_for = self._fence

        # To time the task's kernels: an event on a stream that is always idle, and one on the task's stream.
        self._idle = driver.new("cuStreamCreate", _STREAM_NON_BLOCKING)
        self._fence_recorded = driver.new("cuEventCreate", 0)
        self._kernels_ended = driver.new("cuEventCreate", 0)
        self._fence_recorded_at = 0.0

        # The device's address of `StatusPage.downloads`, and the last number that it was told to write there.
        self._counter = self._downloads = 0
        self.can_count_downloads = False
        with contextlib.suppress(GPUPoolError):
            self._counter = PinnedSegments(0).map_to_device(status_page.segment) + DOWNLOADS_OFFSET
            self.can_count_downloads = not self._driver.cuStreamWriteValue32_v2(self._down, self._counter, 0, 0)

    @property
    def are_busy(self) -> bool:
        return bool(self._before.held or self._behind.held)

    def record_fence(self) -> None:
        self._fence_recorded_at = time.perf_counter()
        self._driver.cuEventRecord(self._fence_recorded, self._idle)
        self._driver.cuEventRecord(self._kernels_ended, current_stream())
        if not self._can_record_all_streams or self._driver.cuCtxRecordEvent(self._context, self._fence):
            check(self._driver.cuCtxSynchronize())
            check(self._driver.cuEventRecord(self._fence, self._down))
        self._is_fenced = True
        self._uploads_wait_for = self._fence

    def wait_for_fence(self, timeline: Timeline) -> float:
        """Returns the time at which the kernels on the task's stream ended."""
        if self._driver.cuEventQuery(self._kernels_ended):
            check(self._driver.cuEventSynchronize(self._kernels_ended))
            kernels_ended = time.perf_counter()
        else:
            milliseconds = ctypes.c_float()
            self._driver.cuEventElapsedTime(ctypes.byref(milliseconds), self._fence_recorded, self._kernels_ended)
            kernels_ended = self._fence_recorded_at + max(0.0, milliseconds.value / 1000)
        check(self._driver.cuEventSynchronize(self._fence))
        self._is_fenced = False
        self._before.release(timeline)
        self._before, self._behind = self._behind, self._before
        return kernels_ended

    def release_all(self, timeline: Timeline) -> None:
        """The whole device has been waited for."""
        self._before.release(timeline)
        self._behind.release(timeline)

    def upload(self, copy: Copy, target: object, source: object, timeline: Timeline) -> Event:
        """Without a fence, no kernel may be running: one could still be using the memory of `target`."""
        group = self._behind if self._is_fenced else self._before
        group.held[id(target)] = target, source
        if self._is_fenced:
            check(self._driver.cuStreamWaitEvent(self._up, self._uploads_wait_for, 0))
        start = None if timeline is None else _timestamp(self._torch_up)
        check(self._driver.cuMemcpyHtoDAsync_v2(*copy, self._up))
        if start is not None:
            group.timed.append((UPLOAD, start, _timestamp(self._torch_up)))
        return Event(functools.partial(self._wait_for_upload, id(target)))

    def _wait_for_upload(self, key: int) -> None:
        if key in self._before.held:  # or else a fence has covered it
            check(self._driver.cuStreamSynchronize(self._up))

    def download(self, copies: list[Copy]) -> None:
        """They have ended after `wait_for_fence`, or without a fence, at once."""
        stream = self._down if self._is_fenced else current_stream()
        if self._is_fenced:
            check(self._driver.cuStreamWaitEvent(stream, self._fence, 0))
        for copy in copies:
            check(self._driver.cuMemcpyDtoHAsync_v2(*copy, stream))
        if self._is_fenced:
            check(self._driver.cuEventRecord(self._fence, stream))  # the fence now covers them too
        else:
            check(self._driver.cuStreamSynchronize(stream))

    def stage_and_download(
        self, to_staging: list[Copy], originals: object, to_host: list[Copy], owners: object, timeline: Timeline
    ) -> Event:
        """Copy values on the device, and from there to the host. The event is between the two."""
        group = self._behind if self._is_fenced else self._before
        group.held[id(owners)] = owners
        self._originals = originals
        if not self._is_fenced:
            check(self._driver.cuEventRecord(self._fence, current_stream()))
        check(self._driver.cuStreamWaitEvent(self._down, self._fence, 0))
        start = None if timeline is None else _timestamp(self._torch_down)
        for copy in to_staging:
            check(self._driver.cuMemcpyDtoDAsync_v2(*copy, self._down))
        check(self._driver.cuEventRecord(self._staged, self._down))
        self._uploads_wait_for = self._staged
        for copy in to_host:
            check(self._driver.cuMemcpyDtoHAsync_v2(*copy, self._down))
        if start is not None:
            group.timed.append((DOWNLOAD, start, _timestamp(self._torch_down)))
        self._downloads += 1
        check(self._driver.cuStreamWriteValue32_v2(self._down, self._counter, self._downloads, 0))
        return Event(self._wait_until_staged)

    def _wait_until_staged(self) -> None:
        """A fault is left for the next wait to find."""
        if self._originals is not None:
            self._driver.cuEventSynchronize(self._staged)
            self._originals = None
