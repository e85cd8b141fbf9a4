"""Which parts of a segment are free."""

import bisect
from collections.abc import Iterable

from gpupool._os.memory import Segment


class Region:
    """A segment, and its free ranges, of which no two touch."""

    def __init__(self, segment: Segment, smallest_block: int) -> None:
        self.segment = segment
        self.smallest_block = smallest_block
        # When a block last came back, and the bytes that have since the free pages were last given to the system.
        self.released_at = 0.0
        self.released = 0
        # True once a fork may be reading it for ever. Nothing more is allocated here, and no page is discarded.
        self.retired = False
        self.rebuild([])

    def rebuild(self, blocks: Iterable[tuple[int, int]]) -> None:
        """Start again from the offset and size of each block in use."""
        # The size and start of each free range, in order; and its size by its start, and by its end.
        self.free: list[tuple[int, int]] = []
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}
        self.used = 0
        start = 0
        for offset, size in [*sorted(blocks), (self.segment.size, 0)]:
            if offset > start:
                self._add(start, offset - start)
            start = offset + size
            self.used += size

    def allocate(self, size: int) -> int | None:
        """Take from the smallest free range that fits. Returns the offset, or None."""
        if self.retired or size < self.smallest_block or not self.free or self.free[-1][0] < size:
            return None
        room, start = self.free[bisect.bisect(self.free, (size, -1))]
        self._remove(start, room)
        if room > size:
            self._add(start + size, room - size)
        self.used += size
        return start

    def release(self, start: int, size: int) -> None:
        """Free a range, and merge it with the free ranges that it touches."""
        self.used -= size
        self.released += size
        if after := self._size_from.get(start + size, 0):
            self._remove(start + size, after)
        if before := self._size_until.get(start, 0):
            self._remove(start - before, before)
        self._add(start - before, before + size + after)

    def _add(self, start: int, size: int) -> None:
        bisect.insort(self.free, (size, start))
        self._size_from[start] = self._size_until[start + size] = size

    def _remove(self, start: int, size: int) -> None:
        del self.free[bisect.bisect_left(self.free, (size, start))]
        del self._size_from[start], self._size_until[start + size]
