"""A GPU with pinned shared memory, and copies that run beside its tasks."""

import functools
import weakref
from collections.abc import Callable

import torch

from gpupool._device.device import WORTH_OVERLAPPING, Event, Fence, Target
from gpupool._device.nvidia import driver
from gpupool._device.nvidia.captures import Captures
from gpupool._device.nvidia.copy_streams import CopyStreams, FenceEvents
from gpupool._device.nvidia.driver import check
from gpupool._device.nvidia.pinned_by_tasks import PinnedByTasks
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._device.nvidia.small_copies import SmallCopies
from gpupool._device.torch_gpu import TorchGPU
from gpupool._internals import of_torch
from gpupool._internals.of_torch import current_stream
from gpupool._os.memory import Segment
from gpupool._protocol.payloads import make
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, encode
from gpupool._serialize.encode import BlockCopies
from gpupool._serialize.layout import Span


class _DeviceView:
    """Shows torch the memory at a device's address. Torch keeps this alive for as long as any tensor over it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}


def _write_from_host(copies: BlockCopies) -> BlockCopies:
    """Make the copies of spans that lie on the host, and return the others."""
    from_gpu = [copy for copy in copies if copy[0].on_gpu]
    if len(from_gpu) < len(copies):
        encode.write_each([(span, block) for span, block in copies if not span.on_gpu])
    return from_gpu


class NvidiaGPU(TorchGPU):
    """Copies through the driver. `Device` says what each method promises."""

    def __init__(self, status_page: StatusPage, pinned: PinnedSegments) -> None:
        super().__init__(status_page)
        self._driver = driver.load()
        self._context = driver.new("cuCtxGetCurrent")
        self._clear_error = driver.find_error_reader()
        self._captures = Captures(self._clear_error)
        self._pinned = pinned
        self._streams = CopyStreams(status_page)
        self._waited_by_host = Event(lambda: check(self._driver.cuStreamSynchronize(current_stream())))
        self._waited_by_gpu = Event(lambda: self._streams.go_on_after_stream(current_stream()))
        self._small = SmallCopies(self._streams, self._captures)
        self.read_small = self._small.read_one
        self.read_small_later = self._small.read_one_later
        self._pinned_by_tasks = PinnedByTasks()
        self._adopted: Callable[[], torch.Tensor | None] = lambda: None
        # A mapped segment stays pinned until the caller has forgotten it and no tensor here lies in it.
        self._mapped: dict[Segment, weakref.WeakSet[_DeviceView]] = {}
        self._forgotten: set[Segment] = set()

    # Copies.

    def upload(
        self, target: Target, source: bytes | int, nbytes: int, owner: object = None, background: bool = False
    ) -> Event:
        self._own_allocations += 1
        if background:
            assert isinstance(source, int)
            self.is_copying = True
            return self._streams.upload((target.data_ptr(), source, nbytes), (target, owner), self.timeline)
        if nbytes and (code := self._driver.cuMemcpyHtoDAsync_v2(target.data_ptr(), source, nbytes, current_stream())):
            check(code)
        if owner is not None:
            self._streams.hold(owner)
        # A long wait is the host's, so that the time is not taken for the task's.
        is_long = self.timeline is not None or (nbytes >= WORTH_OVERLAPPING and not self._streams.is_fenced)
        return self._waited_by_host if is_long else self._waited_by_gpu

    def upload_many(self, targets: list[Target], pieces: list[bytes]) -> None:
        self._own_allocations += len(targets)
        self._small.upload(targets, pieces)

    def download(self, copies: BlockCopies, is_fenced: bool = False) -> None:
        if from_gpu := _write_from_host(copies):
            for _, block in from_gpu:
                self.pin(block.segment)
            self._streams.download_in_line([(block.address, span.address, span.nbytes) for span, block in from_gpu])
            if not is_fenced:
                self._streams.wait_for_downloads()

    def adopt_result(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.data
        self._adopted = weakref.ref(alias)
        return alias

    def download_in_background(self, copies: BlockCopies) -> bool:
        """What the next task could overwrite, on any stream, is first copied on the device."""
        from_gpu = [(span, block) for span, block in copies if span.on_gpu]
        if not (from_gpu and self._streams.can_count and all(self.pin(block.segment) for _, block in from_gpu)):
            return False
        to_staging = []
        to_host = []
        owners: list[object] = []
        for span, block in from_gpu:
            source: object = span.owner
            address = span.address
            if not self._is_out_of_reach(span):
                try:
                    source = staging = decode.own_memory(span.nbytes, self.torch_device)
                except torch.OutOfMemoryError:
                    return False
                address = staging.data_ptr()
                to_staging.append((address, span.address, span.nbytes))
            to_host.append((block.address, address, span.nbytes))
            owners += source, block
        _write_from_host(copies)
        self.is_copying = True
        self._streams.stage_and_download(to_staging, to_host, owners, self.timeline)
        return True

    def _is_out_of_reach(self, span: Span) -> bool:
        """Whether only we refer to its memory, and it keeps no more of that alive than a copy would take."""
        if (tensor := self._adopted()) is not span.owner or tensor is None or self._captures.have_begun:
            return False
        return of_torch.has_storage_to_itself(tensor) and tensor.untyped_storage().nbytes() == span.nbytes

    def read(self, spans: list[Span]) -> list[bytes]:
        return self._small.read(spans)

    # Launching ahead.

    def can_launch_ahead(self) -> bool:
        """Not while there is memory that queued work could be using just as the next task's host code writes to it."""
        streams = self._streams
        if self._mapped or self.timeline is not None or not (streams.can_order_all_streams and streams.can_count):
            return False
        return not self._pinned_by_tasks.is_any(may_free=not self._captures.have_begun)  # a graph may copy from there

    def count_computed(self) -> None:
        self._streams.count_computed()

    def read_later(self, spans: list[Span]) -> list[bytes]:
        return self._small.read_later(spans)

    def protect_reads(self) -> None:
        self._small.protect_reads()

    def finish_reads(self) -> None:
        self._small.finish_reads()

    # Waiting.

    def record_fence(self, is_timed: bool) -> Fence:
        if self._captures.unfinished:
            self._captures.abandon()
        self._clear_error()
        return make(Fence, (functools.partial(self._wait_for_fence, self._streams.record_fence(is_timed)),))

    def _wait_for_fence(self, fence: FenceEvents) -> float:
        kernel_seconds = self._streams.wait_for_fence(fence, self.timeline)
        self.is_copying = self.is_copying and self._streams.are_busy
        return kernel_seconds

    def synchronize(self) -> None:
        if self._captures.unfinished:
            self._captures.abandon()
        self._clear_error()
        if code := self._driver.cuCtxSynchronize():
            check(code)
        if self._streams.is_active:
            self.is_copying = False
            self._streams.release_all(self.timeline)

    def adopt_thread(self) -> None:
        """The driver's calls need a current context, which a new thread lacks."""
        check(self._driver.cuCtxSetCurrent(self._context))

    # Shared memory of the host.

    def pin(self, segment: Segment) -> bool:
        return self._pinned.pin(segment)

    def unpin(self, segment: Segment) -> None:
        self.synchronize()
        if segment in self._mapped:
            self._forgotten.add(segment)
            self.tidy()
        else:
            self._pinned.unpin(segment)

    def is_pinned(self, segment: Segment) -> bool:
        return segment in self._pinned

    def map_shared(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        view = _DeviceView(self._pinned.map_to_device(segment) + offset, nbytes)
        self._mapped.setdefault(segment, weakref.WeakSet()).add(view)
        return torch.as_tensor(view, device=self.torch_device).untyped_storage()

    def tidy(self) -> None:
        for segment in [segment for segment in self._forgotten if not self._mapped[segment]]:
            self._forgotten.remove(segment)
            del self._mapped[segment]
            self.unpin(segment)

    # The device's own memory.

    def release_cache(self) -> None:
        if not self._captures.unfinished:  # on a thread that a task has left running
            super().release_cache()
