"""Moving a task's bytes on and off the device.

    uploads     | 2     | 3     | 4     |
    compute     | 1     | 2     | 3     |        each bar is a fence: all work so far, on every stream
    downloads           | 1     | 2     |

Waiting for the fence after each task gives a CUDA fault one owner. The copies that follow a fence are queued
before that wait, so the link does not stand idle while the next task is set up.
"""

import gc
import time
from typing import Any, cast

import torch

from gpupool._device.cpu import Device
from gpupool._device.uploads import Inputs
from gpupool._os.memory import Segment
from gpupool._protocol.messages import BlockId, Payload
from gpupool._serialize import decode, encode, single_tensor, torch_reducers
from gpupool._serialize.decode import Built, Memory
from gpupool._serialize.encode import Moves
from gpupool._serialize.layout import LARGE, Sends
from gpupool._shm import shared_ranges
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Lender
from gpupool._worker.outbox import Outbox

# The share of the device's free memory that a copy beside a task may take.
_SHARE_BESIDE = 10
# Asking the driver how much is free costs as much as a small task.
_BUDGET_SECONDS = 0.25
# A smaller copy is over sooner than it could be arranged to run beside a task.
_WORTH_OVERLAPPING = 2 << 20

# An item yet to run, and whether its task may use its blocks in place.
Upcoming = tuple[Payload, bool]


class _Staged:
    """An item whose uploads have begun."""

    def __init__(self, payload: Payload, nbytes: int) -> None:
        self.payload, self.nbytes = payload, nbytes
        self.ready: dict[int, Memory] = {}
        # A bare tensor is made at once, while the GPU is busy anyway.
        self.tensor: tuple[torch.Tensor, Built] | None = None


class Pipeline:
    def __init__(self, device: Device, outbox: Outbox, sends: Sends) -> None:
        self.device, self._sends = device, sends
        self.inputs = Inputs(device)
        self._outbox = outbox
        self._results = Arena(on_drop=device.unlock)
        # Results' blocks that the caller has not given back.
        self.lender = Lender()
        self._staged: dict[int, _Staged] = {}
        # What tasks have shared and returned, until that has been said.
        self._handed_over: list[Segment] = []
        self._overlaps = True
        self._budget, self._budget_until = 0, 0.0
        self._may_leave = False
        # Whether the last result packed is still leaving the device.
        self.leaving = False

    @property
    def has_lent(self) -> bool:
        return bool(self.lender.blocks)

    @property
    def has_handed_over(self) -> bool:
        return bool(self._handed_over)

    def fetch(self, payload: Payload, borrowed: list[BlockId] | None = None) -> list[Memory]:
        """The payload's buffers, each where it belongs. See `Inputs.fetch`."""
        staged = self._claim(payload)
        ready = {} if staged is None else staged.ready
        try:
            return self.inputs.fetch(payload, ready, borrowed)
        except torch.OutOfMemoryError:
            pass
        self.make_room()
        return self.inputs.fetch(payload, ready, borrowed)

    def fetch_bare(self, payload: Payload, borrowed: list[BlockId] | None) -> tuple[torch.Tensor, Built]:
        if (staged := self._staged.get(id(payload))) and staged.tensor:
            self._claim(payload)
            return staged.tensor
        return decode.load(payload, self.fetch(payload, borrowed), built=(built := Built())), built

    def _claim(self, payload: Payload) -> _Staged | None:
        staged = self._staged.pop(id(payload), None)
        for storage in staged.ready.values() if staged else ():
            self.device.wait_for_upload(cast(torch.UntypedStorage, storage))
        return staged

    def stage(self, upcoming: list[Upcoming]) -> None:
        """Start the uploads of the next tasks. Whatever stops one, it is uploaded in its turn instead."""
        for payload, in_place in upcoming:
            if id(payload) in self._staged or not (uploads := self.inputs.uploads(payload, in_place)):
                continue
            nbytes = sum([nbytes for _, nbytes in uploads.values()])
            if nbytes >= _WORTH_OVERLAPPING and self._fits_beside(
                sum([s.nbytes for s in self._staged.values()], nbytes)
            ):
                staged = self._staged[id(payload)] = _Staged(payload, nbytes)
                self._start_uploads(staged, uploads)

    def _start_uploads(self, staged: _Staged, uploads: dict[int, tuple[BlockId, int]]) -> None:
        try:
            for index, ((id, offset), nbytes) in uploads.items():
                if self.device.lock(segment := self.inputs.borrower.segment(id)):
                    staged.ready[index] = self.device.upload_ahead(segment, offset, nbytes)
        except (KeyError, MemoryError):  # taken back and its segment forgotten, or never mapped
            pass
        except torch.OutOfMemoryError:
            self._overlaps = False
        if staged.payload[0] is decode.BARE and staged.ready:
            staged.tensor = decode.load(staged.payload, [staged.ready[0]], built=(built := Built())), built

    def unstage(self, items: list[Payload]) -> None:
        """They will not run here."""
        for item in items if self._staged else ():
            self._staged.pop(id(item), None)

    def is_worth_a_fence(self, value: Any) -> bool:
        return type(value) is torch.Tensor and self.can_pack_early(value, least=_WORTH_OVERLAPPING)

    def can_pack_early(self, value: Any, least: int = LARGE) -> bool:
        """Whether packing `value` reads nothing but bytes of the device, and so can queue behind a fence."""
        try:
            return (
                type(value) is torch.Tensor
                and value.nbytes >= least
                and torch_reducers.is_bare(value)
                and value.is_cpu == self.device.is_host
                and (value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last))
            )
        except RuntimeError:  # it is sparse, or has no storage
            return False

    def pack(self, value: Any, what: str, may_leave: bool) -> Payload:
        """Fix `value` as it is now. The device must be idle, or else fenced and `can_pack_early`."""
        self.leaving = False
        if encode.is_plain(value):
            return value, None, ()
        if payload := single_tensor.pack(value, False, self.device.read_small):
            return payload
        draft = encode.Bare(value, False) if torch_reducers.is_bare(value) else encode.PickledValue(value, what)
        # The caller opens a handle when it reads the result, which must be before we forget the segment.
        self._may_leave = may_leave and not (self._handed_over or shared_ranges.any_made_here())
        packed = encode.pack(draft, self._results, self.device.download_small, self._download, self._sends)
        for segment in packed.segments:
            self._outbox.put(segment)
            if segment.sharing:
                self._handed_over.append(segment)
        self.lender.lend(packed.blocks)
        return packed.payload

    def _download(self, moves: Moves) -> None:
        nbytes = sum([span.nbytes for span, _ in moves])
        fits = self._may_leave and nbytes >= _WORTH_OVERLAPPING and self._fits_beside(nbytes)
        self.leaving = fits and self.device.start_download(moves)
        if not self.leaving:
            self.device.download(moves)

    def _fits_beside(self, nbytes: int) -> bool:
        if self._overlaps and (now := time.perf_counter()) > self._budget_until:
            self._budget, self._budget_until = self.device.free_memory() // _SHARE_BESIDE, now + _BUDGET_SECONDS
        return self._overlaps and nbytes <= self._budget

    def settle(self) -> None:
        self.device.wait_for_kernels()
        self.leaving = False

    def make_room(self) -> None:
        """After an out-of-memory: hold nothing on the device for another task, now or later."""
        self._overlaps, self._staged = False, {}
        self.device.wait_for_kernels()
        self.inputs.residents.forget()
        gc.collect()
        self.device.release_cache()

    def tidy(self) -> float | None:
        self._handed_over.clear()
        self.device.tidy()
        return self._results.tidy()
