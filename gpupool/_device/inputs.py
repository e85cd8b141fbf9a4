"""Bringing a payload's buffers to where they belong: on the device, or on the host."""

import ctypes

import torch

from gpupool._device.device import ENDED, Device
from gpupool._device.upload_cache import UploadCache
from gpupool._os.memory import Segment
from gpupool._protocol.payloads import BlockId, InBlock, InFile, Inline, InShared, Payload
from gpupool._serialize import decode
from gpupool._serialize.decode import Memory
from gpupool._serialize.layout import LARGE
from gpupool._shm import memmap, parallel_copy, shared_ranges
from gpupool._shm.lending import Borrower
from gpupool._shm.shared_ranges import SharedMapping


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
        mappings: dict[int, SharedMapping] = {}
        # By segment and index.
        whole: dict[int, dict[int, InShared]] = {}
        for index, buffer in enumerate(payload.buffers):
            if index in ready:
                continue
            to_gpu = buffer.on_device and not self._device.is_host
            match buffer:
                case Inline():
                    ready[index] = self._upload_small(buffer.data) if to_gpu else decode.own_copy(buffer.data)
                case InBlock():
                    ready[index] = self._from_block(buffer, to_gpu, borrowed)
                case InShared() if not to_gpu:
                    segment = self.borrower.segment(buffer.segment)
                    ready[index] = shared_ranges.open_buffer(buffer, segment, mappings)
                case InShared(is_whole=True):
                    whole.setdefault(buffer.segment, {})[index] = buffer
                case InShared():
                    ready[index] = self._shared_to_gpu(buffer)
                case InFile():
                    ready[index] = memmap.open_buffer(buffer)
        for segment_id, buffers in whole.items():
            storages = self.upload_cache.fetch(self.borrower.segment(segment_id), list(buffers.values()))
            ready.update(zip(buffers, storages, strict=True))
        self._uploaded.wait()  # the task may read them on any stream
        self._uploaded = ENDED
        return [ready[index] for index in range(len(payload.buffers))]

    def _from_block(self, buffer: InBlock, to_gpu: bool, borrowed: list[BlockId] | None) -> Memory:
        segment_id, offset = buffer.block
        segment = self.borrower.segment(segment_id)
        if to_gpu:
            return self._upload_large(segment, offset, buffer.nbytes)
        if borrowed is None:
            storage = decode.own_memory(buffer.nbytes)
            parallel_copy.copy(storage.data_ptr(), segment.address + offset, buffer.nbytes, (storage, segment))
            return storage
        self._device.pin(segment)  # for the task's own `.cuda()`
        memory = self.borrower.borrow(buffer.block, buffer.nbytes)
        borrowed.append(buffer.block)
        return memory

    def _shared_to_gpu(self, buffer: InShared) -> torch.UntypedStorage:
        segment = self.borrower.segment(buffer.segment)
        if buffer.is_writable:
            return self._device.map_shared(segment, buffer.offset, buffer.nbytes)
        if buffer.nbytes < LARGE:
            return self._upload_small(ctypes.string_at(segment.address + buffer.offset, buffer.nbytes))
        return self._upload_large(segment, buffer.offset, buffer.nbytes)

    def _upload_small(self, data: bytes) -> torch.UntypedStorage:
        storage = decode.own_memory(len(data), self._device.torch_device)
        self._device.upload(storage, data, len(data))
        return storage

    def _upload_large(self, segment: Segment, offset: int, nbytes: int) -> torch.UntypedStorage:
        self._device.pin(segment)
        storage = decode.own_memory(nbytes, self._device.torch_device)
        self._uploaded = self._device.upload(storage, segment.address + offset, nbytes, segment)
        return storage

    def forget(self, id: int) -> None:
        """If `id` is a segment's, the caller will not refer to that again."""
        if segment := self.borrower.forget(id):
            self.upload_cache.forget(segment)
            self._device.unpin(segment)
