"""The GPU's memory, which is the host's at addresses that are known here, and the host's pinned memory."""

import bisect
import collections
import ctypes
import weakref

import numpy as np
import torch

from tests.support.fake_cuda.queues import Access

# Any float that is made of it is NaN.
_POISON = 0xFF
_ALIGNMENT = 512
# As in torch's allocator, smaller blocks and larger ones are kept apart.
_SMALL = 1 << 20


def storage_at(address, nbytes, on_free=None):
    """It owns nothing, like the pointer that a kernel is given."""
    array = (ctypes.c_char * nbytes).from_address(address)
    if on_free:
        weakref.finalize(array, on_free).atexit = False
    return torch.frombuffer(array, dtype=torch.uint8).untyped_storage()


class Ranges:
    """Runs of addresses that do not overlap, each with a value."""

    def __init__(self):
        self._starts = []
        self._entries = {}

    def add(self, start, nbytes, value=True):
        self._entries[start] = start + nbytes, value
        bisect.insort(self._starts, start)

    def remove(self, start):
        """Returns its end."""
        self._starts.remove(start)
        return self._entries.pop(start)[0]

    def find(self, address, nbytes=1):
        """The value of the one that holds all these bytes, if any does."""
        if index := bisect.bisect(self._starts, address):
            end, value = self._entries[self._starts[index - 1]]
            if address + nbytes <= end:
                return value
        return None


class _Block:
    def __init__(self, size, stream):
        self._bytes = np.empty(size + _ALIGNMENT, np.uint8)
        self.address = -(-self._bytes.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self.size, self.stream = size, stream
        # The address of the storage that it was last given to. Any other storage over it is not torch's own.
        self.owner = None


class Memory:
    """Like torch's allocator, it gives a freed block to the next who asks on its stream, whatever is still queued."""

    def __init__(self, queues, total):
        self._queues = queues
        self.total = total
        self.blocks = Ranges()
        self.pinned = Ranges()
        # The host's memory that tensors on the GPU lie in: a start and an end for each.
        self._mapped = []
        self._free = []
        # Any thread may add to it at any moment.
        self._just_freed = collections.deque()
        self._allocated = self._reserved = self._allocations = 0
        self.pinned_by_torch = 0

    def is_on_gpu(self, address, nbytes=1):
        if self.blocks.find(address, nbytes):
            return True
        return any(start <= address and address + nbytes <= end for start, end in self._mapped[:])

    def allocate(self, nbytes, stream):
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        with self._queues.lock:
            self._collect()
            if self._allocated + size > self.total:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
            block = self._reuse(size, stream) or self._new_block(size, stream)
            self._allocated += size
            self._allocations += 1
            # Otherwise work that is rightly ahead in the stream may still need the old bytes.
            if not self._queues.unseen_using([Access(block.address, block.address + size, writes=True)]):
                ctypes.memset(block.address, _POISON, size)
        storage = storage_at(block.address, nbytes, lambda: self._just_freed.append((block, size)))
        block.owner = storage._cdata
        return storage

    def _collect(self):
        while self._just_freed:
            block, size = self._just_freed.popleft()
            self._allocated -= size
            self._free.append(block)

    def _reuse(self, size, stream):
        """The smallest that fits, and of those the last to be freed."""
        fitting = [
            block
            for block in reversed(self._free)
            if block.stream is stream and block.size >= size and (block.size < _SMALL) == (size < _SMALL)
        ]
        if block := min(fitting, key=lambda block: block.size, default=None):
            self._free.remove(block)
        return block

    def _new_block(self, size, stream):
        block = _Block(size, stream)
        self.blocks.add(block.address, size, block)
        self._reserved += size
        return block

    def empty_cache(self):
        """Giving memory back to the driver waits for the whole GPU."""
        with self._queues.lock:
            self._collect()
            if self._free:
                self._queues.wait(self._queues.everything())
            while self._free:
                block = self._free.pop()
                self.blocks.remove(block.address)
                self._reserved -= block.size

    def figures(self):
        """In the form of `torch.cuda.memory_stats_as_nested_dict`."""
        with self._queues.lock:
            self._collect()
            return {
                "allocation": {"all": {"allocated": self._allocations}},
                "allocated_bytes": {"all": {"current": self._allocated}},
                "reserved_bytes": {"all": {"current": self._reserved}},
            }

    def map(self, address, nbytes, owner):
        """Pinned memory as the GPU's own. The storage keeps `owner` alive."""
        entry = address, address + nbytes
        self._mapped.append(entry)
        return storage_at(address, nbytes, lambda owner=owner: self._mapped.remove(entry))

    def allocate_pinned(self, nbytes):
        """It is never used again, so it needs none of the events by which torch knows when it could be."""
        block = _Block(nbytes, None)
        self.pinned_by_torch += nbytes
        ctypes.memset(block.address, _POISON, nbytes)
        self.pinned.add(block.address, nbytes, block)
        return storage_at(block.address, nbytes)
