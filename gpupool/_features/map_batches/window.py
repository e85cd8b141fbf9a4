"""How large a call's batches and pieces are, and how far it reads ahead, from what its items have cost so far."""

import math

from gpupool._features.map_batches.stages import MOST_BYTES, MOST_SECONDS
from gpupool._os import machine

# Sorting this many batches' rows together leaves little padding.
_BATCHES_TO_SORT = 8
# Of items and results, in the caller.
_MOST_BYTES_HELD = 1 << 30
_PIECES_FOR_A_WORKER = 3
_FIRST_WAIT_TO_GROW = 64
_BATCHES_IN_A_LONG_JOB = 100


class _Average:
    """A cost for each item, which follows a rise at once and a fall slowly."""

    def __init__(self) -> None:
        self.value = 0.0
        self.is_known = False

    def add(self, total: float, count: int) -> None:
        if count:
            self.value = max(total / count, (self.value + total / count) / 2)
            self.is_known = True


class Window:
    """The supervisor updates it, but for `item_bytes`. The reader may read it at any time."""

    def __init__(self, batch_size: int, sorts: bool, likely_count: int | None, ranks: int) -> None:
        self.batch_size = self._full_batch_size = batch_size
        self._sorts = sorts
        self._ranks = ranks
        # So that a short input still reaches every GPU.
        self._most_batches = math.ceil(likely_count / batch_size / ranks) if likely_count else _BATCHES_TO_SORT
        self._is_long = (likely_count or 0) > _BATCHES_IN_A_LONG_JOB * batch_size
        # How many processes prepare pieces.
        self.preparers = 0
        self.item_bytes = _Average()
        self.result_bytes = _Average()
        self._row_bytes = _Average()
        self._seconds = _Average()
        self._memory_for_rows = machine.total_memory() // 4
        # Batches to go until the size doubles again, and how many the next out-of-memory will ask for.
        self._until_growth = 0
        self._wait_to_grow = _FIRST_WAIT_TO_GROW

    @property
    def piece_size(self) -> int:
        if not self._sorts:
            return self.batch_size
        nbytes = max(1.0, self.item_bytes.value, self._row_bytes.value)
        affordable = min(MOST_BYTES / nbytes, MOST_SECONDS / max(self._seconds.value, 1e-9)) / 2
        return self.batch_size * max(1, min(_BATCHES_TO_SORT, self._most_batches, int(affordable / self.batch_size)))

    def size_of_piece_at(self, index: int) -> int:
        """A long job can afford one batch that is not sorted with others, for the sake of an early first result."""
        return self.batch_size if index == 0 and self._is_long else self.piece_size

    @property
    def size(self) -> int:
        """The most items that may have been read and not yielded."""
        preparers = max(1, self.preparers)
        pieces = _PIECES_FOR_A_WORKER * preparers + self._ranks if self.result_bytes.is_known else preparers + 1
        in_the_caller = _MOST_BYTES_HELD / max(1.0, self.item_bytes.value + self.result_bytes.value)
        as_rows = min(2 * MOST_BYTES * preparers, self._memory_for_rows * self._ranks) / max(1.0, self._row_bytes.value)
        return max(2 * self.batch_size * self._ranks, int(min(pieces * self.piece_size, in_the_caller, as_rows)))

    def prepared(self, count: int, batches: int, nbytes: int, seconds: float, batch_size: int) -> None:
        """`count` rows have made that many `batches` of at most `batch_size`."""
        self._row_bytes.add(nbytes, count)
        self._seconds.add(seconds, count)
        if batches > 1.5 * math.ceil(count / batch_size):  # they have several shapes, so more must be seen together
            self._sorts = True

    def ran_out_of_memory(self, count: int) -> None:
        """In a batch that no earlier failure had made smaller."""
        if count // 2 < self.batch_size:
            self.batch_size = max(1, math.ceil(count / 2))
            self._until_growth = self._wait_to_grow

    def fitted(self) -> None:
        """One huge row must not keep the batches small for ever, nor a wrong size fail again and again."""
        if self.batch_size < self._full_batch_size:
            self._until_growth -= 1
            if self._until_growth <= 0:
                self.batch_size = min(2 * self.batch_size, self._full_batch_size)
                self._until_growth = self._wait_to_grow
                self._wait_to_grow *= 2
