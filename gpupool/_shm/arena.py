"""The allocator of shared memory: blocks cut from segments that are used again and again.

Fresh pages cost ten times what reused ones do, and a segment is pinned for the GPU only once.
"""

import bisect
import collections
import threading
import time
from collections.abc import Callable

from gpupool._os import machine
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.payloads import BlockId

_SMALLEST_SEGMENT = 16 << 20
IDLE_SECONDS = 5.0


class _Region:
    """A segment, and which parts of it are free."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        # The start and end of each free range, in order. No two touch.
        self.free = [(0, segment.size)]
        self.used = 0
        self.empty_since = 0.0
        # True once a fork may be reading it. Nothing more is allocated here, and its pages are never discarded.
        self.retired = False

    def allocate(self, size: int) -> int | None:
        """Take the first free range that fits. Returns its offset, or None."""
        if self.retired or self.segment.size - self.used < size:
            return None
        for index, (start, end) in enumerate(self.free):
            if end - start >= size:
                if end - start == size:
                    del self.free[index]
                else:
                    self.free[index] = start + size, end
                self.used += size
                return start
        return None

    def release(self, start: int, size: int) -> None:
        """Free a range, and merge it with the free ranges that it touches."""
        end = start + size
        first = last = bisect.bisect(self.free, (start, end))
        if first > 0:
            previous_start, previous_end = self.free[first - 1]
            if previous_end == start:
                start = previous_start
                first -= 1
        if last < len(self.free):
            next_start, next_end = self.free[last]
            if next_start == end:
                end = next_end
                last += 1
        self.free[first:last] = [(start, end)]
        self.used -= size


class Block:
    """A range of a segment. It goes back to its arena with the last reference to it."""

    __slots__ = ("__weakref__", "_freed", "_region", "_size", "address", "offset", "segment")

    def __init__(self, region: _Region, offset: int, size: int, freed: "_FreedBlocks") -> None:
        self._region = region
        self._size = size
        self._freed = freed
        self.segment = region.segment
        self.offset = offset
        self.address = region.segment.address + offset

    @property
    def id(self) -> BlockId:
        return self.segment.id, self.offset

    def mark_not_reusable(self) -> None:
        """A fork may be reading this block, so nothing more is ever written to its segment."""
        self._region.retired = True

    def __del__(self) -> None:
        # Any thread may get here, even one that holds the arena's lock, so the arena releases the range later.
        self._freed.append((self._region, self.offset, self._size))


# The region, offset and size of each block that has lost its last reference.
_FreedBlocks = collections.deque[tuple[_Region, int, int]]


class Arena:
    """Owns segments, and allocates blocks from them for any thread. It calls `on_drop` with each that it lets go."""

    def __init__(
        self,
        on_drop: Callable[[Segment], None] = lambda segment: None,
        create: Callable[[int], Segment] = Segment.create,
    ) -> None:
        self._on_drop = on_drop
        self._create = create
        self._regions: list[_Region] = []
        self._freed = _FreedBlocks()
        self._lock = threading.Lock()
        self._trim_at: float | None = None

    def allocate(self, nbytes: int) -> Block:
        size = round_up(nbytes)
        with self._lock:
            self._release_freed()
            for region in self._regions:
                if (offset := region.allocate(size)) is not None:
                    return Block(region, offset, size, self._freed)
            region = self._grow(size)
            region.allocate(size)
            return Block(region, 0, size, self._freed)

    def require(self, nbytes: int) -> None:
        """Raise `MemoryError` unless `nbytes` fit, to refuse a value of many blocks before any is filled."""
        with self._lock:
            self._release_freed()
            missing = nbytes - sum(region.segment.size - region.used for region in self._regions)
        if missing > _SMALLEST_SEGMENT:
            machine.require_memory(missing)

    def tidy(self) -> float | None:
        """Drop the segments that have long been empty. Returns when to call again, if ever."""
        if self._freed or (self._trim_at is not None and self._trim_at <= time.perf_counter()):
            with self._lock:
                self._release_freed()
                self._drop_empty(before=time.perf_counter() - IDLE_SECONDS)
        return self._trim_at

    def close(self) -> None:
        """Free everything, even where a fork or a stray block still has it mapped."""
        with self._lock:
            self._freed.clear()
            for region in self._regions:
                region.segment.discard(0, region.segment.size)
            self._regions = []

    def _release_freed(self) -> None:
        while self._freed:
            region, offset, size = self._freed.popleft()
            region.release(offset, size)
            if not region.used:
                region.empty_since = time.perf_counter()

    def _drop_empty(self, before: float) -> None:
        for region in [region for region in self._regions if not region.used]:
            if region.retired or region.empty_since <= before:
                self._regions.remove(region)
                self._on_drop(region.segment)
                if not region.retired:
                    region.segment.discard(0, region.segment.size)
        waiting = [region.empty_since for region in self._regions if not region.used]
        self._trim_at = min(waiting) + IDLE_SECONDS if waiting else None

    def _grow(self, size: int) -> _Region:
        self._drop_empty(before=time.perf_counter())  # all too small
        # Growing by a share of the whole keeps the count of descriptors and mappings logarithmic,
        # and coarse sizes let a segment serve the next value that is a little larger.
        total = sum(region.segment.size for region in self._regions if not region.retired)
        wanted = max(size, _SMALLEST_SEGMENT, total // 8)
        wanted = round_up(wanted, 1 << (wanted.bit_length() - 3))
        if wanted > machine.free_memory() // 2:
            machine.require_memory(size)
            wanted = size
        self._regions.append(_Region(self._create(wanted)))
        return self._regions[-1]
