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

from gpupool._common import codec, rebuild
from gpupool._common.arena import Arena, Block
from gpupool._common.loans import Borrower
from gpupool._common.messages import Payload, Place
from gpupool._common.rebuild import Memory
from gpupool._common.tensors import is_bare
from gpupool._worker.device import Device, Moves, private_copy
from gpupool._worker.outbox import Outbox

# The share of the device's free memory that a copy beside a task may take.
_SHARE_BESIDE = 10
# Asking the driver how much is free costs as much as a small task.
_BUDGET_SECONDS = 0.25


class Pipeline:
    def __init__(self, device: Device, outbox: Outbox) -> None:
        self.device = device
        self.inputs = Borrower()
        self._outbox = outbox
        self._results = Arena(on_drop=device.unlock)
        # Results' blocks that the caller has not given back.
        self._lent: dict[Place, Block] = {}
        self._staged: tuple[Payload, dict[int, Memory]] | None = None
        self._overlaps = True
        self._budget, self._budget_until = 0, 0.0
        self._may_leave = False
        # Whether the last result packed is still leaving the device.
        self.leaving = False

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def fetch(self, payload: Payload, borrowed: list[Place] | None = None) -> list[Memory]:
        """The payload's buffers, each where it belongs.

        Given `borrowed`, blocks that stay on the host are used in place, and listed there.
        """
        staged: dict[int, Memory] = {}
        if self._staged and self._staged[0] is payload:
            (_, staged), self._staged = self._staged, None
        memory: list[Memory] = []
        for index, (place, nbytes, on_device) in enumerate(payload[2]):
            if index in staged:
                memory.append(staged[index])
            elif isinstance(place, bytes):
                memory.append(self.device.upload_small(place) if on_device else rebuild.own_copy(place))
            elif on_device and not self.device.is_host:
                memory.append(self._upload(place, nbytes))
            elif borrowed is None:
                memory.append(private_copy(self.inputs.segment(place[0]), place[1], nbytes))
            else:
                self.device.lock(self.inputs.segment(place[0]))  # for the task's own `.cuda()`
                memory.append(self.inputs.borrow(place, nbytes))
                borrowed.append(place)
        return memory

    def _upload(self, place: Place, nbytes: int) -> Memory:
        segment = self.inputs.segment(place[0])
        try:
            return self.device.upload(segment, place[1], nbytes, ahead=False)
        except torch.OutOfMemoryError:
            pass
        self.make_room()
        return self.device.upload(segment, place[1], nbytes, ahead=False)

    def stage(self, payload: Payload, in_place: bool) -> None:
        """Start the next task's uploads. Whatever stops them, it is uploaded in its turn instead."""
        self._staged = None
        if self.device.is_host and in_place:
            return
        large = {
            index: (place, nbytes)
            for index, (place, nbytes, on_device) in enumerate(payload[2])
            if on_device and not isinstance(place, bytes)
        }
        if not large or not self._fits_beside(sum(nbytes for _, nbytes in large.values())):
            return
        staged: dict[int, Memory] = {}
        try:
            for index, ((id, offset), nbytes) in large.items():
                if self.device.lock(segment := self.inputs.segment(id)):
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
        self._may_leave = may_leave
        draft = codec.Lone(codec.LONE_RESULT, [value], ()) if is_bare(value) else codec.Draft(value, what)
        packed = codec.pack(draft, self._results, self.device.download_small, self._download)
        for block in packed.blocks:
            self._outbox.put(block.segment)
            self._lent[block.place] = block
        return packed.payload

    def _download(self, moves: Moves) -> None:
        fits = self._may_leave and self._fits_beside(sum(span.nbytes for span, _ in moves))
        self.leaving = fits and self.device.start_download(moves)
        if not self.leaving:
            self.device.download(moves)

    def _fits_beside(self, nbytes: int) -> bool:
        if self._overlaps and (now := time.monotonic()) > self._budget_until:
            self._budget, self._budget_until = self.device.free_memory() // _SHARE_BESIDE, now + _BUDGET_SECONDS
        return self._overlaps and nbytes <= self._budget

    def settle(self) -> None:
        self.device.wait_for_kernels()
        self.leaving = False

    def make_room(self) -> None:
        """After an out-of-memory: hold nothing on the device for another task, now or later."""
        self._overlaps, self._staged = False, None
        self.device.wait_for_kernels()
        gc.collect()
        self.device.release_cache()

    def take_back(self, place: Place, reusable: bool) -> None:
        block = self._lent.pop(place)
        if not reusable:
            block.spoil()

    def forget(self, id: int) -> None:
        if segment := self.inputs.forget(id):
            self.device.unlock(segment)

    def tidy(self) -> float | None:
        return self._results.tidy()
