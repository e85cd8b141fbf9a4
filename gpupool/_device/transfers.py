"""Moving tasks' values on and off the device, and deciding which copies overlap with a task.

    uploads     | 2     | 3     | 4     |
    compute     | 1     | 2     | 3     |        each bar is a fence: all work so far, on every stream
    downloads           | 1     | 2     |

Waiting for the fence after each task gives a CUDA fault one owner. The copies that follow a fence are queued
before that wait, so the bus does not stand idle while the next task is set up.
"""

import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpupool._device.device import Device, Event
from gpupool._device.inputs import Inputs
from gpupool._os.memory import Segment
from gpupool._protocol.payloads import PLAIN, TENSOR, TENSORS, BlockId, Payload, make
from gpupool._serialize import decode, encode, small_tensor
from gpupool._serialize.decode import LoadedTensors, Memory
from gpupool._serialize.encode import BlockCopies
from gpupool._serialize.layout import LARGE, ByReference
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.reducers import torch_reducers
from gpupool._shm import shared_ranges
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Bytes, Lender, bytes_at

# Copies in the background may take one part in this many of the device's free memory.
_SHARE_FOR_OVERLAP = 10
# Asking the driver how much is free costs as much as a small task.
_BUDGET_SECONDS = 0.25
# A smaller copy is over sooner than it could be arranged to run in the background.
WORTH_OVERLAPPING = 2 << 20

# An item yet to run, and whether its task may use its blocks in place.
Upcoming = tuple[Payload, bool]
# The value of a TENSORS payload, and those of its tensors that are shared as read-only.
Tensors = tuple[Any, list[torch.Tensor]]


class _Prefetch:
    """An item whose uploads have begun."""

    def __init__(self, payload: Payload, nbytes: int) -> None:
        # Held, since it is known by its `id`.
        self.payload = payload
        self.nbytes = nbytes
        # By the buffer's index.
        self.memory: dict[int, Memory] = {}
        self.events: list[Event] = []
        # Tensors that need no pickle are made at once, while the GPU is busy anyway.
        self.tensors: Tensors | None = None


def _load_tensors(payload: Payload, memory: list[Memory]) -> Tensors:
    loaded = LoadedTensors()
    return decode.load(payload, memory, loaded=loaded), loaded.read_only


