"""Read-only shared tensors that were passed whole: uploaded once, and kept on the device while the caller has them."""

import bisect
from typing import NamedTuple

import torch

from gpupool._device.device import Device
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.payloads import InShared
from gpupool._serialize import decode
from gpupool._shm.shared_ranges import ALIGNMENT

# Besides what the current task uses, one part in this many of the device's free memory may be kept.
_SHARE_KEPT = 4
_WIDTH = 1021


class _Range(NamedTuple):
    """Neighbouring buffers of a segment, such as a model's weights, which make one upload."""

    segment: Segment
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    def covers(self, other: "_Range") -> bool:
        return self.segment is other.segment and self.start <= other.start and other.end <= self.end


class _Upload:
    """A range's bytes on the device, with their checksums."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self._words = torch.empty(0, dtype=torch.int64, device=storage.device).set_(storage)
        self._checksums = checksums(self._words)

    def is_intact(self) -> bool:
        """A version counter would miss a fused optimizer's write, and the next task would see it."""
        return torch.equal(checksums(self._words), self._checksums)


def checksums(words: torch.Tensor) -> torch.Tensor:
    """The sum of each row and of each column of a table of the words, and those that are left over.

    One sum would miss words that change places, and an even number of sign bits. With a prime width, no regular
    pattern of either cancels in both directions. A true hash would need several passes, and memory for each.
    """
    height = len(words) // _WIDTH
    table = words[: height * _WIDTH].view(height, _WIDTH)
    return torch.cat([table.sum(0), table.sum(1), words[height * _WIDTH :]])


def _ranges(segment: Segment, buffers: list[InShared]) -> list[_Range]:
    """In order."""
    ranges: list[_Range] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.offset):
        follows_last = ranges and ranges[-1].end == buffer.offset
        start = ranges.pop().start if follows_last else buffer.offset
        ranges.append(_Range(segment, start, buffer.offset + round_up(buffer.nbytes, ALIGNMENT)))
    return ranges


class UploadCache:
    """When it needs room, it drops what was used longest ago."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # The most recently used last.
        self._uploads: dict[_Range, _Upload] = {}

    def fetch(self, segment: Segment, buffers: list[InShared]) -> list[torch.UntypedStorage]:
        """A storage on the device for each buffer."""
        used: dict[_Range, _Upload] = {}
        ranges = _ranges(segment, buffers)
        keys = [self._covering(wanted) for wanted in ranges]
        for key in keys:
            if key not in used:
                used[key] = self._take(key)
        self._uploads.update(used)
        storages = []
        for buffer in buffers:
            key = keys[bisect.bisect(ranges, buffer.offset, key=lambda wanted: wanted.start) - 1]
            start = buffer.offset - key.start
            storages.append(used[key].storage[start : start + buffer.nbytes])
        return storages

    def _covering(self, wanted: _Range) -> _Range:
        if wanted in self._uploads:
            return wanted
        return next((kept for kept in self._uploads if kept.covers(wanted)), wanted)

    def _take(self, key: _Range) -> _Upload:
        """Out of the cache, or else from the host."""
        upload = self._uploads.pop(key, None)
        if upload is not None and upload.is_intact():
            return upload
        del upload
        room = self._device.free_memory() // _SHARE_KEPT - key.nbytes
        room -= sum(kept.nbytes for kept in self._uploads)
        while self._uploads and room < 0:
            oldest = next(iter(self._uploads))
            room += oldest.nbytes
            del self._uploads[oldest]
        if 2 * key.nbytes < key.segment.size:  # pinning pays only if more of the segment is to come
            self._device.pin(key.segment)
        storage = decode.own_memory(key.nbytes, self._device.torch_device)
        uploaded = self._device.upload(storage, key.segment.address + key.start, key.nbytes, key.segment)
        upload = _Upload(storage)
        uploaded.wait()  # the task may read it on any stream
        return upload

    def forget(self, segment: Segment) -> None:
        self._uploads = {key: upload for key, upload in self._uploads.items() if key.segment is not segment}

    def clear(self) -> None:
        self._uploads = {}
