"""The allocator of shared memory: blocks cut from segments that are used again and again.

Fresh pages cost ten times what reused ones do, and a segment is pinned for the GPU only once. So memory goes back to
the system only after it has lain unused for some seconds.

The user's thread allocates, so any step here may be cut short by Ctrl-C, or paused by a signal handler or a finalizer
that allocates too. After the first, the free ranges are worked out again from the live blocks. The second gets a new
segment, and leaves the others alone.
"""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from gpupool._os import machine
from gpupool._os.locks import unless_stuck
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.payloads import BlockId
from gpupool._shm.region import Region

_T = TypeVar("_T")

_SMALLEST_SEGMENT = 16 << 20
IDLE_SECONDS = 5.0
_PATIENCE_SECONDS = 0.25


class Block:
    """A range of a segment. It goes back to its arena with the last reference to it."""

    __slots__ = ("__weakref__", "_region", "address", "offset", "segment")

    def __init__(self, region: Region, offset: int) -> None:
        self._region = region
        self.segment = region.segment
        self.offset = offset
        self.address = region.segment.address + offset

    @property
    def id(self) -> BlockId:
        return self.segment.id, self.offset

    def mark_not_reusable(self) -> None:
        """A fork may be reading this block, so nothing more is ever written to its segment."""
        self._region.retired = True


class _Lease(weakref.ref[Block]):
    """What the arena knows of a block. Its callback is a built-in, which cannot swallow Ctrl-C."""

    __slots__ = ("offset", "region", "size")
    region: Region
    offset: int
    size: int


