"""A CUDA stream for each direction of copying, beside the task's own, and the order of work on them.

All order comes from one call, which has every stream's later work wait for an event while the host goes on. A fence is
such an event after all work so far. So copies, and even the next task's kernels, can be queued while a task's kernels
still run, and the GPU starts them by itself. With a driver before 12.5, which lacks that call, the host waits instead.
"""

import array
import contextlib
import ctypes
import functools
import math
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
from gpupool._protocol.status_page import COMPUTED_OFFSET, DOWNLOADS_OFFSET, StatusPage

_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
# So many copies are quicker in one call than in a call each.
_WORTH_ONE_CALL = 4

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
        self.held: list[object] = []
        self.uploads = 0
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


class FenceEvents:
    """What a fence is made of. They are used again for the fence after next."""

    def __init__(self) -> None:
        self.reached = driver.new("cuEventCreate", _EVENT_DISABLE_TIMING)
        # To time the task's kernels: an event on a stream that has no work, and one on the task's stream.
        self.is_timed = False
        self.recorded = driver.new("cuEventCreate", 0)
        self.kernels_ended = driver.new("cuEventCreate", 0)
        self.copies: list[_CopyGroup] = []


class CopyStreams:
    """One worker's streams and events. They last as long as its process."""

    def __init__(self, status_page: StatusPage) -> None:
        self._driver = driver.load()
        self._context = driver.new("cuCtxGetCurrent")
        # Not from torch's pool: that hands the same streams to tasks, and makes every wait for the device slower.
        self._up, self._down, self._side = [driver.new("cuStreamCreate", _STREAM_NON_BLOCKING) for _ in range(3)]
        self._torch_up = torch.cuda.ExternalStream(self._up)  # type: ignore[no-untyped-call]
        self._torch_down = torch.cuda.ExternalStream(self._down)  # type: ignore[no-untyped-call]
        self.can_order_all_streams = hasattr(self._driver, "cuCtxRecordEvent")
        self._can_copy_in_one_call = hasattr(self._driver, "cuMemcpyBatchAsync_v2")  # since CUDA 13

        self._event = driver.new("cuEventCreate", _EVENT_DISABLE_TIMING)
        self._uploaded_in_line = driver.new("cuEventCreate", _EVENT_DISABLE_TIMING)
        self._fence = FenceEvents()
        self._earlier_fence = FenceEvents()
        # From recording a fence until waiting for it.
        self.is_fenced = False
        # The copies that the next fence will cover, and an event for each upload among them.
        self._copies = _CopyGroup()
        self._uploaded: list[int] = []
        # Whether `release_all` has anything to do.
        self.is_active = False

        # The device's address of the status page, and the last number that it was told to write at each offset there.
        self._status_page = 0
        self._counts = {COMPUTED_OFFSET: 0, DOWNLOADS_OFFSET: 0}
        self.can_count = False
        with contextlib.suppress(GPUPoolError):
            self._status_page = PinnedSegments(0).map_to_device(status_page.segment)
            address = self._status_page + DOWNLOADS_OFFSET
            self.can_count = not self._driver.cuStreamWriteValue32_v2(self._down, address, 0, 0)

    @property
    def are_busy(self) -> bool:
        return bool(self._copies.held or self._fence.copies)

    # Order.

    def _go_on_after(self, event: int) -> None:
        """Later work on any stream comes after it."""
        if not self.can_order_all_streams or self._driver.cuCtxWaitEvent(self._context, event):
            check(self._driver.cuEventSynchronize(event))

    def go_on_after_stream(self, stream: int) -> None:
        """Later work on any stream comes after what is now queued on this one."""
        check(self._driver.cuEventRecord(self._event, stream))
        self._go_on_after(self._event)

    def record_fence(self, is_timed: bool) -> FenceEvents:
        cuda = self._driver
        fence = self._earlier_fence
        self._earlier_fence = self._fence
        self._fence = fence
        fence.is_timed = is_timed
        if is_timed:
            cuda.cuEventRecord(fence.recorded, self._side)
            cuda.cuEventRecord(fence.kernels_ended, current_stream())
        if (
            not self.can_order_all_streams
            or cuda.cuCtxRecordEvent(self._context, fence.reached)
            or cuda.cuCtxWaitEvent(self._context, fence.reached)
        ):
            check(cuda.cuCtxSynchronize())
        if self._copies.held:
            fence.copies.append(self._copies)
            self._copies = _CopyGroup()
        self.is_fenced = self.is_active = True
        return fence

    def _move_fence(self, stream: int) -> None:
        """The latest fence now covers what has been queued on `stream` behind it."""
        check(self._driver.cuEventRecord(self._fence.reached, stream))
        self._go_on_after(self._fence.reached)

    def wait_for_fence(self, fence: FenceEvents, timeline: Timeline) -> float:
        """See `Fence`."""
        if code := self._driver.cuEventSynchronize(fence.reached):
            check(code)
        if fence is self._fence:
            self.is_fenced = False
        while fence.copies:
            fence.copies.pop().release(timeline)
        if not fence.is_timed:
            return math.inf
        milliseconds = ctypes.c_float()
        self._driver.cuEventElapsedTime(ctypes.byref(milliseconds), fence.recorded, fence.kernels_ended)
        return max(0.0, milliseconds.value / 1000)

    def release_all(self, timeline: Timeline) -> None:
        """The whole device has been waited for."""
        self.is_fenced = self.is_active = False
        for groups in self._earlier_fence.copies, self._fence.copies, [self._copies]:
            while groups:
                groups.pop().release(timeline)
        self._copies.uploads = 0

    def count_computed(self) -> None:
        """See `Device.count_computed`."""
        self._count(COMPUTED_OFFSET, current_stream())
        self._move_fence(current_stream())

    def _count(self, offset: int, stream: int) -> None:
        self._counts[offset] += 1
        check(self._driver.cuStreamWriteValue32_v2(stream, self._status_page + offset, self._counts[offset], 0))

    # Copies in line with the task's own work.

    def hold(self, memory: object) -> None:
        """Until the copies that are queued now have been seen to end."""
        self._copies.held.append(memory)
        self.is_active = True

    def download_in_line(self, copies: list[Copy]) -> None:
        """After the current stream's work, and before all later work. The latest fence covers them."""
        self._move_fence(self._queue_in_line(self._driver.cuMemcpyDtoHAsync_v2, copies))

    def upload_in_line(self, copies: list[Copy]) -> None:
        """After the current stream's work, and before all later work."""
        stream = self._queue_in_line(self._driver.cuMemcpyHtoDAsync_v2, copies)
        check(self._driver.cuEventRecord(self._uploaded_in_line, stream))
        self._go_on_after(self._uploaded_in_line)

    def wait_for_uploads(self) -> None:
        """Those that are in line."""
        check(self._driver.cuEventSynchronize(self._uploaded_in_line))

    def wait_for_downloads(self) -> None:
        """Those that are in line."""
        check(self._driver.cuEventSynchronize(self._fence.reached))

    def _queue_in_line(self, copy_one: Any, copies: list[Copy]) -> int:
        """Returns the stream that they are on."""
        stream = current_stream()
        if self._can_copy_in_one_call and len(copies) >= _WORTH_ONE_CALL:
            self.go_on_after_stream(stream)  # that call refuses the default stream
            columns = [array.array("Q", column) for column in zip(*copies, strict=True)]
            if not driver.copy_batch(columns, self._side):
                return self._side
        for copy in copies:
            if code := copy_one(*copy, stream):
                check(code)
        return stream

    # Copies in the background.

    def upload(self, copy: Copy, owners: object, timeline: Timeline) -> Event:
        """No kernel may have been launched since the last fence or wait: one could still be using the target."""
        self.hold(owners)
        group = self._copies
        start = None if timeline is None else _timestamp(self._torch_up)
        check(self._driver.cuMemcpyHtoDAsync_v2(*copy, self._up))
        if start is not None:
            group.timed.append((UPLOAD, start, _timestamp(self._torch_up)))
        if group.uploads == len(self._uploaded):
            self._uploaded.append(driver.new("cuEventCreate", _EVENT_DISABLE_TIMING))
        event = self._uploaded[group.uploads]
        group.uploads += 1
        check(self._driver.cuEventRecord(event, self._up))
        return Event(functools.partial(self._wait_for_upload, group, event))

    def _wait_for_upload(self, group: _CopyGroup, event: int) -> None:
        if group is not self._copies:  # a fence has covered it
            return
        if self.is_fenced:
            self._go_on_after(event)
        else:  # so that the time is not taken for the task's
            check(self._driver.cuEventSynchronize(event))

    def stage_and_download(
        self, to_staging: list[Copy], to_host: list[Copy], owners: object, timeline: Timeline
    ) -> None:
        """Make the copies within the device, then those to the host. Later work comes after only the former."""
        self.hold(owners)
        self.go_on_after_stream(current_stream())
        start = None if timeline is None else _timestamp(self._torch_down)
        for copy in to_staging:
            check(self._driver.cuMemcpyDtoDAsync_v2(*copy, self._down))
        if to_staging:
            self.go_on_after_stream(self._down)
        for copy in to_host:
            check(self._driver.cuMemcpyDtoHAsync_v2(*copy, self._down))
        if start is not None:
            self._copies.timed.append((DOWNLOAD, start, _timestamp(self._torch_down)))
        self._count(DOWNLOADS_OFFSET, self._down)
