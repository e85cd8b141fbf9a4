"""A GPU: page-locked shared memory, and a stream for each direction beside the task's own."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpupool._common import lone, rebuild
from gpupool._common.channel import Stream
from gpupool._common.layout import Span
from gpupool._common.loans import bytes_at
from gpupool._common.memory import Segment
from gpupool._common.messages import DOWNLOAD, UPLOAD, Payload
from gpupool._worker.device import Device, Moves
from gpupool._worker.driver import Courier, PageLocks, SmallCopies


def _host_bytes(segment: Segment, offset: int, nbytes: int) -> torch.Tensor:
    return torch.from_numpy(bytes_at(segment.address + offset, nbytes, segment))


def _stamp() -> Any:
    """An event on the current stream."""
    event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


class _DeviceView:
    """Torch keeps this alive for as long as any tensor over it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}


class CudaDevice(Device):
    is_host = False

    def __init__(self, landings: Stream, max_locked: int) -> None:
        super().__init__(landings)
        self.torch_device = torch.device("cuda", 0)
        torch.ones(1, device=self.torch_device).item()  # a GPU that cannot run a kernel fails here
        self._uploads, self._downloads = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._locks = PageLocks(max_locked)
        self._courier = Courier(landings)
        self._small = SmallCopies()
        # Live segments stay locked until the caller has forgotten them and no tensor here lies in them.
        self._live: dict[Segment, weakref.WeakSet[_DeviceView]] = {}
        self._forgotten: set[Segment] = set()
        # Copies whose times on the GPU have yet to be read.
        self._timed: list[tuple[int, Any, Any]] = []
        # What the copy streams are using. Torch's allocator does not know, so we hold it until they finish.
        self._in_flight: list[object] = []

    def free_memory(self) -> int:
        figures = self._allocator()
        cached: int = figures["reserved_bytes"]["all"]["current"] - figures["allocated_bytes"]["all"]["current"]
        return torch.cuda.mem_get_info()[0] + cached

    def lock(self, segment: Segment) -> bool:
        return self._locks.lock(segment)

    def unlock(self, segment: Segment) -> None:
        self.wait_for_kernels()
        if segment in self._live:
            self._forgotten.add(segment)
            self.tidy()
        else:
            self._locks.unlock(segment)

    def map_live(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        view = _DeviceView(self._locks.map_to_device(segment) + offset, nbytes)
        self._live.setdefault(segment, weakref.WeakSet()).add(view)
        return torch.as_tensor(view, device=self.torch_device).untyped_storage()

    def tidy(self) -> None:
        for segment in [segment for segment in self._forgotten if not self._live[segment]]:
            self._forgotten.remove(segment)
            del self._live[segment]
            self.unlock(segment)

    def upload_small(self, data: bytes) -> torch.UntypedStorage:
        storage = rebuild.own_memory(len(data), self.torch_device)
        if data and not self._small.upload(storage.data_ptr(), data, len(data)):
            storage.copy_(rebuild.own_copy(data))
        return storage

    def load_lone(self, payload: Payload) -> torch.Tensor:
        data, nbytes, on_device = payload[2][0]
        if not on_device:
            return lone.load(payload)
        tensor = lone.blank(payload, self.torch_device)
        assert isinstance(data, bytes)
        if not self._small.upload(tensor.data_ptr(), data, nbytes):
            tensor.untyped_storage().copy_(rebuild.own_copy(data))
        return tensor

    def read_small(self, address: int, nbytes: int) -> bytes | None:
        return self._small.read(address, nbytes)

    def upload_own(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        target = rebuild.own_memory(nbytes := storage.nbytes(), self.torch_device)
        if nbytes and not self._small.upload(target.data_ptr(), storage.data_ptr(), nbytes):
            target.copy_(storage)
        return target

    def upload(self, segment: Segment, offset: int, nbytes: int, ahead: bool) -> torch.UntypedStorage:
        source = _host_bytes(segment, offset, nbytes)
        target = torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)
        if ahead:
            self._in_flight.append(target)
            # Memory that the allocator hands out may still be in use by kernels already queued.
            self._uploads.wait_stream(torch.cuda.current_stream())
            with self._on(self._uploads, UPLOAD):
                target.copy_(source, non_blocking=True)
        else:
            target.copy_(source)
        return target.untyped_storage()

    def download_small(self, spans: list[Span]) -> list[bytes]:
        on_gpu = [span for span in spans if span.on_gpu]
        pieces = self._small.download(on_gpu) if on_gpu else None
        if pieces is None:
            return super().download_small(spans)
        pieces.reverse()
        return [pieces.pop() if span.on_gpu else span.read() for span in spans]

    def download(self, moves: Moves) -> None:
        for span, block in moves:
            if span.on_gpu:
                self.lock(block.segment)
        super().download(moves)

    def start_download(self, moves: Moves) -> bool:
        leaving = [(span, block) for span, block in moves if span.on_gpu]
        if not (leaving and all(self.lock(block.segment) for _, block in leaving)):
            return False
        try:
            # The next task may overwrite the originals, on any stream, while these are on their way.
            copies = [span.gpu_bytes().clone() for span, _ in leaving]
        except torch.OutOfMemoryError:
            return False
        torch.cuda.current_stream().synchronize()
        self._in_flight.append((copies, [block for _, block in leaving]))
        with self._on(self._downloads, DOWNLOAD):
            for copy, (span, block) in zip(copies, leaving, strict=True):
                _host_bytes(block.segment, block.offset, span.nbytes).copy_(copy, non_blocking=True)
        super().download([move for move in moves if not move[0].on_gpu])
        self._courier.send_after(self._downloads)
        return True

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream, lane: int) -> Iterator[None]:
        before = torch.cuda.current_stream()
        torch.cuda.set_stream(stream)
        try:
            start = None if self.spans is None else _stamp()
            yield
            if start is not None:
                self._timed.append((lane, start, _stamp()))
        finally:
            torch.cuda.set_stream(before)

    def wait_for_task(self) -> bool:
        if self._in_flight:
            torch.cuda.current_stream().synchronize()
        return bool(self._in_flight)

    def wait_for_kernels(self) -> None:
        if not self._small.synchronize():
            torch._C._cuda_synchronize()  # it puts the error into words
        self._in_flight.clear()
        if self._timed:
            timed, self._timed = self._timed, []
            (anchor := _stamp()).synchronize()
            now = time.perf_counter()
            for lane, start, end in timed if self.spans is not None else ():
                span = lane, now - start.elapsed_time(anchor) / 1000, now - end.elapsed_time(anchor) / 1000
                self.spans.append(span)  # type: ignore[union-attr]

    def memory_held(self) -> int | None:
        return self._allocator()["reserved_bytes"]["all"]["current"]  # type: ignore[no-any-return]

    @staticmethod
    def _allocator() -> Any:
        """Nested, since flattening them costs several times as much."""
        return torch.cuda.memory_stats_as_nested_dict()

    def release_cache(self) -> None:
        torch.cuda.empty_cache()