class Arena:
    """Owns segments, and allocates blocks from them for any thread. It calls `on_drop` with each that it lets go."""

    def __init__(
        self,
        on_drop: Callable[[Segment], None] = lambda segment: None,
        create: Callable[[int], Segment] = Segment.create,
    ) -> None:
        self._on_drop = on_drop
        self._create = create
        # If given: it sees that no process has a segment pinned. The free pages of one that is still partly in use
        # are then given back too. A GPU's driver would go on copying the old pages, whatever was written there later.
        self.unpin: Callable[[Segment], bool] | None = None
        self._regions: list[Region] = []
        # Made while the arena was busy, each with its one block. They join the others at the next change.
        self._apart: collections.deque[Region] = collections.deque()
        # By `id`, for each block that has not been released; and those whose blocks have died.
        self._leases: dict[int, _Lease] = {}
        self._ended: collections.deque[_Lease] = collections.deque()
        self._lock = threading.RLock()
        self._is_changing = False
        self._was_cut_short = False
        self._trim_at: float | None = None

    def allocate(self, nbytes: int) -> Block:
        size = round_up(nbytes)
        return self._change(self._allocate, size) or self._allocate_apart(size)

    def require(self, nbytes: int) -> None:
        """Raise `MemoryError` unless `nbytes` fit, to refuse a value of many blocks before any is filled."""
        missing = nbytes - (self._change(self._count_free) or 0)
        if missing > _SMALLEST_SEGMENT:
            machine.require_memory(missing)

    def tidy(self) -> float | None:
        """Give back the memory that has long been free. Returns when to call again, if ever."""
        is_due = self._trim_at is not None and self._trim_at <= time.perf_counter()
        if (is_due or self._ended or self._was_cut_short) and not self._change(self._trim, patience=0):
            return time.perf_counter() + _PATIENCE_SECONDS
        if self._trim_at is None and self._leases and not is_due:
            # One more look, since whoever is woken by the death of a block's holder may come before the block's own.
            self._trim_at = time.perf_counter() + IDLE_SECONDS
        return self._trim_at

    def close(self) -> None:
        """Free everything, even where a fork or a stray block still has it mapped."""
        self._change(self._close)

    def _change(self, step: Callable[..., _T], *args: int, patience: float = _PATIENCE_SECONDS) -> _T | None:
        """Run `step` alone, with the free ranges up to date. Returns None if another change is in the way."""
        with unless_stuck(self._lock, patience) as has_lock:
            if not has_lock or self._is_changing:
                return None
            try:
                self._is_changing = True
                must_rebuild = self._was_cut_short
                self._was_cut_short = True
                if must_rebuild or self._apart:
                    self._rebuild()
                if self._ended:
                    self._release_ended()
                result = step(*args)
                self._was_cut_short = False
                return result
            finally:
                self._is_changing = False

    def _rebuild(self) -> None:
        while self._apart:
            if self._apart[0] not in self._regions:
                self._regions.append(self._apart[0])
            self._apart.popleft()
        blocks = collections.defaultdict(list)
        for key, lease in self._leases.copy().items():
            if lease() is None:
                del self._leases[key]
                lease.region.released += lease.size
            else:
                blocks[lease.region].append((lease.offset, lease.size))
        for region in self._regions:
            region.rebuild(blocks[region])
            region.released_at = time.perf_counter()
        self._trim_at = time.perf_counter()

    def _release_ended(self) -> None:
        now = time.perf_counter()
        while self._ended:
            lease = self._ended.popleft()
            if self._leases.pop(id(lease), None) is not None:
                lease.region.release(lease.offset, lease.size)
                lease.region.released_at = now
                if lease.region.retired:
                    self._trim_at = now
        self._trim_at = self._trim_at or now + IDLE_SECONDS

    def _allocate(self, size: int) -> Block:
        for region in self._regions:
            if (offset := region.allocate(size)) is not None:
                return self._lease(region, offset, size)
        for region in [region for region in self._regions if not region.used]:
            if region.segment.size < size or size > machine.free_memory() // 2:
                self._drop(region)
        region = self._new_region(size)
        self._regions.append(region)
        return self._lease(region, 0, size)

    def _allocate_apart(self, size: int) -> Block:
        region = self._new_region(size)
        try:
            return self._lease(region, 0, size)
        finally:
            self._apart.append(region)

    def _lease(self, region: Region, offset: int, size: int) -> Block:
        block = Block(region, offset)
        lease = _Lease(block, self._ended.append)
        lease.region = region
        lease.offset = offset
        lease.size = size
        self._leases[id(lease)] = lease
        return block

    def _new_region(self, size: int) -> Region:
        """With its first `size` bytes taken."""
        # Growing by a share of the whole keeps the count of descriptors and mappings logarithmic,
        # and coarse sizes let a segment serve the next value that is a little larger.
        alike = [region for region in self._regions if not region.retired and size >= region.smallest_block]
        wanted = max(size, _SMALLEST_SEGMENT, sum(region.segment.size for region in alike) // 8)
        wanted = round_up(wanted, 1 << (wanted.bit_length() - 3))
        if wanted > machine.free_memory() // 2:
            machine.require_memory(size)
            wanted = size
        # A small block that lived long would keep all of a segment that was made for a large value.
        is_for_large = 2 * size > wanted > _SMALLEST_SEGMENT
        region = Region(self._create(wanted), smallest_block=wanted // 4 if is_for_large else 0)
        region.allocate(size)
        return region

    def _count_free(self) -> int:
        return sum(region.segment.size - region.used for region in self._regions)

    def _trim(self) -> bool:
        now = time.perf_counter()
        if self._trim_at is None or now < self._trim_at:
            return True
        later = []
        for region in [region for region in self._regions if self._has_spare_memory(region)]:
            if not region.retired and now < region.released_at + IDLE_SECONDS:
                later.append(region.released_at + IDLE_SECONDS)
            elif not region.used:
                self._drop(region)
            elif self.unpin is not None and self.unpin(region.segment):
                region.released = 0
                for size, start in region.free:
                    region.segment.discard(start, size)
        self._trim_at = min(later, default=None)
        return True

    def _has_spare_memory(self, region: Region) -> bool:
        if not region.used:
            return True
        # For less, it is not worth pinning the segment again.
        return self.unpin is not None and not region.retired and region.released > region.segment.size // 32

    def _drop(self, region: Region) -> None:
        self._regions.remove(region)
        self._on_drop(region.segment)
        if not region.retired:
            region.segment.discard(0, region.segment.size)

    def _close(self) -> None:
        for region in self._regions:
            region.segment.discard(0, region.segment.size)
        self._regions = []
        self._leases = {}
