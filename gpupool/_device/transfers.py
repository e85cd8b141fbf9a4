"""Moving tasks' values on and off the device, and deciding which copies overlap with a task.

    uploads     | 2     | 3     | 4     |
    compute     | 1     | 2     | 3     |        each bar is a fence: all work so far, on every stream
    downloads           | 1     | 2     |

The copies that follow a fence are queued before the host waits for it, so the bus does not stand idle while the next
task is set up.
"""

import contextlib
import functools
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpupool._device.device import WORTH_OVERLAPPING, Device, Event
from gpupool._device.inputs import Inputs
from gpupool._os.memory import Segment
from gpupool._protocol.payloads import PLAIN, TENSOR, TENSORS, BlockId, Payload, make
from gpupool._serialize import decode, encode, small_tensor
from gpupool._serialize.decode import LoadedTensors, Memory
from gpupool._serialize.encode import BlockCopies, Read, Unpacked
from gpupool._serialize.layout import LARGE, ByReference, Span
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.reducers import torch_reducers
from gpupool._shm import shared_ranges
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Bytes, Lender, bytes_at

# Copies in the background may take one part in this many of the device's free memory.
_SHARE_FOR_OVERLAP = 10
# Asking the driver how much is free costs as much as a small task.
_BUDGET_SECONDS = 0.25
# A result of more tensors than this is not worth a block for each.
_MOST_SMALL_BLOCKS = 8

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


def _unpacked(value: Any, what: str) -> Unpacked:
    return encode.as_tensors(value, on_device=False) or PickledValue(value, what)


class Transfers:
    """All of one worker's copies. It owns the memory that results travel in."""

    def __init__(self, device: Device, attach: Callable[[Segment], None], by_reference: ByReference) -> None:
        """`attach` has the caller map a segment before it reads the next message."""
        self.device = device
        self._attach = attach
        self._by_reference = by_reference
        self.inputs = Inputs(device)
        self._prefetched: dict[int, _Prefetch] = {}
        # By `id`: the running chunk's items that have been uploaded together, and their memory.
        self._in_chunk: dict[int, list[Memory]] = {}

        self._results = Arena(on_drop=device.unpin)
        self._results.unpin = self._unpin
        self.lender = Lender()
        # By address: the blocks that `allocate_result` has given, while anything uses them.
        self._filled: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        # Segments that tasks have shared and returned, until the caller has been sent them.
        self.returned_segments: list[Segment] = []
        # For the running task.
        self.may_download_in_background = True
        # Whether the last value packed is downloading in the background.
        self.is_downloading = False
        # Whether any payload has stand-ins from `Device.read_later`.
        self.has_unread = False

        # False for good after an out-of-memory.
        self._overlaps = True
        self._budget = 0
        self._budget_until = 0.0

    # To the device.

    def fetch(self, payload: Payload, borrowed: list[BlockId] | None = None) -> list[Memory]:
        """The payload's buffers, each where it belongs. See `Inputs.fetch`."""
        if self._in_chunk and (memory := self._in_chunk.pop(id(payload), None)):
            return memory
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
        if self._in_chunk and (memory := self._in_chunk.pop(id(payload), None)):
            if len(memory) == 1 and type(tensor := memory[0]) is torch.Tensor:
                return small_tensor.value_with(payload.data, tensor), []
            return _load_tensors(payload, memory)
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

    def upload_chunk(self, items: list[Payload], index: int) -> None:
        """Unless that has been done: upload small items at once, from the one at `index`. Or else each in its turn."""
        if id(items[index]) not in self._in_chunk and self._overlaps and not self.device.is_host:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._in_chunk = self.inputs.upload_chunk(map(items.__getitem__, range(index, len(items))))

    def end_chunk(self) -> None:
        """Its results are whole after this."""
        self._in_chunk = {}
        if self.has_unread:
            self.has_unread = False
            self.device.finish_reads()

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

    def is_one_large_tensor(self, value: Any) -> bool:
        """Whether packing `value` is one copy into a block, which need not wait for its kernels."""
        try:
            return (
                type(value) is torch.Tensor
                and value.nbytes >= LARGE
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
        """Copy `value` as it is now. The device must be idle.

        `what` names it in errors. With `background`, its download may still be under way: see `is_downloading`.
        """
        self.is_downloading = False
        if encode.is_plain(value):
            return make(Payload, (PLAIN, value, (), ()))
        if torch_reducers.is_simple(value) and (
            payload := small_tensor.pack(TENSOR, value, False, self.device.read_small)
        ):
            return payload
        return self._pack(_unpacked(value, what), self.device.read, LARGE, background, is_fenced=False)

    def pack_behind_fence(self, value: Any, is_last: bool, wait: Callable[[], None]) -> Payload:
        """Copy a result as it will be at the latest fence. If that cannot be queued, it calls `wait` for the fence.

        The last result of a task is whole at that fence, unless it `is_downloading`. Any other is after `end_chunk`.
        """
        self.is_downloading = False
        device = self.device
        if encode.is_plain(value):
            return make(Payload, (PLAIN, value, (), ()))
        is_one_in_chunk = not is_last and torch_reducers.is_simple(value) and not value.is_cpu
        if is_one_in_chunk and (payload := small_tensor.pack(TENSOR, value, False, device.read_small_later)):
            self.has_unread = True
            return payload
        unpacked = _unpacked(value, "the result")
        leaves = unpacked.leaves
        # Queued work may be filling memory of the host.
        are_on_device = all(isinstance(leaf, torch.Tensor) and leaf.is_cpu == device.is_host for leaf in leaves)
        if not are_on_device or (is_last and len(leaves) > _MOST_SMALL_BLOCKS):
            wait()
            return self._pack(unpacked, device.read, LARGE, background=is_last, is_fenced=False)
        return self._pack(unpacked, self._read_later, 1 if is_last else LARGE, background=is_last, is_fenced=True)

    def _read_later(self, spans: list[Span]) -> list[bytes]:
        if not any(span.nbytes for span in spans):
            return [b""] * len(spans)
        self.has_unread = True
        return self.device.read_later(spans)

    def _pack(self, value: Unpacked, read: Read, smallest_block: int, background: bool, is_fenced: bool) -> Payload:
        write = functools.partial(self._download, background, is_fenced)
        packed = encode.pack(value, self._results, read, write, self._by_reference, self._filled, smallest_block)
        if packed.segments:
            for segment in packed.segments:
                self._attach(segment)
                if segment.sharing:
                    self.returned_segments.append(segment)
            self.lender.lend(packed.blocks)
        return packed.payload

    def _download(self, background: bool, is_fenced: bool, copies: BlockCopies) -> None:
        nbytes = sum([span.nbytes for span, _ in copies])
        self.is_downloading = (
            background
            and self.may_download_in_background
            and nbytes >= WORTH_OVERLAPPING
            # The caller opens shared data when it reads the result, which must be before we forget the segment.
            and not (self.returned_segments or shared_ranges.any_made_here())
            and self.can_overlap(nbytes)
            and self.device.download_in_background(copies)
        )
        if not self.is_downloading:
            self.device.download(copies, is_fenced)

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
        self._in_chunk = {}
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
