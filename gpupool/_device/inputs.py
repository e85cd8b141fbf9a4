"""Bringing a payload's buffers to where they belong: on the device, or on the host."""

import ctypes
from collections.abc import Iterable
from typing import Any

from gpupool._device.device import ENDED, Device, Target
from gpupool._device.upload_cache import UploadCache
from gpupool._protocol.payloads import BlockId, InBlock, InFile, Inline, InShared, Payload
from gpupool._serialize import decode
from gpupool._serialize.decode import Memory
from gpupool._serialize.layout import LARGE
from gpupool._shm import memmap, parallel_copy, shared_ranges
from gpupool._shm.lending import Borrower
from gpupool._shm.shared_ranges import SharedMapping

# So many small buffers are quicker in one upload than in one each. A chunk's upload ends at about that many bytes.
_MANY = 4
_LARGEST_UPLOAD = 4 << 20


class Inputs:
    """The caller's memory as one worker has it: the segments that it maps, and what it has uploaded for good."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.borrower = Borrower()
        self.upload_cache = UploadCache(device)
        # After all the large uploads that `fetch` has started.
        self._uploaded = ENDED

    def large_uploads(self, payload: Payload, in_place: bool) -> dict[int, BlockId]:
        """The copies that `fetch` would make and that could be made ahead: each buffer's index, and its source."""
        is_host = self._device.is_host
        sources = {}
        for index, buffer in enumerate(payload.buffers):
            if not buffer.on_device or buffer.nbytes < LARGE:
                continue
            if type(buffer) is InBlock and not (is_host and in_place):
                sources[index] = buffer.block
            elif type(buffer) is InShared and not (is_host or buffer.is_writable or buffer.is_whole):
                sources[index] = buffer.segment, buffer.offset
        return sources

    def fetch(self, payload: Payload, ready: dict[int, Memory], borrowed: list[BlockId] | None) -> list[Memory]:
        """The memory of each buffer.

        Args:
            ready: By index, the buffers that came ahead. The others are added to it as they come.
            borrowed: If it is given, blocks that stay on the host are used in place, and listed in it.
        """
        if len(payload.buffers) >= _MANY and not self._device.is_host:
            self._upload_inline(payload, ready)
        mappings: dict[int, SharedMapping] = {}
        # By segment and index.
        whole: dict[int, dict[int, InShared]] = {}
        for index, buffer in enumerate(payload.buffers):
            if index in ready:
                continue
            to_gpu = buffer.on_device and not self._device.is_host
            match buffer:
                case Inline() if to_gpu:
                    ready[index] = self._upload_small(payload, index, buffer.data)
                case Inline():
                    ready[index] = decode.copy_of_inline(payload, index, buffer.data)
                case InBlock() if to_gpu:
                    ready[index] = self._upload_large(payload, index, buffer.block)
                case InBlock():
                    ready[index] = self._from_block(buffer, borrowed)
                case InShared() if not to_gpu:
                    segment = self.borrower.segment(buffer.segment)
                    ready[index] = shared_ranges.open_buffer(buffer, segment, mappings)
                case InShared(is_whole=True):
                    whole.setdefault(buffer.segment, {})[index] = buffer
                case InShared():
                    ready[index] = self._shared_to_gpu(payload, index, buffer)
                case InFile():
                    ready[index] = memmap.open_buffer(buffer)
        for segment_id, buffers in whole.items():
            storages = self.upload_cache.fetch(self.borrower.segment(segment_id), list(buffers.values()))
            ready.update(zip(buffers, storages, strict=True))
        self._uploaded.wait()  # the task may read them on any stream
        self._uploaded = ENDED
        return [ready[index] for index in range(len(payload.buffers))]

    def _upload_inline(self, payload: Payload, ready: dict[int, Memory]) -> None:
        """All at once."""
        pieces = {
            index: buffer.data
            for index, buffer in enumerate(payload.buffers)
            if type(buffer) is Inline and buffer.on_device and buffer.nbytes and index not in ready
        }
        if len(pieces) >= _MANY:
            device = self._device.torch_device
            targets = [decode.memory_for(payload, index, device) for index in pieces]
            self._device.upload_many(targets, list(pieces.values()))
            ready.update(zip(pieces, targets, strict=True))

    def upload_chunk(self, payloads: Iterable[Payload]) -> dict[int, list[Memory]]:
        """In one upload, the first of them that are only small buffers for the GPU. By its `id`, each one's memory."""
        device = self._device.torch_device
        memories: dict[int, list[Memory]] = {}
        targets: list[Target] = []
        pieces = []
        nbytes = 0
        for payload in payloads:
            data = [one.data for one in payload.buffers if type(one) is Inline and one.on_device and one.nbytes]
            if len(data) < len(payload.buffers) or nbytes > _LARGEST_UPLOAD:
                break
            memory: list[Any] = [decode.memory_for(payload, index, device) for index in range(len(data))]
            memories[id(payload)] = memory
            targets += memory
            pieces += data
            nbytes += sum(map(len, data))
        if pieces:
            self._device.upload_many(targets, pieces)
        return memories

    def _from_block(self, buffer: InBlock, borrowed: list[BlockId] | None) -> Memory:
        segment_id, offset = buffer.block
        segment = self.borrower.segment(segment_id)
        if borrowed is None:
            storage = decode.own_memory(buffer.nbytes)
            parallel_copy.copy(storage.data_ptr(), segment.address + offset, buffer.nbytes, (storage, segment))
            return storage
        self._device.pin(segment)  # for the task's own `.cuda()`
        memory = self.borrower.borrow(buffer.block, buffer.nbytes)
        borrowed.append(buffer.block)
        return memory

    def _shared_to_gpu(self, payload: Payload, index: int, buffer: InShared) -> Memory:
        segment = self.borrower.segment(buffer.segment)
        if buffer.is_writable:
            return self._device.map_shared(segment, buffer.offset, buffer.nbytes)
        if buffer.nbytes < LARGE:
            return self._upload_small(payload, index, ctypes.string_at(segment.address + buffer.offset, buffer.nbytes))
        return self._upload_large(payload, index, (buffer.segment, buffer.offset))

    def _upload_small(self, payload: Payload, index: int, data: bytes) -> Memory:
        memory = decode.memory_for(payload, index, self._device.torch_device)
        self._device.upload(memory, data, len(data))
        return memory

    def _upload_large(self, payload: Payload, index: int, source: BlockId) -> Memory:
        segment_id, offset = source
        segment = self.borrower.segment(segment_id)
        self._device.pin(segment)
        memory = decode.memory_for(payload, index, self._device.torch_device)
        self._uploaded = self._device.upload(memory, segment.address + offset, payload.buffers[index].nbytes, segment)
        return memory

    def forget(self, id: int) -> None:
        """If `id` is a segment's, the caller will not refer to that again."""
        if segment := self.borrower.forget(id):
            self.upload_cache.forget(segment)
            self._device.unpin(segment)
