"""A GPU with page-locked shared memory, and copies that run beside its tasks."""

import ctypes
import weakref

import torch

from gpupool._device.nvidia import driver
from gpupool._device.nvidia.copy_streams import Lanes
from gpupool._device.nvidia.driver import check
from gpupool._device.nvidia.pinning import PageLocks
from gpupool._device.torch_gpu import CudaDevice
from gpupool._os.memory import Segment
from gpupool._protocol.messages import Payload
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize import decode, encode, single_tensor
from gpupool._serialize.encode import Moves
from gpupool._serialize.layout import Span

_SCRATCH = 4 << 20


class _DeviceView:
    """Torch keeps this alive for as long as any tensor over it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 2}


def _current_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(0)


class NvidiaDevice(CudaDevice):
    def __init__(self, status_page: StatusPage, max_pinned: int) -> None:
        super().__init__(status_page)
        self._driver, self._locks, self._lanes = driver.load(), PageLocks(max_pinned), Lanes(status_page)
        # Where small results arrive.
        try:
            self._scratch = torch.empty(_SCRATCH, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # no memory can be locked
            self._scratch = torch.empty(_SCRATCH, dtype=torch.uint8, device="cpu")
        self._address = self._scratch.data_ptr()
        # Live segments stay locked until the caller has forgotten them and no tensor here lies in them.
        self._live: dict[Segment, weakref.WeakSet[_DeviceView]] = {}
        self._forgotten: set[Segment] = set()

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

    def _upload(self, source: bytes | int, nbytes: int) -> torch.UntypedStorage:
        """On the current stream. Unless `source` is page-locked, the driver has read it when this returns."""
        storage = decode.own_memory(nbytes, self.torch_device)
        if nbytes:
            check(self._driver.cuMemcpyHtoDAsync_v2(storage.data_ptr(), source, nbytes, _current_stream()))
        return storage

    def load_lone(self, payload: Payload) -> torch.Tensor:
        data, nbytes, on_device = payload[2][0]
        if not on_device:
            return single_tensor.load(payload)
        tensor = single_tensor.blank(payload, self.torch_device)
        check(self._driver.cuMemcpyHtoDAsync_v2(tensor.data_ptr(), data, nbytes, _current_stream()))
        return tensor

    def upload_small(self, data: bytes) -> torch.UntypedStorage:
        return self._upload(data, len(data))

    def upload_own(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        return self._upload(storage.data_ptr(), storage.nbytes())

    def upload(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        return self._upload(segment.address + offset, nbytes)

    def wait_for_uploads(self) -> None:
        check(self._driver.cuStreamSynchronize(_current_stream()))

    def read_small(self, address: int, nbytes: int) -> bytes | None:
        check(self._driver.cuMemcpyDtoH_v2(self._address, address, nbytes))
        return ctypes.string_at(self._address, nbytes)

    def download_small(self, spans: list[Span]) -> list[bytes]:
        pieces: list[bytes] = []
        stream, copy, start = _current_stream(), self._driver.cuMemcpyDtoHAsync_v2, 0
        while start < len(spans):
            places, at = list[int](), 0
            for span in spans[start:]:
                if span.on_gpu and at + span.nbytes > _SCRATCH:
                    break
                places.append(self._address + at)
                if span.on_gpu:
                    check(copy(places[-1], span.address, span.nbytes, stream))
                    at += span.nbytes
            if at:
                check(self._driver.cuStreamSynchronize(stream))
            pairs = zip(spans[start:], places, strict=False)
            pieces += [ctypes.string_at(place, span.nbytes) if span.on_gpu else span.read() for span, place in pairs]
            if not places:  # it is larger than the scratch
                pieces.append(spans[start].read())
            start = len(pieces)
        return pieces

    def download(self, moves: Moves) -> None:
        on_gpu = [(span, block) for span, block in moves if span.on_gpu]
        if on_gpu:
            for _, block in on_gpu:
                self.lock(block.segment)
            self._lanes.download([(block.address, span.address, span.nbytes) for span, block in on_gpu])
        if len(on_gpu) < len(moves):
            encode.write_each([move for move in moves if not move[0].on_gpu])

    def upload_ahead(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        storage = decode.own_memory(nbytes, self.torch_device)
        self._lanes.is_timed = self.spans is not None
        self._lanes.upload((storage.data_ptr(), segment.address + offset, nbytes), storage, segment)
        return storage

    def wait_for_upload(self, storage: torch.UntypedStorage) -> None:
        self._lanes.wait_for_upload(storage)

    def start_download(self, moves: Moves) -> bool:
        on_gpu = [(span, block) for span, block in moves if span.on_gpu]
        if not (on_gpu and all(self.lock(block.segment) for _, block in on_gpu)):
            return False
        try:
            # The next task may overwrite the originals, on any stream, while these are on their way.
            copies = [(decode.own_memory(span.nbytes, self.torch_device), span, block) for span, block in on_gpu]
        except torch.OutOfMemoryError:
            return False
        if len(on_gpu) < len(moves):
            encode.write_each([move for move in moves if not move[0].on_gpu])
        self._lanes.is_timed = self.spans is not None
        self._lanes.send_off(
            [(copy.data_ptr(), span.address, span.nbytes) for copy, span, _ in copies],
            on_gpu,
            [(block.address, copy.data_ptr(), span.nbytes) for copy, span, block in copies],
            [(copy, block) for copy, _, block in copies],
        )
        return True

    @property
    def is_copying(self) -> bool:
        return self._lanes.are_busy

    def fence(self) -> None:
        self._lanes.fence()

    def wait_until_fixed(self) -> None:
        self._lanes.wait_until_fixed()

    def wait_for_task(self) -> float:
        return self._lanes.wait_for_task()

    def wait_for_fence(self) -> None:
        self._lanes.wait_for_fence()
        self._take_spans()

    def wait_for_kernels(self) -> None:
        check(self._driver.cuCtxSynchronize())
        if self._lanes.are_busy:
            self._lanes.all_have_ended()
            self._take_spans()

    def _take_spans(self) -> None:
        if self.spans is not None:
            self.spans += self._lanes.spans
        self._lanes.spans.clear()
