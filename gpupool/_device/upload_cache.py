"""Snapshots that were passed whole: uploaded once, and kept on the device while the caller has them."""

import torch

from gpupool._device.cpu import Device
from gpupool._features.share.shared_copy import ALIGNMENT
from gpupool._os.memory import Segment, round_up

# Besides what the current task uses, this share of the device's free memory may be kept.
_SHARE_KEPT = 4
_Key = tuple[int, int, int]


class _Slab:
    """Neighbouring buffers, such as a model's weights, in one upload."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self._words = torch.empty(0, dtype=torch.int64, device=storage.device).set_(storage)
        self._sum = self._words.sum().item()

    def is_intact(self) -> bool:
        """A version counter would miss a fused optimizer's write, and the next task would see it."""
        return bool(self._words.sum().item() == self._sum)


class UploadCache:
    def __init__(self, device: Device) -> None:
        self._device = device
        # By the segment's id, start and end; the most recently used last.
        self._slabs: dict[_Key, _Slab] = {}

    def fetch(self, id: int, segment: Segment, ranges: list[tuple[int, int]]) -> list[torch.UntypedStorage]:
        """One storage for each offset and size."""
        runs: list[_Key] = []
        for offset, nbytes in sorted(ranges):
            start = runs.pop()[1] if runs and runs[-1][2] == offset else offset
            runs.append((id, start, offset + round_up(nbytes, ALIGNMENT)))
        found = {}
        for _, start, end in runs:
            key = next((k for k in self._slabs if k[0] == id and k[1] <= start and end <= k[2]), (id, start, end))
            if key not in found:
                found[key] = self._take(key, segment)
        self._slabs.update(found)
        return [
            next(slab.storage[at - k[1] : at - k[1] + nbytes] for k, slab in found.items() if k[1] <= at < k[2])
            for at, nbytes in ranges
        ]

    def _take(self, key: _Key, segment: Segment) -> _Slab:
        slab = self._slabs.pop(key, None)
        if slab is not None and slab.is_intact():
            return slab
        del slab
        _, start, end = key
        room = self._device.free_memory() // _SHARE_KEPT - (end - start)
        while self._slabs and sum(k[2] - k[1] for k in self._slabs) > room:
            del self._slabs[next(iter(self._slabs))]
        if 2 * (end - start) < segment.size:  # locking pays only if more of the segment is to come
            self._device.lock(segment)
        return _Slab(self._device.upload(segment, start, end - start))

    def forget(self, id: int | None = None) -> None:
        """One segment's, or all."""
        self._slabs = {key: slab for key, slab in self._slabs.items() if id is not None and key[0] != id}
