"""Moving a task's bytes on and off the device.

    uploads     | 2 |   | 3 |   | 4 |
    compute     |   1   |   2   |   3   |        each bar is one wait for the whole device
    downloads           | 1 |   | 2 |

The wait after each task gives a CUDA fault one owner, and ends the two copies that ran beside it.
"""

import gc
import time
from typing import Any

import torch

from gpupool._common import codec, lone, shared
from gpupool._common.arena import Arena, Block
from gpupool._common.layout import Sends
from gpupool._common.memory import Segment
from gpupool._common.messages import Payload, Place
from gpupool._common.rebuild import Memory
from gpupool._worker.device import Device, Moves
from gpupool._worker.inputs import Inputs
from gpupool._worker.outbox import Outbox

# The share of the device's free memory that a copy beside a task may take.
_SHARE_BESIDE = 10
# Asking the driver how much is free costs as much as a small task.
_BUDGET_SECONDS = 0.25


class Pipeline:
    def __init__(self, device: Device, outbox: Outbox, sends: Sends) -> None:
        self.device, self._sends = device, sends
        self.inputs = Inputs(device)
        self._outbox = outbox
        self._results = Arena(on_drop=device.unlock)
        # Results' blocks that the caller has not given back.
        self._lent: dict[Place, Block] = {}
        self._staged: tuple[Payload, dict[int, Memory]] | None = None
        # What tasks have shared and returned, until that has been said.
        self._handed_over: list[Segment] = []
        self._overlaps = True
        self._budget, self._budget_until = 0, 0.0
        self._may_leave = False
        # Whether the last result packed is still leaving the device.
        self.leaving = False

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def fetch(self, payload: Payload, borrowed: list[Place] | None = None) -> list[Memory]:
        """The payload's buffers, each where it belongs. See `Inputs.fetch`."""
        ready: dict[int, Memory] = {}
        if self._staged and self._staged[0] is payload:
            (_, ready), self._staged = self._staged, None
        try:
            return self.inputs.fetch(payload, ready, borrowed)
        except torch.OutOfMemoryError:
            pass
        self.make_room()
        return self.inputs.fetch(payload, ready, borrowed)

    def stage(self, payload: Payload, in_place: bool) -> None:
        """Start the next task's uploads. Whatever stops them, it is uploaded in its turn instead."""
        self._staged = None
        uploads = self.inputs.uploads(payload, in_place)
        if not uploads or not self._fits_beside(sum(nbytes for _, nbytes in uploads.values())):
            return
        staged: dict[int, Memory] = {}
        try:
            for index, ((id, offset), nbytes) in uploads.items():
                if self.device.lock(segment := self.inputs.borrower.segment(id)):
                    staged[index] = self.device.upload(segment, offset, nbytes, ahead=True)
        except (KeyError, MemoryError):  # taken back and its segment forgotten, or never mapped
            pass
        except torch.OutOfMemoryError:
            self._overlaps = False
        self._staged = payload, staged

    def unstage(self) -> None:
        self._staged = None

    def pack(self, value: Any, what: str, may_leave: bool) -> Payload:
        """Fix `value` as it is now. The device must be idle."""
        self.leaving = False
        if codec.is_plain(value):
            return value, None, ()
        if payload := lone.pack(value, False, self.device.read_small):
            return payload
        draft = codec.Draft(value, what)
        # The caller opens a handle when it reads the result, which must be before we forget the segment.
        self._may_leave = may_leave and not shared.any_made_here()
        packed = codec.pack(draft, self._results, self.device.download_small, self._download, self._sends)
        for segment in packed.segments:
            self._outbox.put(segment)
            if segment.sharing:
                self._handed_over.append(segment)
        for block in packed.blocks:
            self._lent[block.place] = block
        return packed.payload

    def _download(self, moves: Moves) -> None:
        fits = self._may_leave and self._fits_beside(sum(span.nbytes for span, _ in moves))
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
        self._overlaps, self._staged = False, None
        self.device.wait_for_kernels()
        self.inputs.residents.forget()
        gc.collect()
        self.device.release_cache()

    def take_back(self, place: Place, reusable: bool) -> None:
        block = self._lent.pop(place)
        if not reusable:
            block.spoil()

    def tidy(self) -> float | None:
        self._handed_over.clear()
        self.device.tidy()
        return self._results.tidy()