class Transfers:
    """All of one worker's copies. It owns the memory that results travel in."""

    def __init__(self, device: Device, attach: Callable[[Segment], None], by_reference: ByReference) -> None:
        """`attach` has the caller map a segment before it reads the next message."""
        self.device = device
        self._attach = attach
        self._by_reference = by_reference
        self.inputs = Inputs(device)
        self._prefetched: dict[int, _Prefetch] = {}

        self._results = Arena(on_drop=device.unpin)
        self._results.unpin = self._unpin
        self.lender = Lender()
        # By address: the blocks that `allocate_result` has given, while anything uses them.
        self._filled: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        # Segments that tasks have shared and returned, until the caller has been sent them.
        self.returned_segments: list[Segment] = []
        self._may_download_in_background = False
        # If the last value packed is downloading in the background: wait for this before any code of the user's.
        self.download: Event | None = None

        # False for good after an out-of-memory.
        self._overlaps = True
        self._budget = 0
        self._budget_until = 0.0

    # To the device.

    def fetch(self, payload: Payload, borrowed: list[BlockId] | None = None) -> list[Memory]:
        """The payload's buffers, each where it belongs. See `Inputs.fetch`."""
        prefetch = self._take_prefetch(payload)
        ready = {} if prefetch is None else prefetch.memory
        try:
            return self.inputs.fetch(payload, ready, borrowed)
        except torch.OutOfMemoryError:
            pass
        self.make_room()
        return self.inputs.fetch(payload, ready, borrowed)

    def load_tensors(self, payload: Payload, borrowed: list[BlockId] | None) -> Tensors:
        """`fetch` and decode in one, for a payload that has no pickle."""
        if inline := small_tensor.only_buffer(payload):
            if not inline.on_device:
                return small_tensor.load(payload, inline), []
            value, tensor = small_tensor.allocate(payload, self.device.torch_device)
            self.device.upload(tensor, inline.data, inline.nbytes)
            return value, []
        prefetch = self._prefetched.get(id(payload))
        if prefetch is not None and prefetch.tensors is not None:
            self._take_prefetch(payload)
            return prefetch.tensors
        return _load_tensors(payload, self.fetch(payload, borrowed))

    def _take_prefetch(self, payload: Payload) -> _Prefetch | None:
        prefetch = self._prefetched.pop(id(payload), None)
        if prefetch is not None:
            for event in prefetch.events:
                event.wait()
        return prefetch

    def prefetch(self, upcoming: list[Upcoming]) -> None:
        """Start the uploads of the next items. Whatever stops one, it is uploaded in its turn instead."""
        for payload, in_place in upcoming:
            if id(payload) in self._prefetched or not (sources := self.inputs.large_uploads(payload, in_place)):
                continue
            nbytes = sum([payload.buffers[index].nbytes for index in sources])
            held = sum([other.nbytes for other in self._prefetched.values()])
            if nbytes >= WORTH_OVERLAPPING and self.can_overlap(held + nbytes):
                prefetch = self._prefetched[id(payload)] = _Prefetch(payload, nbytes)
                self._start_uploads(prefetch, sources)

    def _start_uploads(self, prefetch: _Prefetch, sources: dict[int, BlockId]) -> None:
        payload = prefetch.payload
        device = self.device
        try:
            for index, (segment_id, offset) in sources.items():
                segment = self.inputs.borrower.segment(segment_id)
                if device.pin(segment):
                    nbytes = payload.buffers[index].nbytes
                    storage = decode.own_memory(nbytes, device.torch_device)
                    event = device.upload(storage, segment.address + offset, nbytes, segment, background=True)
                    prefetch.events.append(event)
                    prefetch.memory[index] = storage
        except (KeyError, MemoryError):  # taken back and its segment forgotten, or never mapped
            pass
        except torch.OutOfMemoryError:
            self._overlaps = False
        if payload.encoding == TENSORS and len(prefetch.memory) == len(payload.buffers):
            prefetch.tensors = _load_tensors(payload, list(prefetch.memory.values()))

    def drop_prefetched(self, items: list[Payload]) -> None:
        """They will not run here."""
        if self._prefetched:
            for item in items:
                self._prefetched.pop(id(item), None)

    # From the device.

    def can_pack_behind_fence(self, value: Any, least: int = LARGE) -> bool:
        """Whether packing `value` only copies bytes of the device, and so need not wait for its kernels."""
        try:
            return (
                type(value) is torch.Tensor
                and value.nbytes >= least
                and torch_reducers.is_simple(value)
                and value.is_cpu == self.device.is_host
                and (value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last))
            )
        except RuntimeError:  # it is sparse, or has no storage
            return False

    def allocate_result(self, nbytes: int) -> Bytes:
        """Memory that travels without a copy, if a task fills it and returns it whole, and then leaves it alone."""
        block = self._results.allocate(nbytes)
        self._filled[block.address] = block
        return bytes_at(block.address, nbytes, block)

    def pack(self, value: Any, what: str, background: bool) -> Payload:
        """Copy `value` as it is now. The device must be idle, or else fenced and `can_pack_behind_fence`.

        `what` names it in errors. With `background`, its download may still be under way: see `download`.
        """
        self.download = None
        if encode.is_plain(value):
            return make(Payload, (PLAIN, value, (), ()))
        if torch_reducers.is_simple(value) and (
            payload := small_tensor.pack(TENSOR, value, False, self.device.read_small)
        ):
            return payload
        unpacked = encode.as_tensors(value, on_device=False) or PickledValue(value, what)
        self._may_download_in_background = background
        packed = encode.pack(
            unpacked, self._results, self.device.read, self._download, self._by_reference, self._filled
        )
        if packed.segments:
            for segment in packed.segments:
                self._attach(segment)
                if segment.sharing:
                    self.returned_segments.append(segment)
            self.lender.lend(packed.blocks)
        return packed.payload

    def _download(self, copies: BlockCopies) -> None:
        nbytes = sum([span.nbytes for span, _ in copies])
        background = (
            self._may_download_in_background
            and nbytes >= WORTH_OVERLAPPING
            # The caller opens shared data when it reads the result, which must be before we forget the segment.
            and not (self.returned_segments or shared_ranges.any_made_here())
            and self.can_overlap(nbytes)
        )
        self.download = self.device.download(copies, background)

    # Memory.

    def can_overlap(self, nbytes: int) -> bool:
        """Whether copies in the background may hold this much of the device's memory."""
        if not self._overlaps:
            return False
        now = time.perf_counter()
        if now > self._budget_until:
            self._budget = self.device.free_memory() // _SHARE_FOR_OVERLAP
            self._budget_until = now + _BUDGET_SECONDS
        return nbytes <= self._budget

    def make_room(self) -> None:
        """After an out-of-memory: hold nothing on the device for another task, now or later."""
        self._overlaps = False
        self._prefetched = {}
        self.device.synchronize()
        self.inputs.upload_cache.clear()
        gc.collect()
        self.device.empty_cache()

    def let_caller_pin(self) -> None:
        """The caller may pin the memory of later results, so none of a segment is given back before all of it is."""
        self._results.unpin = None

    def _unpin(self, segment: Segment) -> bool:
        self.device.unpin(segment)
        return not self.device.is_pinned(segment)

    def tidy(self) -> float | None:
        """Give back idle memory. Returns when to call again, if ever."""
        self.returned_segments.clear()
        self.device.tidy()
        return self._results.tidy()
