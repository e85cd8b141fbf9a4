"""Bringing a lane's batches from its CPU workers' memory to the device, each beside the batch before it."""

import time
from typing import Any, NamedTuple

import torch

from gpupool._device.device import WORTH_OVERLAPPING, Event
from gpupool._device.transfers import Transfers
from gpupool._os.memory import Segment
from gpupool._serialize import decode
from gpupool._serialize.decode import Memory
from gpupool._serialize.sealed import Sealed
from gpupool._shm.lending import segment_of

# A segment that has held no batch for this long may be one that its owner has dropped, or died with.
_SECONDS_PINNED = 10.0


class _Upload(NamedTuple):
    batch: Sealed
    # By the buffer's index.
    memory: dict[int, Memory]
    events: list[Event]


class Uploads:
    """It owns the pins on the segments that its batches have lain in."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._device = transfers.device
        self._ahead: _Upload | None = None
        self._last_used: dict[Segment, float] = {}

    def open(self, batch: Sealed, following: Sealed | None) -> Any:
        """The batch's value, on the device. No kernel may have been launched since the last fence or wait."""
        if self._device.is_host:
            return batch.open()
        upload, self._ahead = self._ahead, None
        if upload is None or upload.batch is not batch:
            del upload
            upload = self._start(batch, background=False)
        for event in upload.events:
            event.wait()
        self._unpin(before=time.perf_counter() - _SECONDS_PINNED)
        if (
            following is not None
            and following.nbytes >= WORTH_OVERLAPPING
            and self._transfers.can_overlap(following.nbytes)
        ):
            try:
                self._ahead = self._start(following, background=True)
            except torch.OutOfMemoryError:
                self._ahead = None
        return batch.open(self._device.torch_device, upload.memory)

    def _start(self, batch: Sealed, background: bool) -> _Upload:
        device = self._device
        upload = _Upload(batch, {}, [])
        for index, buffer in enumerate(batch.buffers):
            if batch.on_device[index]:
                storage = upload.memory[index] = decode.own_memory(len(buffer), device.torch_device)
                if isinstance(buffer, bytes):
                    event = device.upload(storage, buffer, len(buffer))
                else:
                    is_pinned = self._pin(segment_of(buffer))
                    event = device.upload(storage, buffer.ctypes.data, len(buffer), buffer, background and is_pinned)
                upload.events.append(event)
        return upload

    def _pin(self, segment: Segment | None) -> bool:
        if segment is None:
            return False
        self._last_used[segment] = time.perf_counter()
        return self._device.pin(segment)

    def _unpin(self, before: float) -> None:
        for segment in [segment for segment, used in self._last_used.items() if used < before]:
            del self._last_used[segment]
            self._device.unpin(segment)

    def drop_ahead(self) -> None:
        self._ahead = None

    def close(self) -> None:
        self._ahead = None
        self._unpin(before=float("inf"))
