"""Bringing a value's buffers to where they belong: on the device, or on the host."""

import ctypes

from gpupool._device.cpu import Device, private_copy
from gpupool._device.upload_cache import UploadCache
from gpupool._protocol.messages import READ_ONLY, WHOLE, WRITABLE, BlockId, Buffer, Payload
from gpupool._serialize import decode
from gpupool._serialize.decode import Memory
from gpupool._serialize.layout import LARGE
from gpupool._shm import handles
from gpupool._shm.lending import Borrower
from gpupool._shm.shared_ranges import SharedMapping


class Inputs:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.borrower = Borrower()
        self.residents = UploadCache(device)

    def uploads(self, payload: Payload, in_place: bool) -> dict[int, tuple[BlockId, int]]:
        """By index, the large copies that `fetch` would make, and that could be made ahead."""
        found = {}
        for index, (place, nbytes, on_device) in enumerate(payload[2]):
            if on_device and nbytes >= LARGE and not isinstance(place, bytes):
                if len(place) == 2 and not (self._device.is_host and in_place):
                    found[index] = place, nbytes
                elif len(place) == 3 and place[0] == READ_ONLY and not self._device.is_host:
                    found[index] = place[1:], nbytes
        return found

    def fetch(self, payload: Payload, ready: dict[int, Memory], borrowed: list[BlockId] | None) -> list[Memory]:
        """`ready` has the buffers that came ahead, and is added to.

        Given `borrowed`, blocks that stay on the host are used in place, and listed there.
        """
        buffers = payload[2]
        windows: dict[int, SharedMapping] = {}
        value_ranges: dict[int, dict[int, tuple[int, int]]] = {}
        has_large = False
        for index, (place, nbytes, on_device) in enumerate(buffers):
            if index in ready:
                continue
            has_large |= on_device and nbytes >= LARGE
            if isinstance(place, bytes):
                ready[index] = self._device.upload_small(place) if on_device else decode.own_copy(place)
            elif len(place) == 2:
                ready[index] = self._block(place, nbytes, on_device, borrowed)
            elif place[0] == WHOLE and on_device and not self._device.is_host:
                value_ranges.setdefault(place[1], {})[index] = place[2], nbytes
            else:
                ready[index] = self._shared(buffers[index], windows)
        for id, ranges in value_ranges.items():
            storages = self.residents.fetch(id, self.borrower.segment(id), list(ranges.values()))
            ready.update(zip(ranges, storages, strict=True))
        if has_large:  # the task may read them on any stream
            self._device.wait_for_uploads()
        return [ready[index] for index in range(len(buffers))]

    def _block(self, place: BlockId, nbytes: int, on_device: bool, borrowed: list[BlockId] | None) -> Memory:
        device, segment = self._device, self.borrower.segment(place[0])
        if on_device and not device.is_host:
            device.lock(segment)
            return device.upload(segment, place[1], nbytes)
        if borrowed is None:
            return private_copy(segment, place[1], nbytes)
        device.lock(segment)  # for the task's own `.cuda()`
        memory = self.borrower.borrow(place, nbytes)
        borrowed.append(place)
        return memory

    def _shared(self, buffer: Buffer, windows: dict[int, SharedMapping]) -> Memory:
        handle, nbytes, on_device = buffer
        assert not isinstance(handle, bytes) and len(handle) == 3
        if self._device.is_host or not on_device:
            return handles.open_handle(handle, nbytes, self.borrower, windows)
        kind, id, offset = handle
        segment = self.borrower.segment(id)
        if kind == WRITABLE:
            return self._device.map_live(segment, offset, nbytes)
        if nbytes < LARGE:
            return self._device.upload_small(ctypes.string_at(segment.address + offset, nbytes))
        self._device.lock(segment)
        return self._device.upload(segment, offset, nbytes)

    def forget(self, id: int) -> None:
        self.residents.forget(id)
        if segment := self.borrower.forget(id):
            self._device.unlock(segment)
