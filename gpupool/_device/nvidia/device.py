"""A GPU with pinned shared memory, and copies that run beside its tasks."""

import ctypes
import weakref

import torch

from gpupool._device.device import Event, Fence, Target
from gpupool._device.nvidia import driver
from gpupool._device.nvidia.captures import Captures
from gpupool._device.nvidia.copy_streams import CopyStreams
from gpupool._device.nvidia.driver import check
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._device.torch_gpu import TorchGPU
from gpupool._internals.of_torch import current_stream
from gpupool._os.memory import Segment
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, encode
from gpupool._serialize.encode import BlockCopies
from gpupool._serialize.layout import Span

_SCRATCH_BYTES = 4 << 20


class _DeviceView:
    """Shows torch the memory at a device's address. Torch keeps this alive for as long as any tensor over it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}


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
        self._current_stream_done = Event(lambda: check(self._driver.cuStreamSynchronize(current_stream())))
        # Where small results arrive.
        try:
            self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # no memory can be pinned
            self._scratch = torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device="cpu")
        self._scratch_address = self._scratch.data_ptr()
        self._scratch_bytes = (ctypes.c_char * _SCRATCH_BYTES).from_address(self._scratch_address)
        self.read_small = self._read_small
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
            return self._streams.upload((target.data_ptr(), source, nbytes), target, owner, self.timeline)
        if nbytes and (code := self._driver.cuMemcpyHtoDAsync_v2(target.data_ptr(), source, nbytes, current_stream())):
            check(code)
        return self._current_stream_done

    def download(self, copies: BlockCopies, background: bool = False) -> Event | None:
        from_gpu = [(span, block) for span, block in copies if span.on_gpu]
        if len(from_gpu) < len(copies):
            encode.write_each([(span, block) for span, block in copies if not span.on_gpu])
        if not from_gpu:
            return None
        are_pinned = [self.pin(block.segment) for _, block in from_gpu]
        if background and all(are_pinned) and (staged := self._download_in_background(from_gpu)):
            return staged
        self._streams.download([(block.address, span.address, span.nbytes) for span, block in from_gpu])
        return None

    def _download_in_background(self, copies: BlockCopies) -> Event | None:
        """The next task may overwrite the originals, on any stream, so they are first copied on the device."""
        if not self._streams.can_count_downloads:
            return None
        try:
            staging = [decode.own_memory(span.nbytes, self.torch_device) for span, _ in copies]
        except torch.OutOfMemoryError:
            return None
        to_staging = []
        to_host = []
        for storage, (span, block) in zip(staging, copies, strict=True):
            to_staging.append((storage.data_ptr(), span.address, span.nbytes))
            to_host.append((block.address, storage.data_ptr(), span.nbytes))
        blocks = [block for _, block in copies]
        self.is_copying = True
        return self._streams.stage_and_download(to_staging, copies, to_host, (staging, blocks), self.timeline)

    def _read_small(self, address: int, nbytes: int) -> bytes:
        """One call for the copy and the wait, which costs much less than two."""
        if code := self._driver.cuMemcpyDtoH_v2(self._scratch_address, address, nbytes):
            check(code)
        return self._scratch_bytes[:nbytes]  # type: ignore[return-value]

    def read(self, spans: list[Span]) -> list[bytes]:
        """Many to one wait, through the scratch memory."""
        stream = current_stream()
        pieces: list[bytes] = []
        # The pieces that are on their way: an index, and where in the scratch memory.
        queued: list[tuple[int, int]] = []
        used = 0
        for index, span in enumerate(spans):
            if not span.on_gpu or span.nbytes > _SCRATCH_BYTES:
                pieces.append(span.read())
                continue
            if used + span.nbytes > _SCRATCH_BYTES:
                self._collect(queued, spans, pieces, stream)
                queued, used = [], 0
            address = self._scratch_address + used
            check(self._driver.cuMemcpyDtoHAsync_v2(address, span.address, span.nbytes, stream))
            pieces.append(b"")
            queued.append((index, address))
            used += span.nbytes
        if queued:
            self._collect(queued, spans, pieces, stream)
        return pieces

    def _collect(self, queued: list[tuple[int, int]], spans: list[Span], pieces: list[bytes], stream: int) -> None:
        check(self._driver.cuStreamSynchronize(stream))
        for index, address in queued:
            pieces[index] = ctypes.string_at(address, spans[index].nbytes)

    # Waiting.

    def record_fence(self) -> Fence:
        if self._captures.unfinished:
            self._captures.abandon()
        self._clear_error()
        self._streams.record_fence()
        return Fence(self._wait_for_fence)

    def _wait_for_fence(self) -> float:
        kernels_ended = self._streams.wait_for_fence(self.timeline)
        self.is_copying = self._streams.are_busy
        return kernels_ended

    def synchronize(self) -> None:
        if self._captures.unfinished:
            self._captures.abandon()
        self._clear_error()
        if code := self._driver.cuCtxSynchronize():
            check(code)
        if self.is_copying:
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
